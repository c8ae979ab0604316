"""Offloading, remat by layer and chunks of the MLP change the memory, and never the result."""

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.models
from jshard.models.layers import sequence_chunks
from jshard.passes.fallbacks import read_fallbacks
from jshard.sharding.remat import remat_by_layer
from tests.helpers import (
    assert_close,
    assert_matches_plain_run,
    mlp,
    mlp_loss,
    plain_run,
    regression_batches,
    restored,
    sharded_run,
    stack,
    token_batches,
)

SGD = optax.sgd(0.1, momentum=0.9)


def plan_for(params, **options):
    is_stack = not isinstance(params["layers"], list)
    mesh = jshard.make_mesh(data=4, model=2)
    rules = {"**/w": jax.P(None, "model")}
    return jshard.make_plan(params, mesh, rules, stacked="**" if is_stack else None, **options)


def lowered(params, plan, tx=SGD):
    batch = jshard.shard_batch(regression_batches(1)[0], plan)
    step = jax.jit(jshard.make_train_step(mlp_loss, tx, plan))
    return step.lower(jshard.abstract_state(params, tx, plan), batch)


@pytest.mark.parametrize(
    ("layout", "tx", "options"),
    [
        (dict, optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-3)), {}),
        (stack, SGD, {"microbatches": 2, "zero": 1}),
    ],
)
def test_an_offloaded_optimizer_trains_and_survives_a_checkpoint(layout, tx, options, tmp_path):
    params = layout(mlp())
    plan = plan_for(params, offload="optimizer", **options)
    state = assert_matches_plain_run(mlp_loss, params, tx, regression_batches(), plan)
    kinds = {x.sharding.memory_kind for x in jax.tree.leaves(state.opt_state) if x.ndim > 1}
    assert kinds == {"pinned_host"}
    assert plan.bytes_per_device["optimizer_state"] == 0
    for i, other in enumerate((plan, plan_for(params))):
        wanted = jshard.abstract_state(params, tx, other)
        found = restored(tmp_path / str(i), state, wanted)
        assert_close(found, state, atol=0)
        assert jax.tree.all(jax.tree.map(lambda x, y: x.sharding == y.sharding, found, wanted))


def test_a_step_that_is_not_finite_leaves_the_offloaded_state():
    [good], plan = regression_batches(1), plan_for(mlp(), offload="optimizer")
    _, state = sharded_run(
        mlp_loss, mlp(), SGD, [good, {**good, "y": good["y"] * np.inf}, good], plan
    )
    assert_close(state.params, plain_run(mlp_loss, mlp(), SGD, [good, good])[1])


def test_an_optimizer_that_reads_all_its_state_at_once_is_reported():
    def notes(tx):
        params = {"layers": [*mlp(1)["layers"], {"w": np.ones((32, 1), "f4"), "b": 0.0}]}
        return " ".join(read_fallbacks(lowered(params, plan_for(params, offload="optimizer"), tx)))

    assert "all at once" in notes(optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1)))
    assert "all at once" not in notes(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (stack, {"remat": "full:1,none:2,matmuls"}),
        (stack, {"remat": "full:3,none", "microbatches": 2}),
        (stack, {"remat": "full:3,none", "zero": 1}),
        (dict, {"remat": "full:2"}),
        (stack, {"offload": "activations"}),
        (dict, {"offload": ["activations", "optimizer"], "remat": "matmuls"}),
    ],
)
def test_remat_by_layer_and_offloaded_activations(layout, options):
    params = layout(mlp(5))
    plan = plan_for(params, **options)
    assert_matches_plain_run(mlp_loss, params, SGD, regression_batches(2), plan)
    program = lowered(params, plan)
    assert not [x for x in read_fallbacks(program) if "gathered at once" in x or "XLA chooses" in x]
    assert jshard.plan_from_json(plan.to_json(), params, plan.mesh) == plan


def test_counts_of_layers_are_cut_to_the_depth():
    assert remat_by_layer("full:20,matmuls", "none", 32) == [("full", 20), ("matmuls", 12)]
    assert remat_by_layer("full:0,attention:3", "none", 4) == [("attention", 3), ("none", 1)]
    assert remat_by_layer("full:20,matmuls", "none", 8) == [("full", 8)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remat": "full,matmuls"}, "counts of layers"),
        ({"remat": "full:-1"}, "counts of layers"),
        ({"offload": "weights"}, "not one of optimizer and activations"),
        ({"offload": "activations", "remat": "none"}, "has no policy"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        plan_for(mlp(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"data": 8}, {"data": 2, "context": 2, "model": 2}])
def test_the_mlp_in_chunks(mesh, monkeypatch):
    model = jax.jit(lambda: jshard.models.create("llama-tiny", layers=2, scan=True))()
    rules, batches = jshard.models.rules(model), token_batches(250, 2, rows=8, seq=32)
    plan = jshard.make_plan(model, jshard.make_mesh(**mesh), rules, remat="full")
    lengths, at_once = [], type(model.layers.mlp).at_once
    monkeypatch.setattr(sequence_chunks, "HIDDEN_BYTES", 2**13)
    monkeypatch.setattr(
        type(model.layers.mlp),
        "at_once",
        lambda mlp, x: lengths.append(x.shape[1]) or at_once(mlp, x),
    )
    assert_matches_plain_run(jshard.models.loss, model, SGD, batches, plan)
    assert min(lengths) <= 8


@pytest.mark.parametrize("trace_once", [False, True])
def test_remat_takes_static_leaves_and_traces_each_layer_unless_promised(trace_once):
    layers, scales = [{"w": np.float32(2), "f": abs}] * 3, iter([1.0, 2.0, 3.0])

    def block(layer, x):
        return layer["f"](x * layer["w"]) * next(scales)

    found = jshard.apply(
        lambda _, x: jshard.run_layers(block, layers, x, remat="full", trace_once=trace_once),
        plan_for(mlp()),
    )(mlp(), -np.ones(8, np.float32))
    assert (found[0] == 2**3 * 1 * 2 * 3) != trace_once
