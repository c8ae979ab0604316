"""Models that know nothing of jshard, compiled for H100s beside jshard's own."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jshard
from jshard.recognition.notes import read_recognized
from jshard.step.xla_options import jit_step
from tests.inspection.gpus import faults, h100s
from tests.recognition import llamas

pytestmark = pytest.mark.cuda


def report(init, loss_fn, rules, batch, mesh, **options):
    tx = optax.adamw(1e-4)
    plan = jshard.make_plan(init, h100s(**mesh), rules, compute_dtype="bfloat16", **options)
    step = jit_step(jshard.make_train_step(loss_fn, tx, plan), plan)
    state, batch = jshard.abstract_state(init, tx, plan), jshard.shard_batch(batch, plan)
    return jshard.inspect(step, state, batch, plan=plan)


@pytest.mark.parametrize(
    ("write", "mesh", "shape", "options"),
    [
        (llamas.in_linen, {"data": 8}, (8, 8192), {"remat": "attention"}),
        (llamas.in_nnx, {"context": 8}, (1, 2**17), {"remat": "full"}),
        (
            llamas.in_nnx,
            {"stage": 4, "data": 2},
            (32, 8192),
            {"remat": "attention", "microbatches": 16},
        ),
    ],
)
def test_a_plain_llama_3_8b_is_as_quick_and_as_small_as_the_built_in_one(
    write, mesh, shape, options
):
    def create():
        return jshard.models.create("llama3-8b", scan=True)

    work = {"tokens": jax.ShapeDtypeStruct(shape, "int32")}, mesh
    own = report(create, jshard.models.loss, jshard.models.rules("llama3-8b"), *work, **options)
    plain = report(*write(llamas.Config(scan=True)), {}, *work, **options)
    assert plain.step_ms <= 1.05 * own.step_ms
    assert plain.peak_bytes <= 1.1 * own.peak_bytes
    assert faults(plain) == set()


EXPERTS = {"router": (2048, 64), "up": (64, 2048, 1024), "down": (64, 1024, 2048)}
STATES = jax.ShapeDtypeStruct((8, 4096, 2048), "bfloat16")


def sorted_experts(p, x):
    tokens = x.reshape(-1, 2048)
    weights, choices = jax.lax.top_k(jax.nn.softmax(tokens @ p["router"]), 2)
    order, sizes = jnp.argsort(choices.ravel()), jnp.bincount(choices.ravel(), length=64)
    hidden = jax.nn.silu(jax.lax.ragged_dot(tokens[order // 2], p["up"], sizes))
    y = jax.lax.ragged_dot(hidden, p["down"], sizes)[jnp.argsort(order)]
    return jnp.einsum("tkd,tk->td", y.reshape(-1, 2, 2048), weights).reshape(x.shape)


def test_ragged_dot_experts_are_as_quick_as_jshards():
    def own(p, x):
        return jshard.nn.experts(x, p["router"], None, p["up"], p["down"], top_k=2)[0].var()

    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in EXPERTS.items()}
    work = dict.fromkeys(["up", "down"], jax.P("expert", None, None)), STATES, {"expert": 8}
    plain = report(params, lambda *x: sorted_experts(*x).var(), *work)
    assert plain.step_ms <= 1.3 * report(params, own, *work).step_ms


def test_the_solver_splits_a_plain_scan_of_them_by_expert():
    def loss_fn(params, x):
        return jax.lax.scan(lambda x, p: (x + sorted_experts(p, x), None), x, params)[0].var()

    params = {name: jax.ShapeDtypeStruct((4, *shape), "float32") for name, shape in EXPERTS.items()}
    options = {"compute_dtype": "bfloat16", "remat": "full", "shortlist": 0}
    plan = jshard.solve(loss_fn, params, STATES, devices=4, **options)
    assert plan.placements[0].used[1] == "expert"


@pytest.mark.parametrize(
    ("dtype", "seq", "note"),
    [
        ("bfloat16", 2**12, "runs as"),
        ("float32", 2**12, "tiles are slower"),
        ("float32", 2**15, "runs as"),
    ],
)
def test_without_cudnn_whole_scores_are_kept_while_they_are_small(dtype, seq, note):
    def attend(_, x):
        return jax.nn.softmax(x @ x.mT) @ x

    weights, x = (
        {"w": jax.ShapeDtypeStruct((), "float32")},
        jax.ShapeDtypeStruct((2, seq, 64), dtype),
    )
    plan = jshard.make_plan(weights, h100s(data=2))
    lowered = jax.jit(jshard.apply(attend, plan)).lower(weights, jshard.shard_batch(x, plan))
    assert note in read_recognized(lowered)[0]


def test_a_models_own_scan_offloads_its_activations():
    work = {"tokens": jax.ShapeDtypeStruct((1, 2048), "int32")}, {"data": 1}
    plain = llamas.in_nnx(llamas.Config(scan=True, layers=4))
    assert report(*plain, {}, *work, offload="activations").host_bytes >= 4 * 2048 * 4096 * 2
