"""A step's keyword arguments, its summed metrics, and frozen weights in the compute dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import COMPILATIONS, assert_close, mlp, mlp_loss, random, regression_batches

SGD = optax.sgd(0.1)
RULES = {"**/w": P(None, "model")}


def one_step(loss_fn, params, batch, tx=SGD, extras=None, **settings):
    plan = jshard.make_plan(params, jshard.make_mesh(data=4, model=2), RULES, **settings)
    step = jax.jit(jshard.make_train_step(loss_fn, tx, plan))
    state = jshard.init_state(params, tx, plan)
    return step(state, jshard.shard_batch(batch, plan), **(extras or {}))


def distillation_loss(params, batch, *, teacher, weight, by_row):
    imitation = mlp_loss(params, {**batch, "y": jnp.tanh(batch["x"] @ teacher["w"])})
    return mlp_loss(params, batch) + weight * imitation * by_row.sum()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_extras_reach_the_loss_whole_and_change_with_no_recompilation(microbatches):
    params = expected = mlp()
    mesh = jshard.make_mesh(data=4, model=2)
    plan = jshard.make_plan(params, mesh, RULES, zero=3, microbatches=microbatches)
    step = jax.jit(jshard.make_train_step(distillation_loss, SGD, plan), donate_argnums=0)
    state, before = jshard.init_state(params, SGD, plan), COMPILATIONS["jit(train_step)"]
    gradient = jax.jit(jax.grad(distillation_loss))
    for i, batch in enumerate(regression_batches()):
        # `by_row` is as long as the batch, so a step that split it would get another sum.
        extras = {"teacher": {"w": random(32, 32, seed=i)}, "by_row": np.ones(32, "f") / 32}
        state, _ = step(state, jshard.shard_batch(batch, plan), weight=0.5 * i, **extras)
        grads = gradient(expected, batch, weight=0.5 * i, **extras)
        expected = jax.tree.map(lambda x, g: x - 0.1 * g, expected, grads)
    assert COMPILATIONS["jit(train_step)"] == before + 1
    assert_close(state.params, expected)


def test_an_extra_may_be_a_module_that_changes_itself():
    teacher = nnx.Sequential(
        nnx.BatchNorm(32, rngs=nnx.Rngs(0)), nnx.Linear(32, 32, rngs=nnx.Rngs(1))
    )
    [batch] = regression_batches(1)

    def loss_fn(params, batch, teacher):
        return mlp_loss(params, {**batch, "y": teacher(batch["x"])})

    _, metrics = one_step(loss_fn, mlp(), batch, extras={"teacher": teacher}, zero=3)
    np.testing.assert_allclose(metrics["loss"], loss_fn(mlp(), batch, teacher), atol=1e-5)


def test_a_line_search_sees_the_extras():
    [batch] = regression_batches(1)

    def loss_fn(params, batch, weight):
        return weight * mlp_loss(params, batch)

    scaled, _ = one_step(loss_fn, mlp(), batch, optax.lbfgs(), {"weight": 3.0})
    fixed, _ = one_step(lambda p, b: loss_fn(p, b, 3.0), mlp(), batch, optax.lbfgs())
    assert_close(scaled.params, fixed.params)


def test_a_sum_adds_up_over_microbatches_and_a_mean_is_weighted():
    [batch] = regression_batches(1)
    batch["kept"] = np.arange(32) % 4 < np.arange(32) // 8

    def loss_fn(params, batch):
        kept = batch["kept"]
        metrics = {
            "tokens": jshard.Sum(kept.sum()),
            "large": jshard.Sum(jnp.int32(2**24 + 1)),
            "by_feature": jshard.Sum(batch["x"].sum(0).astype(jnp.bfloat16) * 0 + 1),
            "nested": {"first": jshard.Mean((batch["x"][:, 0] * kept).sum(), kept.sum())},
        }
        return jshard.Output(mlp_loss(params, batch), metrics=metrics)

    _, metrics = one_step(loss_fn, mlp(), batch, microbatches=4)
    assert metrics["tokens"] == batch["kept"].sum() == 12
    assert int(metrics["large"]) == 4 * (2**24 + 1)
    np.testing.assert_array_equal(metrics["by_feature"], np.full(32, 4))
    expected = batch["x"][batch["kept"], 0].mean()
    np.testing.assert_allclose(metrics["nested"]["first"], expected, atol=1e-6)


def test_a_sum_is_refused_as_the_loss():
    with pytest.raises(jshard.ShardingError, match=r"must be a scalar.*Sum"):
        one_step(lambda p, b: jshard.Sum(mlp_loss(p, b)), mlp(), regression_batches(1)[0])


def preference_loss(params, batch):
    margin = mlp_loss(params["policy"], batch) - mlp_loss(params["reference"], batch)
    return -jax.nn.log_sigmoid(1000 * margin.astype(jnp.float32))


@pytest.mark.parametrize(("zero", "microbatches"), [(0, 1), (2, 2), (3, 1)])
def test_a_frozen_copy_that_is_cast_computes_what_the_policy_does(zero, microbatches):
    params, [batch] = {"policy": mlp(), "reference": mlp()}, regression_batches(1)
    settings = {"compute_dtype": "bfloat16", "trainable": "policy/**"}
    settings |= {"zero": zero, "microbatches": microbatches}
    state, metrics = one_step(preference_loss, params, batch, **settings)
    assert metrics["loss"] == pytest.approx(np.log(2), abs=1e-6)
    assert_close(state.params["reference"], mlp(), atol=0)
    _, uncast = one_step(preference_loss, params, batch, cast="policy/**", **settings)
    assert abs(uncast["loss"] - np.log(2)) > 1e-3


def test_the_plan_says_that_a_frozen_matrix_is_not_cast_and_remembers_when_it_is():
    params, mesh = {"policy": mlp(), "reference": mlp()}, jshard.make_mesh(data=4, model=2)
    settings = {"compute_dtype": "bfloat16", "trainable": "policy/**"}
    plain = jshard.make_plan(params, mesh, RULES, cast="policy/**", **settings)
    assert "makes its matmul float32, and what follows: reference/layers/*/w" in str(plain)
    for patterns in ("**", None):
        cast = jshard.make_plan(params, mesh, RULES, cast=patterns, **settings)
        assert "makes its matmul" not in str(cast)
        assert jshard.plan_from_json(cast.to_json(), params, mesh) == cast != plain
    with pytest.raises(jshard.ShardingError, match="cast= pattern"):
        jshard.make_plan(params, mesh, RULES, cast="teacher/**", **settings)


def test_a_trained_weight_that_cast_leaves_out_stays_in_float32():
    def loss_fn(params, batch):
        layer = params["layers"][0]
        assert (layer["w"].dtype, layer["b"].dtype) == (jnp.bfloat16, jnp.float32)
        return jnp.sum(layer["b"] ** 2) / 2 + 0 * mlp_loss(params, batch)

    [batch] = regression_batches(1)
    state, _ = one_step(loss_fn, mlp(), batch, compute_dtype="bfloat16", cast="**/w", zero=3)
    assert_close(state.params["layers"][0]["b"], 0.9 * mlp()["layers"][0]["b"], atol=1e-6)


@pytest.mark.parametrize("size", [1e25, 3e38, 1e-30])
def test_a_finite_gradient_of_any_size_is_taken(size):
    params = {"w": np.zeros((8, 8), "f")}
    tx = optax.sgd(1 / size) if size < 1e30 else optax.sgd(1e-30)
    state, metrics = one_step(lambda p, b: jnp.sum(p["w"] * size), params, np.ones(8), tx)
    assert not metrics["skipped"]
    np.testing.assert_allclose(state.params["w"], -max(1, size * 1e-30), rtol=1e-5)
    if size == 1e25:
        np.testing.assert_allclose(metrics["gradient_norm"], 8e25, rtol=1e-5)


@pytest.mark.parametrize("size", [np.inf, np.nan])
def test_one_that_is_not_finite_is_still_skipped(size):
    def loss_fn(params, batch):
        scaled = jax.custom_jvp(lambda w: w)
        scaled.defjvps(lambda t, *_: t * size)
        return jnp.sum(scaled(params["w"]))

    state, metrics = one_step(loss_fn, {"w": np.zeros((8, 8), "f")}, np.ones(8))
    assert metrics["skipped"]
    assert not state.params["w"].any()


def test_the_solver_takes_extras():
    [batch] = regression_batches(1)
    extras = {"teacher": {"w": random(32, 32)}, "weight": 0.5, "by_row": np.ones(32, "f")}
    plan = jshard.solve(distillation_loss, mlp(), batch, jshard.make_mesh(data=8), extras=extras)
    step = jax.jit(jshard.make_train_step(distillation_loss, SGD, plan))
    state = jshard.init_state(mlp(), SGD, plan)
    _, metrics = step(state, jshard.shard_batch(batch, plan), **extras)
    expected = distillation_loss(mlp(), batch, **extras)
    np.testing.assert_allclose(metrics["loss"], expected, rtol=1e-5)
