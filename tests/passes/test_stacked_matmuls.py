"""A matmul may write into its stack, and its readers read it from there, with the same result."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from jshard.passes import stacks
from jshard.passes.stacked_matmuls import write_into_stacks, writing_into_stacks
from tests.helpers import assert_matches_plain_run, regression_batches
from tests.passes.test_zero import STACK

SAVES_MATMULS = jax.checkpoint_policies.dots_saveable


def gated(x, w):
    return x + jax.nn.sigmoid(x @ w) * jnp.tanh(x @ w.T), None


def returned_twice(x, w):
    y = x @ w
    return x + jnp.tanh(y), (y, y)


def behind_barriers(x, w):
    y, x = jax.lax.optimization_barrier((x @ w, x))
    return x + jnp.sin(y) * jnp.cos(jax.lax.optimization_barrier(y)), None


def read_by_a_matmul(x, w):
    return x + jnp.tanh((x @ w).reshape(x.shape) @ w), None


def carried(x, w):
    y = x @ w
    return y, (y, jnp.tanh(y))


def rounded(x, w):
    y = jax.lax.reduce_precision(jnp.round(x) @ jnp.round(8 * w), exponent_bits=8, mantissa_bits=1)
    return x + jnp.sin(y) * w[0], y


@pytest.mark.parametrize(
    ("block", "options", "sizes", "count"),
    [
        (gated, {}, {"data": 8}, 2),
        (gated, {"reverse": True, "unroll": 3}, {"data": 8}, 2),
        (gated, {}, {"data": 4, "model": 2}, 2),
        (returned_twice, {}, {"data": 8}, 1),
        (behind_barriers, {}, {"data": 8}, 1),
        (read_by_a_matmul, {}, {"data": 8}, 1),
        (carried, {}, {"data": 8}, 0),
        (rounded, {}, {"data": 8}, 0),
    ],
)
def test_the_result_is_that_of_one_device(block, options, sizes, count, monkeypatch):
    def loss_fn(params, batch):
        layer = jax.checkpoint(block, policy=SAVES_MATMULS, prevent_cse=False)
        x, outputs = jax.lax.scan(layer, batch["x"], params["v"], **options)
        x += sum(y[1] - y[3] / 2 for y in jax.tree.leaves(outputs))
        return jnp.mean((x / 8 - batch["y"]) ** 2)

    counts = []

    def counted(*args):
        body, written = write_into_stacks(*args)
        counts.append(len(written))
        return body, written

    monkeypatch.setattr(stacks, "write_into_stacks", counted)
    monkeypatch.setattr(jax.lax, "empty", lambda shape, dtype: jnp.full(shape, jnp.nan, dtype))
    params, rules = {"v": STACK["v"]}, {"v": P(None, "model")}
    plan = jshard.make_plan(params, jshard.make_mesh(**sizes), rules, stacked="v")
    with writing_into_stacks(True):
        assert_matches_plain_run(loss_fn, params, optax.sgd(0.01), regression_batches(2), plan)
    assert sum(counts) == count
