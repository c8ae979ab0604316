"""Devices that repeat a computation round it differently on GPUs. Here noise stands for that."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from jshard.scripts.check.kinds.step import drifted
from tests.helpers import (
    assert_close,
    dense_layer,
    mlp,
    mlp_loss,
    plain_run,
    regression_batches,
    restored,
    sharded_run,
    stack,
)

TX = optax.sgd(0.1, momentum=0.9)


def noisy_loss(mesh):
    """The gradient of each layer's output is off in its last bits, but on the first device."""

    def perturb(x):
        return x * (1 + 3e-7 * jax.lax.axis_index("model"))

    noisy, rows = jax.custom_vjp(lambda x: x), jax.P("data")
    on_shards = jax.shard_map(perturb, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    noisy.defvjp(lambda x: (x, None), lambda _, gradient: (on_shards(gradient),))

    def loss(params, batch):
        x = jshard.run_layers(lambda w, x: noisy(dense_layer(w, x)), params["layers"], batch["x"])
        return jnp.mean((x - batch["y"]) ** 2)

    return loss


@pytest.mark.parametrize(
    ("layout", "options"),
    [(dict, {"zero": 0}), (stack, {"zero": 3, "microbatches": 2, "stacked": "**"})],
)
def test_replicas_stay_equal(layout, options):
    params, mesh, batches = layout(mlp()), jshard.make_mesh(data=2, model=4), regression_batches()
    plan = jshard.make_plan(params, mesh, **options)
    _, state = sharded_run(noisy_loss(mesh), params, TX, batches, plan)
    assert drifted(state) is None
    assert_close(state.params, plain_run(mlp_loss, params, TX, batches)[1])


def test_a_state_whose_replicas_differ_is_restored_as_its_first_replica(tmp_path):
    plan = jshard.make_plan(mlp(), jshard.make_mesh(data=2, model=4))
    state = jshard.init_state(mlp(), TX, plan)

    def apart(x):
        shards = [
            jax.device_put(s.data + np.float32(s.replica_id), s.device)
            for s in x.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)

    unequal = state.replace(params=jax.tree.map(apart, state.params))
    assert drifted(unequal)
    assert_close(restored(tmp_path, unequal, state), state, atol=0)
