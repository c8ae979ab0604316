import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from tests.helpers import (
    assert_close,
    mlp,
    mlp_loss,
    plain_run,
    random,
    regression_batches,
    sharded_run,
    stack,
)

SGD = optax.sgd(0.1)


def rounded(x, dtype):
    scale = 2 ** (jnp.floor(jnp.log2(jnp.abs(x).max() / float(jnp.finfo(dtype).max))) + 1)
    return (x / scale).astype(dtype).astype(x.dtype) * scale


@jax.custom_vjp
def by_hand(x, w):
    return forward(x, w)[0]


def forward(x, w):
    x, w = rounded(x, jnp.float8_e4m3fn), rounded(w, jnp.float8_e4m3fn)
    return x @ w, (x, w)


def backward(saved, g):
    g = rounded(g, jnp.float8_e5m2)
    return g @ saved[1].T, saved[0].T @ g


by_hand.defvjp(forward, backward)


def loss_by_hand(params, batch):
    x = batch["x"]
    for layer in params["layers"]:
        x = jnp.tanh(by_hand(x, layer["w"]) + layer["b"])
    return jnp.mean((x - batch["y"]) ** 2)


@pytest.mark.parametrize(
    ("zero", "scanned", "remat"),
    [(0, False, None), (1, True, "none"), (2, False, "full"), (3, False, None), (3, True, None)],
)
def test_an_unmodified_model_gets_the_recipe_at_every_stage(zero, scanned, remat):
    layout = stack if scanned else dict
    mesh, batches = jshard.make_mesh(data=4, model=2), regression_batches(2)
    options = {"zero": zero, "remat": remat, "stacked": "**" if scanned else None}
    plan = jshard.make_plan(layout(mlp()), mesh, {"**/w": P(None, "model")}, fp8=True, **options)
    losses, state = sharded_run(mlp_loss, layout(mlp()), SGD, batches, plan)
    expected_losses, expected = plain_run(loss_by_hand, mlp(), SGD, batches)
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5, rtol=0)
    assert_close(state.params, layout(expected))
    assert abs(plain_run(mlp_loss, mlp(), SGD, batches)[0][0] - losses[0]) > 1e-4


@pytest.mark.parametrize("layout", [dict, stack])
def test_weights_travel_in_fp8_unless_something_else_reads_them(layout):
    def gathered_types(loss_fn):
        params, mesh = layout(mlp()), jshard.make_mesh(data=8)
        plan = jshard.make_plan(params, mesh, fp8=True, stacked="**" if layout is stack else None)
        step = jax.jit(jshard.make_train_step(loss_fn, SGD, plan))
        batch = jshard.shard_batch(regression_batches(1)[0], plan)
        text = step.lower(jshard.abstract_state(params, SGD, plan), batch).as_text()
        return set(re.findall(r"sharding_constraint .*\[\{\}, \{\}\]> : tensor<32x32x(f8)", text))

    def decayed(params, batch):
        return mlp_loss(params, batch) + sum(jnp.sum(x**2) for x in jax.tree.leaves(params))

    assert (gathered_types(mlp_loss), gathered_types(decayed)) == ({"f8"}, set())


def test_activations_travel_in_fp8_under_tensor_parallelism_with_the_same_result():
    params = jax.jit(lambda: jshard.models.create("llama-tiny", layers=1, scan=True))()
    batch, rules = {"tokens": np.arange(8 * 16).reshape(8, 16)}, jshard.models.rules(params)
    results, types = [], []
    for model in (1, 2):
        mesh = jshard.make_mesh(data=2, model=model, devices=jax.devices()[: 2 * model])
        plan = jshard.make_plan(params, mesh, rules, fp8=True)
        step = jax.jit(jshard.make_train_step(jshard.models.loss, optax.sgd(0.1), plan))
        inputs = jshard.init_state(params, optax.sgd(0.1), plan), jshard.shard_batch(batch, plan)
        lowered = step.lower(*inputs)
        types.append(set(re.findall(r"stablehlo.all_gather.*x(f8\w+)>", lowered.as_text())))
        results.append(lowered.compile()(*inputs)[0].params)
    assert types == [set(), {"f8E4M3FN", "f8E5M2"}]
    assert_close(*results, 2e-4)


@pytest.mark.parametrize(("zero", "dtype"), [(1, "float16"), (3, "bfloat16")])
def test_microbatches_in_half_precision_follow_float32(zero, dtype):
    mesh, batches = jshard.make_mesh(data=8), regression_batches(2)
    plan = jshard.make_plan(mlp(), mesh, zero=zero, microbatches=2, compute_dtype=dtype, fp8=True)
    _, state = sharded_run(mlp_loss, mlp(), SGD, batches, plan)
    found, expected = (
        np.asarray(params["layers"][0]["w"]) - mlp()["layers"][0]["w"]
        for params in (state.params, plain_run(mlp_loss, mlp(), SGD, batches)[1])
    )
    assert np.linalg.norm(found - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize(("size", "is_finite"), [(0, True), (1e-30, True), (np.inf, False)])
def test_extreme_inputs(size, is_finite):
    w, x = random(8, 8), np.full((8, 8), size, np.float32)
    plan = jshard.make_plan({"w": w}, jshard.make_mesh(), fp8="w")
    [loss], _ = sharded_run(lambda p, x: (x @ p["w"]).sum(), {"w": w}, SGD, [x], plan)
    assert np.isfinite(loss) == is_finite


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(("preset", "matrices"), [("llama-tiny", 7), ("gpt2-tiny", 6)])
def test_true_takes_the_layers_matrices_and_spares_the_head(preset, matrices, scan):
    def init():
        return jshard.models.create(preset, layers=1, scan=scan)

    mesh = jshard.make_mesh()
    plan = jshard.make_plan(init, mesh, fp8=True, remat="none")
    chosen = [p.path for p in plan.placements if p.fp8]
    assert len(chosen) == str(plan).count("(FP8)") == matrices
    assert all(re.fullmatch("layers/.*/kernel", path) for path in chosen)
    assert jshard.plan_from_json(plan.to_json(), init, mesh).placements == plan.placements


@pytest.mark.parametrize(
    ("fp8", "message"), [(True, "numbered or stacked layers"), ("b", "fp8= pattern 'b' matches no")]
)
def test_mistakes_are_named(fp8, message):
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.make_plan(mlp()["layers"][0], jshard.make_mesh(), fp8=fp8)
