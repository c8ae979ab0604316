"""Pipelines of models that jshard did not write, and the losses that are refused."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jshard
from jshard.passes.fallbacks import read_fallbacks
from jshard.sharding.pipeline_schedule import Schedule
from tests.helpers import (
    assert_close,
    assert_matches_plain_run,
    dense_layer,
    mlp,
    mlp_loss,
    random,
    regression_batches,
    sharded_run,
    stack,
)

SGD, BATCHES = optax.sgd(0.5), regression_batches(2)


def plan_for(params, stage=2, **options):
    mesh = jshard.make_mesh(stage=stage, data=-1)
    return jshard.make_plan(params, mesh, **{"microbatches": 4, **options})


def check_against_no_stages(loss_fn, params, **step_options):
    flat = jshard.make_plan(params, jshard.make_mesh(data=8), microbatches=4)
    (losses, state), (expected, other) = (
        sharded_run(loss_fn, params, SGD, BATCHES, plan, **step_options)
        for plan in (plan_for(params), flat)
    )
    assert_close((losses, state.arrays), (expected, other.arrays))


def lowered(loss_fn, params, plan):
    state, batch = jshard.abstract_state(params, SGD, plan), jshard.shard_batch(BATCHES[0], plan)
    return jax.jit(jshard.make_train_step(loss_fn, SGD, plan)).lower(state, batch)


@pytest.mark.parametrize(
    "sizes", list(itertools.product([2, 3, 4], [1, 2, 3], [1, 2, 5, 8, 13])), ids=str
)
def test_a_schedule_does_all_the_work_once_and_in_order(sizes):
    schedule, when = Schedule(*sizes), {}
    stages, (written, read) = schedule.stages, schedule.buffer_indices
    for backward in (False, True):
        work = schedule.work(backward=backward)
        assert set(np.flatnonzero(work.is_real.any(1))) <= set(
            schedule.busy_ticks(backward=backward)
        )
        for at in zip(*np.nonzero(work.is_real), strict=True):
            key = backward, work.microbatch[at], work.chunk[at] * stages + at[1]
            assert when.setdefault(key, at) == at
    assert len(when) == 2 * schedule.microbatches * schedule.chunks
    for (backward, microbatch, chunk), (tick, stage) in when.items():
        before = backward, microbatch, chunk + (1 if backward else -1)
        assert before not in when or when[before][0] == tick - 1
        if backward:
            saved, _ = when[False, microbatch, chunk]
            assert list(written[saved:tick, stage]).count(read[tick, stage]) == 1
            assert written[saved, stage] == read[tick, stage] < schedule.buffers


def test_weights_before_after_and_shared_by_the_layers_and_a_skip_round_them():
    params = {**stack(mlp(5)), "in": random(32, 32, scale=0.2), "shared": random(32, seed=3)}

    def loss_fn(params, batch):
        first = batch["x"] @ params["in"]
        context = jnp.sin(first) * params["shared"]

        def block(layer, x):
            return dense_layer(layer, x + context) * params["shared"] + jnp.arange(32) / 32

        x = jshard.run_layers(block, params["layers"], first) + first
        return jnp.mean((x @ params["in"].T - batch["y"]) ** 2) + jnp.mean(
            params["layers"]["b"] ** 2
        )

    plan = plan_for(params, stacked="layers/**", virtual_stages=2)
    assert_matches_plain_run(loss_fn, params, SGD, BATCHES, plan)


def test_layers_that_differ_only_in_a_constant_that_they_close_over():
    params, tables = mlp(4), [random(32, seed=i) for i in (0, 0, 1, 2)]

    def loss_fn(params, batch):
        remaining = iter(tables)
        x = jshard.run_layers(
            lambda layer, x: dense_layer(layer, x) * next(remaining), params["layers"], batch["x"]
        )
        return jnp.mean((x - batch["y"]) ** 2)

    assert_matches_plain_run(loss_fn, params, optax.sgd(0.1), BATCHES, plan_for(params))


def test_an_equinox_model_written_for_one_example():
    layers = [eqx.nn.MLP(32, 32, 16, 1, key=jax.random.key(i)) for i in range(3)]

    def loss_fn(layers, batch):
        x = jax.vmap(lambda x: jshard.run_layers(lambda f, x: f(x), layers, x))(batch["x"])
        return jnp.mean((x - batch["y"]) ** 2)

    check_against_no_stages(loss_fn, layers)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.norm(self.linear(x)))


class Stateful(nnx.Module):
    def __init__(self, scan=False):
        rngs = nnx.Rngs(0)
        self.first, self.dropout = Block(rngs), nnx.Dropout(0.1, rngs=rngs)
        blocks = [Block(rngs) for _ in range(3)]
        self.layers = jax.tree.map(lambda *x: jnp.stack(x), *blocks) if scan else nnx.List(blocks)


def stateful_loss(model, batch):
    x = jshard.run_layers(lambda block, x: block(x), model.layers, model.first(batch["x"]))
    return jnp.mean((model.dropout(x) - batch["y"]) ** 2)


@pytest.mark.parametrize("scan", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_random_state_and_batch_statistics_advance_with_each_microbatch(scan):
    check_against_no_stages(stateful_loss, Stateful(scan))


def test_a_key_for_each_layer_and_metrics():
    def loss_fn(params, batch, key):
        def block(pair, x):
            return dense_layer(pair[0], x) * jax.random.bernoulli(pair[1], 0.8, x.shape)

        x = jshard.run_layers(block, (params["layers"], jax.random.split(key, 4)), batch["x"])
        return jshard.Output(jnp.mean((x - batch["y"]) ** 2), {"rows": jshard.Sum(len(x))})

    params = stack(mlp(4))
    check_against_no_stages(loss_fn, params, rng=jax.random.key(0))
    plan = plan_for(params)
    step = jax.jit(jshard.make_train_step(loss_fn, SGD, plan, rng=jax.random.key(0)))
    assert step(jshard.init_state(params, SGD, plan), BATCHES[0])[1]["rows"] == 32


def test_a_second_loop_is_reported_and_left_whole():
    params = {"teacher": mlp(2), **mlp(4)}

    def loss_fn(params, batch):
        y = jshard.run_layers(dense_layer, params["teacher"]["layers"], batch["y"])
        return mlp_loss(params, {"x": batch["x"], "y": y})

    assert_matches_plain_run(loss_fn, params, SGD, BATCHES, plan_for(params))
    assert "more than one loop" in " ".join(
        read_fallbacks(lowered(loss_fn, params, plan_for(params)))
    )


def run(block, layers, batch):
    return jshard.run_layers(block, layers, batch["x"]).mean()


def printing(layer, x):
    jax.debug.print("{}", x.sum())
    return dense_layer(layer, x)


def leaking(params, batch):
    seen = []
    return (
        run(lambda w, x: seen.append(x) or dense_layer(w, x), params["layers"], batch)
        + seen[1].sum()
    )


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda p, b: dense_layer(p["layers"][0], b["x"]).mean(), "no loop over layers"),
        (lambda p, b: run(dense_layer, p["layers"][:1], b), "need at least 2 layers"),
        (lambda p, b: mlp_loss(p, b) + mlp_loss(p, b), "the same layers more than once"),
        (lambda p, b: jax.checkpoint(mlp_loss)(p, b), "inside a jax.checkpoint"),
        (lambda p, b: run(lambda w, x: (x @ w["w"][: x.shape[1]])[:, 1:], p["layers"], b), "turns"),
        (lambda p, b: mlp_loss(jax.tree.map(jnp.sin, p), b), "changes the layers' weights"),
        (lambda p, b: run(printing, p["layers"], b), "jax.debug.print"),
        (leaking, "Python side effect"),
    ],
)
def test_what_cannot_be_pipelined_is_refused(loss_fn, message):
    with pytest.raises(jshard.ShardingError, match=message):
        lowered(loss_fn, mlp(4), plan_for(mlp(4)))


def test_a_loss_may_close_over_an_argument_of_the_jit_around_the_step():
    params, plan = mlp(4), plan_for(mlp(4))

    @jax.jit
    def scaled_loss(state, batch, scale):
        step = jshard.make_train_step(lambda p, b: scale * mlp_loss(p, b), SGD, plan)
        return jax.jit(step)(state, batch)[1]["loss"]

    loss = scaled_loss(jshard.init_state(params, SGD, plan), BATCHES[0], 3.0)
    np.testing.assert_allclose(loss, 3 * mlp_loss(params, BATCHES[0]), rtol=1e-5)


def test_statistics_of_the_layers_results_are_refused():
    def loss_fn(model, batch):
        return model.first(jshard.run_layers(lambda f, x: f(x), model.layers, batch["x"])).mean()

    with pytest.raises(jshard.ShardingError, match=r"updates first/norm/\w+ from what the layers"):
        lowered(loss_fn, Stateful(), plan_for(Stateful()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 1, "virtual_stages": 2}, "no stage axis"),
        ({"virtual_stages": 0}, "virtual_stages"),
        ({"remat": "full:2"}, "differs by layer"),
        ({"offload": "activations"}, "cannot offload"),
        ({"rules": {"**/w": P("stage", None)}}, "splits only the layers"),
    ],
)
def test_settings_that_a_pipeline_cannot_honour_are_refused(options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        plan_for(mlp(4), **options)


def test_too_few_microbatches_get_a_warning_with_the_bubble():
    with pytest.warns(jshard.ShardingWarning, match="bubble is 60%"):
        plan_for(mlp(4), stage=4, microbatches=2)
    with pytest.warns(jshard.ShardingWarning, match="bubble is 75%"):
        jshard.make_train_step(mlp_loss, SGD, plan_for(mlp(4), stage=4), microbatches=1)


def test_a_plan_is_saved_with_its_schedule():
    plan = plan_for(mlp(4), virtual_stages=2)
    assert jshard.plan_from_json(plan.to_json(), mlp(4), plan.mesh) == plan
    assert "virtual_stages = 2" in plan.to_rules()
    assert (plan.zero, plan_for(mlp(4), zero=3).zero) == (1, 3)
