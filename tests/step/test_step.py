import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from tests.helpers import (
    assert_close,
    assert_matches_plain_run,
    dense_layer,
    mlp,
    mlp_loss,
    plain_run,
    regression_batches,
    sharded_run,
    share,
    stack,
)

SGD = optax.sgd(0.1)


def one_step(loss_fn, params, batch, plan, **options):
    step = jax.jit(jshard.make_train_step(loss_fn, SGD, plan, **options))
    return step(jshard.init_state(params, SGD, plan), jshard.shard_batch(batch, plan))


def data_plan(params, **options):
    return jshard.make_plan(params, jshard.make_mesh(data=8), **options)


def masked_loss(params, batch):
    errors = (jshard.run_layers(dense_layer, params["layers"], batch["x"]) - batch["y"]) ** 2
    return jshard.Mean((errors * batch["mask"]).sum(), batch["mask"].sum())


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_microbatches_of_unequal_weight_give_the_full_batchs_gradient(zero):
    mask = np.zeros((32, 32), np.float32)
    mask[0, :10] = mask[[1, 5, 13, 17], :25] = 1  # 10, 100, 0 and 0 in the four microbatches
    batches = [{**batch, "mask": mask} for batch in regression_batches()]
    plan = data_plan(mlp(), zero=zero, microbatches=4)
    assert_matches_plain_run(masked_loss, mlp(), SGD, batches, plan, atol=1e-6)


def test_a_fully_masked_batch_changes_nothing():
    batch = {**regression_batches(1)[0], "mask": np.zeros((32, 32), np.float32)}
    state, metrics = one_step(masked_loss, mlp(), batch, data_plan(mlp()), microbatches=2)
    assert metrics["loss"] == 0
    assert_close(state.params, mlp(), atol=0)


def test_metrics_are_averaged_over_microbatches_and_updates_are_carried_through_them():
    def loss_fn(params, batch):
        positive = jshard.Mean(jnp.maximum(batch["x"], 0).sum(), (batch["x"] > 0).sum())
        metrics = {"x": {"mean": batch["x"].mean(0), "positive": positive}}
        return jshard.Output(mlp_loss(params, batch), metrics, {"calls": params["calls"] + 1})

    params, [batch] = {**mlp(), "calls": np.int32(0)}, regression_batches(1)
    state, metrics = one_step(loss_fn, params, batch, data_plan(params), microbatches=4)
    assert state.params["calls"] == 4
    x = batch["x"]
    assert_close(metrics["x"], {"mean": x.mean(0), "positive": x[x > 0].mean()})


def test_each_step_and_microbatch_gets_a_new_key():
    def loss_fn(params, batch, key):
        draws = jnp.roll(params["draws"], 1).at[0].set(jax.random.bits(key))
        return jshard.Output(mlp_loss(params, batch), updates={"draws": draws})

    params = {**mlp(), "draws": np.zeros(6, np.uint32)}
    plan = data_plan(params, microbatches=2)
    _, state = sharded_run(loss_fn, params, SGD, regression_batches(), plan, rng=jax.random.key(1))
    assert len(set(state.params["draws"].tolist()) - {0}) == 6


def test_compute_dtype_casts_trained_weights_and_floating_batch_leaves_only():
    params, seen = {**mlp(), "frozen": np.ones((8, 8), np.float32)}, {}

    def loss_fn(params, batch):
        named = {"w": params["layers"][0]["w"], "frozen": params["frozen"], **batch}
        seen.update((name, x.dtype.name) for name, x in named.items())
        return mlp_loss(params, batch) * params["frozen"].mean() * batch["scale"]

    batch = {**regression_batches(1)[0], "ids": np.arange(32), "scale": 1.0}
    plan = data_plan(params, trainable="layers/**", compute_dtype="bfloat16")
    state, _ = one_step(loss_fn, params, batch, plan)
    assert seen == {"frozen": "float32", "scale": "float32", "ids": "int32"} | dict.fromkeys(
        ["w", "x", "y"], "bfloat16"
    )
    assert {x.dtype.name for x in jax.tree.leaves(state.params)} == {"float32"}
    assert share(state.params["frozen"]) == 8
    np.testing.assert_array_equal(state.params["frozen"], 1)
    assert_close(
        state.params["layers"], plain_run(mlp_loss, mlp(), SGD, [batch])[1]["layers"], 1e-4
    )
    one_step(loss_fn, params, batch, plan, compute_dtype=None)
    assert seen["w"] == seen["x"] == "float32"


def test_float16_scales_the_loss_so_that_small_gradients_survive():
    def loss_fn(params, batch):
        return (batch * params["w"]).astype(jnp.float32).mean() * 1e-7

    params, batch = {"w": np.zeros(8, np.float32)}, np.ones((8, 8), np.float32)
    state, metrics = one_step(loss_fn, params, batch, data_plan(params, compute_dtype="float16"))
    np.testing.assert_allclose(state.params["w"], -0.1 * 1e-7 / 8, rtol=0.02)
    assert not metrics["skipped"]


