"""A state in bfloat16, rounded stochastically."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jshard
import jshard.models
from tests.helpers import mlp, mlp_loss, random, regression_batches, restored, sharded_run


def plan_for(params, tx=None, **sizes):
    mesh = jshard.make_mesh(**sizes, devices=jax.devices()[: np.prod([1, *sizes.values()])])
    rules = {"w": jax.P(None, "model")} if "model" in sizes else None
    return jshard.make_plan(params, mesh, rules, state_dtype="bfloat16", tx=tx)


def pull(params, batch):
    """Its gradient is the same to the last bit on any mesh."""
    return (params["w"] * random(64, 64)).sum() + 0 * batch.sum()


def test_updates_that_nearest_rounding_would_drop_are_kept_on_average():
    params, tx = {"w": np.ones((64, 64), "f4")}, optax.sgd(1e-4)
    run = lambda params, batch: params["w"].sum() + 0 * batch.sum()  # noqa: E731
    _, state = sharded_run(run, params, tx, [np.ones(8)] * 100, plan_for(params, data=2))
    found = np.asarray(state.params["w"], "f8")
    assert state.params["w"].dtype == jnp.bfloat16
    # Each step falls by 2**-8 with a chance of 0.0256, so the count of falls is binomial.
    assert found.mean() == pytest.approx(0.99, abs=4e-4)  # four standard errors
    assert found.std() == pytest.approx(2**-8 * (100 * 0.0256 * 0.9744) ** 0.5, rel=0.05)
    assert abs(np.corrcoef(found[1:].ravel(), found[:-1].ravel())[0, 1]) < 0.05


def test_the_bits_are_the_same_on_any_mesh_and_after_a_resume(tmp_path):
    params, tx, batch = {"w": random(64, 64, seed=1)}, optax.adamw(1e-3), np.ones(8)
    _, whole = sharded_run(pull, params, tx, [batch] * 4, plan_for(params, data=1))
    _, half = sharded_run(pull, params, tx, [batch] * 2, plan_for(params, data=8))
    plan = plan_for(params, data=2, model=2)
    state = restored(tmp_path, half, jshard.abstract_state(params, tx, plan))
    step = jax.jit(jshard.make_train_step(pull, tx, plan))
    for _ in range(2):
        state, _ = step(state, jshard.shard_batch(batch, plan))
    jax.tree.map(np.testing.assert_array_equal, state, whole)
    assert {str(x.dtype) for x in jax.tree.leaves(state) if x.ndim} == {"bfloat16"}


@pytest.mark.parametrize("tx", [optax.adafactor(0.01, 8), optax.contrib.muon(0.01)])
def test_small_state_stays_wide_and_the_plan_counts_it(tx):
    params = mlp(1)
    plan = plan_for(params, tx, data=1)
    losses, state = sharded_run(mlp_loss, params, tx, regression_batches(1) * 5, plan)
    assert losses[-1] < losses[0]
    arrays = jax.tree.leaves(state.opt_state)
    assert any(x.dtype == jnp.float32 and x.size > 1 for x in arrays)
    assert all(x.dtype == jnp.bfloat16 for x in arrays if x.shape == (32, 32))
    assert plan.optimizer_bytes == sum(x.nbytes for x in arrays)
    assert plan.bytes_per_device["weights"] == 2 * 33 * 32


def test_the_loss_sees_the_models_own_dtype_and_a_skipped_step_changes_nothing():
    def loss(params, batch):
        assert params["w"].dtype == jnp.float32
        return pull(params, batch)

    params, tx = {"w": random(64, 64)}, optax.adam(0.1)
    _, state = sharded_run(loss, params, tx, [np.full(8, np.nan)], plan_for(params, data=2))
    np.testing.assert_array_equal(state.params["w"], params["w"].astype(jnp.bfloat16))


def test_a_saved_plan_keeps_it_and_other_dtypes_are_refused():
    plan = plan_for(params := mlp(1), data=2)
    assert json.loads(plan.to_json())["version"] == 4
    assert jshard.plan_from_json(plan.to_json(), params, plan.mesh) == plan
    assert "bfloat16 state" in str(plan)
    with pytest.raises(jshard.ShardingError, match="state_dtype='float16' is not one of"):
        jshard.make_plan(params, plan.mesh, state_dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_its_run_can_be_read_and_begun_from(lora_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"batch": 2, "seq": 8, "steps": 1, "cpu_devices": len(jax.devices()[:2]), "plot": False}
    own = flags | {"layers": 1, "lora_rank": lora_rank, "out": "run"}
    jshard.models.finetune(**own, state_dtype="bfloat16")
    with pytest.raises(jshard.ShardingError, match="--state-dtype: bfloat16 there"):
        jshard.models.finetune(**own | {"steps": 2})
    trained = jax.tree.leaves(nnx.state(jshard.models.load("run"), nnx.Param))
    assert {str(x.dtype) for x in trained} == {"float32"}
    assert all((x == x.astype(jnp.bfloat16)).all() for x in trained)
    jshard.models.finetune(**flags, model="run", out="next", state_dtype="bfloat16")
    assert jshard.models.export(jshard.models.load("next"), "exported").is_dir()
