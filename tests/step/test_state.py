import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import assert_close, mlp, mlp_loss, regression_batches, sharded_run, share, stack

RULES = {"**/w": P(None, "model")}


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_each_device_holds_an_eighth_of_the_state_from_stage_1(zero):
    tx = optax.adamw(1e-3)
    plan = jshard.make_plan(mlp(), jshard.make_mesh(data=8), zero=zero, tx=tx)
    _, trained = sharded_run(mlp_loss, mlp(), tx, regression_batches(), plan)
    for state in (jshard.init_state(mlp(), tx, plan), trained):
        arrays = jax.tree.leaves((state.params, state.opt_state[0].mu, state.opt_state[0].nu))
        assert {share(x) for x in arrays} == {8 if zero else 1}
        held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state.opt_state))
        assert held == plan.bytes_per_device["optimizer_state"]
    assert trained.step == 3


@pytest.mark.parametrize("depth", [1, 3, 8])
@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.adafactor(0.1, min_dim_size_to_factor=16)])
def test_the_layer_axis_stays_whole(depth, tx):
    params = stack(mlp(depth))
    plan = jshard.make_plan(params, jshard.make_mesh(data=2, model=4), RULES, stacked="layers/**")
    state = jshard.init_state(params, tx, plan)
    stacks = [x for x in jax.tree.leaves(state) if x.ndim > 1]
    assert {x.addressable_shards[0].data.shape[0] for x in stacks} == {depth}
    assert min(map(share, stacks)) > 1


def test_a_random_weight_is_never_whole_on_a_device():
    def init():
        return {"w": jax.random.normal(jax.random.key(0), (4096, 32768))}

    tx, plan = optax.sgd(0.1), jshard.make_plan(init, jshard.make_mesh(data=8))
    compiled = jax.jit(lambda: jshard.init_state(init, tx, plan)).lower().compile()
    assert "[512,32768]" in compiled.as_text()
    assert "[4096,32768]" not in compiled.as_text()


def test_a_numpy_weight_goes_to_the_devices_in_shards():
    weight = np.broadcast_to(np.arange(32768, dtype=np.float32), (4096, 32768))
    plan = jshard.make_plan({"w": weight}, jshard.make_mesh(data=8))
    for params in ({"w": weight}, lambda: {"w": weight}):
        state = jshard.init_state(params, optax.sgd(0.1), plan)
        assert share(state.params["w"]) == 8
        assert not [x for x in jax.live_arrays() if x.size == weight.size and share(x) == 1]
        np.testing.assert_array_equal(state.params["w"].addressable_shards[7].data[0], weight[0])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: lambda: x], ids=["tree", "function"])
@pytest.mark.parametrize("mesh", [{}, {"data": 8}])
def test_donation_leaves_the_callers_arrays_alive(mesh, wrap):
    plan = jshard.make_plan(mlp(), jshard.make_mesh(**mesh), zero=0)
    for mine in (jax.device_put(mlp()), jax.device_put(mlp(), plan.shardings)):
        sharded_run(mlp_loss, wrap(mine), optax.sgd(0.1), regression_batches(1), plan)
        assert_close(mine, mlp(), atol=0)


def test_half_precision_weights_get_float32_masters_only_with_a_compute_dtype():
    params, mesh = {"w": jnp.ones((8, 8), jnp.bfloat16)}, jshard.make_mesh(data=8)
    for compute_dtype, expected in [("bfloat16", jnp.float32), (None, jnp.bfloat16)]:
        plan = jshard.make_plan(params, mesh, compute_dtype=compute_dtype)
        assert jshard.init_state(params, optax.adam(0.1), plan).params["w"].dtype == expected


def test_a_restored_state_needs_no_second_compilation():
    tx, batches = optax.adam(0.1), regression_batches()
    plan = jshard.make_plan(mlp(), jshard.make_mesh(data=4, model=2), RULES)
    step = jax.jit(jshard.make_train_step(mlp_loss, tx, plan), donate_argnums=0)
    shardings = jax.tree.map(lambda x: x.sharding, jshard.abstract_state(mlp(), tx, plan))
    state = jshard.init_state(mlp(), tx, plan)
    for batch in batches:
        state, _ = step(state, jshard.shard_batch(batch, plan))
        state = jax.device_put(jax.device_get(state), shardings)
    assert step._cache_size() == 1


def test_parameters_that_are_not_the_plans_are_refused():
    plan = jshard.make_plan(mlp(), jshard.make_mesh(data=8))
    with pytest.raises(jshard.ShardingError, match=r"layers/0/b is \(16,\) here and \(32,\) in"):
        jshard.init_state(mlp(width=16), optax.sgd(0.1), plan)
    with pytest.raises(jshard.ShardingError, match="only a shape"):
        jshard.init_state(jax.eval_shape(mlp), optax.sgd(0.1), plan)
    with pytest.raises(jshard.ShardingError, match="name is a str, not an array"):
        jshard.make_plan({"name": "llama"}, plan.mesh)
