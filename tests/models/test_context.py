"""Training with each sequence split over the context axis equals a plain run on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jshard
import jshard.manual
import jshard.models
from jshard.passes.fallbacks import read_fallbacks
from tests.helpers import assert_close, assert_matches_plain_run, plain_run, random, sharded_run

SGD = optax.sgd(1.0)  # So a weight differs by as much as its gradient does.
EIGHT, CUBE = {"context": 8}, {"data": 2, "context": 2, "model": 2}


@functools.cache
def model(kind="llama"):
    """The Llama has eight heads and two KV heads."""
    preset, changes = ("gpt2-tiny", {}) if kind == "gpt2" else ("llama-tiny", {"window": 24})

    def create():
        base = jshard.models.create(
            preset, scan=kind != "lora", layers=1 + (kind != "lora"), **changes
        )
        return jshard.models.add_lora(base, rank=4) if kind == "lora" else base

    return jax.jit(create)()


def batch_of(rows, length):
    """Documents start at a shard's edge, beside one, and nowhere near."""
    rng = np.random.default_rng(0)
    starts = np.isin(np.arange(length), [8, 15, 17, 50]) | (rng.random((rows, length)) < 0.01)
    shape = rows, length
    mask = rng.random(shape) < 0.8
    return {"tokens": rng.integers(0, 250, shape), "segments": starts.cumsum(1), "mask": mask}


@functools.cache
def expected(kind, *shape):
    return plain_run(jshard.models.loss, model(kind), SGD, [batch_of(*shape)])


def plan_for(kind, mesh, **options):
    params = model(kind)
    return jshard.make_plan(
        params, jshard.make_mesh(**mesh), jshard.models.rules(params), **options
    )


def check(mesh, shape, kind="llama", loss=jshard.models.loss, **options):
    plan = plan_for(kind, mesh, **options)
    losses, state = sharded_run(loss, model(kind), SGD, [batch_of(*shape)], plan)
    assert_close((losses, state.params), expected(kind, *shape), atol=1e-5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("mesh", "shape", "options"),
    [
        slow(EIGHT, (4, 64), {"context_method": "all-to-all"}),
        slow(EIGHT, (1, 71), {"context_method": "all-gather", "zero": 2, "remat": "attention"}),
        slow(CUBE, (4, 64), {"context_method": "all-to-all", "zero": 0, "microbatches": 2}),
        slow(CUBE, (4, 64), {"context_method": "all-gather", "zero": 1, "remat": "full"}),
        slow(CUBE, (4, 64), {"loss": jshard.manual.by_hand(jshard.models.loss)}),
        slow({"replica": 2, "context": 4}, (2, 22), {"kind": "gpt2"}),
    ],
)
def test_loss_and_gradients_with_a_window_and_documents(mesh, shape, options, capfd):
    check(mesh, shape, **options)
    assert "involuntary full remat" not in capfd.readouterr().err.lower()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "atol"), [("lora", {}, 1e-5), ("llama", {"fp8": True}, 2e-3)]
)
def test_lora_and_fp8(kind, options, atol):
    plans = (plan_for(kind, mesh, **options) for mesh in ({}, CUBE))
    runs = [sharded_run(jshard.models.loss, model(kind), SGD, [batch_of(2, 64)], x) for x in plans]
    assert_close(*((losses, state.params) for losses, state in runs), atol=atol)


@pytest.mark.parametrize(("mesh", "shape"), [(EIGHT, (1, 70)), slow(CUBE, (4, 64))])
def test_every_gradient_is_summed_by_the_plan_at_any_length(mesh, shape):
    plan = plan_for("llama", mesh)
    step = jax.jit(jshard.make_train_step(jshard.models.loss, SGD, plan))
    state = jshard.abstract_state(model(), SGD, plan)
    notes = read_fallbacks(step.lower(state, jshard.shard_batch(batch_of(*shape), plan)))
    assert not [note for note in notes if "XLA chooses" in note]


def own_attention_loss(params, batch):
    q, k, v = (batch["x"] @ params[name] for name in "qkv")
    scores = jnp.where(np.tri(q.shape[1], dtype=bool), q @ k.mT / 8, -jnp.inf)
    return jnp.mean((jax.nn.softmax(scores) @ v - batch["x"]) ** 2)


def test_a_model_with_its_own_attention_is_right_and_the_report_says_what_it_costs():
    params = {name: random(64, 64, seed=i, scale=0.1) for i, name in enumerate("qkv")}
    for recognize in (True, False):
        plan = jshard.make_plan(params, jshard.make_mesh(data=2, context=4), recognize=recognize)
        assert_matches_plain_run(own_attention_loss, params, SGD, [{"x": random(2, 18, 64)}], plan)
    batch = jshard.shard_batch({"x": jax.ShapeDtypeStruct((2, 4096, 64), "float32")}, plan)
    step = jshard.make_train_step(own_attention_loss, SGD, plan)
    report = jshard.inspect(step, jshard.abstract_state(params, SGD, plan), batch, plan=plan)
    [finding] = [x for x in report.findings if x.code == "sequence-traffic"]
    assert "all-gather of 768.0 KiB a step" in finding.places[0]  # 3 of 4 shards of 1 MiB
    assert "jshard.nn.attention" in finding.fix


def test_the_plan_shows_the_method_and_keeps_it():
    def described(heads, kv_heads, **options):
        create = functools.partial(
            jshard.models.create, "llama-tiny", layers=1, heads=heads, kv_heads=kv_heads
        )
        return jshard.make_plan(create, jshard.make_mesh(context=8), **options), create

    assert "all-to-all (Ulysses) into 8 groups of heads, by the cost" in str(described(8, 2)[0])
    assert "4 groups of heads and all-gather of keys and values for 2" in str(described(28, 4)[0])
    plan, create = described(8, 2, context_method="all-gather")
    assert "uses all-gather of keys and values for 8 even stripes of queries, as asked" in str(plan)
    assert jshard.plan_from_json(plan.to_json(), create, plan.mesh) == plan
    assert 'context_method = "all-gather"' in plan.to_rules()
    with pytest.raises(jshard.ShardingError, match="28 heads % 8 = 4"):
        described(28, 4, context_method="all-to-all")
    with pytest.raises(jshard.ShardingError, match="not one of all-to-all, all-gather"):
        described(8, 2, context_method="ring")
    with pytest.raises(jshard.ShardingError, match="needs a context axis"):
        jshard.make_plan(create, jshard.make_mesh(data=8), context_method="all-gather")


def test_an_own_axis_called_context_keeps_the_role_that_it_had():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "context"))
    params = {"w": random(16, 16)}
    assert (
        jshard.make_plan(params, mesh, {"w": P(None, "model")}).placements[0].used[1] == "context"
    )
    assert jshard.make_plan(params, mesh, context_axis="context").axes.sequence == ("context",)
    assert "context" not in jshard.make_mesh(data=8, context=1).axis_names