def test_float16_skips_a_step_that_overflows():
    params, batch = {"w": np.zeros(8, np.float32)}, np.full((8, 8), 1e4, np.float32)
    plan = data_plan(params, compute_dtype="float16")
    state, metrics = one_step(lambda p, x: (x * p["w"]).mean(), params, batch, plan)
    assert (metrics["skipped"], state.loss_scale, state.step) == (
        True,
        metrics["loss_scale"] / 2,
        1,
    )
    np.testing.assert_array_equal(state.params["w"], 0)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda p, b: b["x"].mean(0), r"returned shape \(32,\)"),
        (lambda p, b: (mlp_loss(p, b), {}), "returned a tuple"),
        (lambda p, b: jshard.Output(mlp_loss(p, b), [1.0]), "must be a dict"),
        (
            lambda p, b: jshard.Output(mlp_loss(p, b), updates={"cont": 1}),
            "nearest paths are count",
        ),
        (
            lambda p, b: jshard.Output(mlp_loss(p, b), updates={"count": b["x"]}),
            "changes the shape",
        ),
        (lambda p, b: jshard.Output(1.0, updates={"layers/0/b": b["x"][0]}), "optimizer trains"),
    ],
)
def test_a_bad_result_is_refused(loss_fn, message):
    params = {**mlp(), "count": np.int32(0)}
    with pytest.raises(jshard.ShardingError, match=message):
        one_step(loss_fn, params, regression_batches(1)[0], data_plan(params))


def test_remat_is_refused_where_it_would_do_nothing():
    plan = data_plan(mlp(), remat="full")
    with pytest.raises(jshard.ShardingError, match="run_layers"):
        one_step(
            lambda p, b: dense_layer(p["layers"][0], b["x"]).sum(),
            mlp(),
            regression_batches(1)[0],
            plan,
        )


def test_a_step_runs_without_jit():
    plan, [batch] = data_plan(mlp(1)), regression_batches(1)
    state, _ = jshard.make_train_step(mlp_loss, SGD, plan)(
        jshard.init_state(mlp(1), SGD, plan), batch
    )
    assert_close(state.params, plain_run(mlp_loss, mlp(1), SGD, [batch])[1])


@pytest.mark.parametrize("params", [mlp(6), stack(mlp(6))], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("zero", [1, 3])
def test_apply_gives_the_plain_value_and_gradient(params, zero):
    mesh, [batch] = jshard.make_mesh(data=4, model=2), regression_batches(1)
    plan = jshard.make_plan(params, mesh, zero=zero)
    stored = jshard.init_state(params, SGD, plan).params
    found = jax.jit(jax.value_and_grad(jshard.apply(mlp_loss, plan)))(stored, batch)
    assert_close(found, jax.jit(jax.value_and_grad(mlp_loss))(params, batch))


def test_apply_casts_and_passes_other_arguments_through():
    def fn(params, x, *, name):
        return {name: dense_layer(params["layers"][0], x), "w": params["layers"][0]["w"]}

    plan = data_plan(mlp(), compute_dtype="bfloat16")
    out = jshard.apply(fn, plan)(
        jshard.init_state(mlp(), SGD, plan).params, np.ones((3, 32)), name="y"
    )
    assert out["y"].dtype == out["w"].dtype == jnp.bfloat16
    assert out["w"].sharding.is_fully_replicated


def test_leaves_of_every_kind():
    params = {
        **mlp(1),
        "scalars": (np.float32(1), 2.0, 3, None),
        "empty": np.zeros((0, 8), np.float32),
        "mask": np.ones(3, bool),
    }

    def loss_fn(params, batch):
        a, b, c, _ = params["scalars"]
        return mlp_loss(params, batch) * a * b * c + params["empty"].sum()

    losses, state = sharded_run(loss_fn, params, SGD, regression_batches(2), data_plan(params))
    assert losses[0] == pytest.approx(6 * float(mlp_loss(params, regression_batches(1)[0])))
    assert state.params["scalars"][1] < 2 < state.params["scalars"][2] == 3


def spoilable_loss(params, batch):
    """One row's `x` of 0 spoils only the gradient, and its `y` of NaN only the loss."""
    loss = jnp.sqrt(batch["x"] * params["w"]).mean() + batch["y"].mean()
    return jshard.Output(loss, updates={"seen": params["seen"] + 1})


def spoiled_step(tx, x=1.0, y=0.0, **options):
    params = {"w": np.ones(64, np.float32), "seen": np.int32(0), "key": jax.random.key(0)}
    batch = {"x": np.ones((8, 64), np.float32), "y": np.zeros(8, np.float32)}
    batch["x"][5, 9], batch["y"][2] = x, y
    plan = data_plan(params)
    before = jshard.init_state(params, tx, plan)
    step = jax.jit(jshard.make_train_step(spoilable_loss, tx, plan, **options))
    return before, *step(before, jshard.shard_batch(batch, plan))


@pytest.mark.parametrize("fault", [{"x": 0.0}, {"y": np.nan}], ids=["gradient", "loss"])
def test_one_value_that_is_not_finite_skips_the_update_on_every_device(fault):
    before, after, metrics = spoiled_step(optax.adam(0.1), **fault)
    assert (metrics["skipped"], after.step) == (True, 1)
    assert_close(after.replace(step=before.step), before, atol=0)


def test_a_finite_step_is_taken_and_reports_its_gradients_norm():
    _, after, metrics = spoiled_step(SGD)
    assert (metrics["skipped"], after.params["seen"]) == (False, 1)
    assert metrics["gradient_norm"] == pytest.approx(0.5 / 64 * 64**0.5)


def test_the_guard_gives_way_when_told_or_when_the_optimizer_has_its_own():
    _, after, metrics = spoiled_step(SGD, x=0.0, skip_nonfinite=False)
    assert (list(metrics), np.isnan(after.params["w"]).sum()) == (["loss"], 1)
    _, after, _ = spoiled_step(optax.chain(optax.zero_nans(), SGD), x=0.0)
    assert (np.asarray(after.params["w"]) < 1).sum() == 63
    _, after, _ = spoiled_step(optax.apply_if_finite(SGD, 3), x=0.0)
    assert after.opt_state.notfinite_count == 1
