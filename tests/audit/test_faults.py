"""The audit finds each kind of fault in a small program that has it, and not in its sound twin."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jshard
from jshard.step import train_step as step_module
from tests.audit.machine import Audit
from tests.inspection.gpus import array, h100s

pytestmark = [pytest.mark.cuda, pytest.mark.each_jax]


def hlo_of(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


def on_shards(function, mesh):
    split = jax.P("data")
    return jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)


def test_an_annotation_that_disagrees_with_its_index():
    def total(stack):
        return jax.lax.scan(lambda x, w: (x @ w, None), stack[0], stack, reverse=True)[0]

    hlo = hlo_of(total, array(h100s(data=1), (4, 128, 128)))
    assert (Audit(hlo, 1).kinds, Audit(hlo, 1).checked["slice"]) == (set(), 4)
    assert Audit(re.sub(r'("byte_stride":")-', r"\1", hlo), 1).kinds == {"slice"}


@pytest.mark.parametrize(("written", "kinds"), [(4, set()), (3, {"unfilled"})])
def test_a_stack_that_a_loop_leaves_partly_unwritten(written, kinds):
    def stacked(x):
        stack, write = jax.lax.empty((4, *x.shape), x.dtype), jax.lax.dynamic_update_index_in_dim
        return jax.lax.fori_loop(0, written, lambda i, s: write(s, x * i, i, 0), stack).sum(0)

    mesh = h100s(data=2)
    assert (
        Audit(hlo_of(on_shards(stacked, mesh), array(mesh, (256, 128), "data")), 2).kinds == kinds
    )


@pytest.mark.parametrize("is_agreed", [True, False])
def test_a_collective_in_a_loop_whose_length_each_rank_decides(is_agreed):
    def repeated(x):
        count = x.max().astype(jnp.int32)
        count = jax.lax.pmax(count, "data") if is_agreed else count
        return jax.lax.fori_loop(0, count, lambda _, y: jax.lax.psum(y * x, "data"), x)

    mesh = h100s(data=2)
    found = Audit(hlo_of(on_shards(repeated, mesh), array(mesh, (256,), "data")), 2)
    assert found.kinds == (set() if is_agreed else {"order"})


@pytest.mark.parametrize("is_mended", [True, False])
def test_replicas_that_each_add_up_a_gradient_in_no_fixed_order(is_mended, monkeypatch):
    """Both axes repeat the scatter into the table, which is looked up alike for every example."""
    if not is_mended:
        monkeypatch.setattr(step_module, "from_first_replica", lambda x, *_: x)

    def loss(params, x):
        return jnp.sin(x + params["bias"][jnp.arange(64) // 8]).mean()

    params, tx = {"bias": jax.ShapeDtypeStruct((8, 128), "float32")}, optax.sgd(0.1)
    plan = jshard.make_plan(params, h100s(data=2, model=2), zero=0)
    batch = jshard.shard_batch(jax.ShapeDtypeStruct((8, 64, 128), "float32"), plan)
    step = jshard.make_train_step(loss, tx, plan, skip_nonfinite=False)
    lowered = jax.jit(step, donate_argnums=0).lower(jshard.abstract_state(params, tx, plan), batch)
    assert Audit.of(lowered.compile()).kinds == (set() if is_mended else {"replicas"})
