"""A start that is out of range moves back into range, as on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from tests.helpers import assert_close, assert_matches_plain_run, random

PARAMS = {"w": random(4, 4), "row": random(1, 4)}
PLAN = jshard.make_plan(PARAMS, jshard.make_mesh(data=8), zero=0)
BATCH = {"x": random(8, 4), "start": np.arange(8, dtype=np.int32) + 2}


def write(params, x, start):
    return jax.lax.dynamic_update_slice(x, params["row"], (start, 0))


def write_in_a_loop(params, x, start):
    return jax.lax.fori_loop(0, 2, lambda i, x: write(params, x, start + i), x)


def read(params, x, start):
    return x * jax.lax.dynamic_slice(x, (start, 0), (1, 4))


def loss_with(change):
    def loss(params, batch):
        x = change(params, batch["x"] @ params["w"], batch["start"][-1])
        return jnp.mean(x**2)

    return loss


@pytest.mark.parametrize("change", [write, write_in_a_loop, read])
def test_a_step_clamps_a_start_on_a_split_dimension(change):
    assert_matches_plain_run(loss_with(change), PARAMS, optax.sgd(0.1), [BATCH], PLAN)


def test_so_does_the_gradient_of_apply():
    split = jax.NamedSharding(PLAN.mesh, jax.P("data"))
    loss_of_split = loss_with(
        lambda params, x, start: read(params, jax.lax.with_sharding_constraint(x, split), start)
    )
    actual = jax.jit(jax.grad(jshard.apply(loss_of_split, PLAN)))(PARAMS, BATCH)
    assert_close(actual, jax.grad(loss_with(read))(PARAMS, BATCH))
