"""The stacks that a loop writes start unfilled, so every slice must be written before a read."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jshard
from tests.helpers import assert_matches_plain_run, regression_batches
from tests.passes.test_zero import PROGRAMS, STACK

LOOPS = ["reversed_scan", "remat_in_scan_with_outputs", "nested_scans", "recurrent_and_penalized"]


def other_dtypes(p, x):
    def block(x, w):
        y = x @ w
        return jnp.tanh(y), (y > 0, y.argmax(-1), x[:, :0], x)

    x, (signs, largest, empty, entered) = jax.lax.scan(block, x, p["v"])
    return x * signs[1] + largest[3, :, None] / 32 + empty.sum() + entered.mean(0)


def check(program):
    def loss_fn(params, batch):
        return jnp.mean((program(params, batch["x"]) - batch["y"]) ** 2)

    plan = jshard.make_plan(STACK, jshard.make_mesh(data=8), stacked=["layers/**", "v"])
    assert_matches_plain_run(loss_fn, STACK, optax.sgd(0.1), regression_batches(2), plan)


@pytest.mark.parametrize("name", [*LOOPS, "other_dtypes"])
def test_what_unfilled_memory_holds_changes_nothing(name, monkeypatch):
    shapes = []

    def spoiled(shape, dtype):
        shapes.append(shape)
        return jnp.full(shape, jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 1, dtype)

    monkeypatch.setattr(jax.lax, "empty", spoiled)
    check(PROGRAMS.get(name, other_dtypes))
    own_rows = len(regression_batches(1)[0]["x"]) // 8
    assert shapes
    assert all(own_rows in shape[1:] for shape in shapes)


def test_a_loop_may_stack_random_keys():
    def program(p, x):
        def block(carry, w):
            x, key = carry
            return (jnp.tanh(x @ w), jax.random.fold_in(key, 1)), key

        (x, _), keys = jax.lax.scan(block, (x, jax.random.key(0)), p["v"])
        return x + jax.random.normal(keys[2], x.shape)

    check(program)


def test_a_stack_of_layers_may_have_complex_matmuls():
    def layer(w, x):
        return jnp.tanh(jnp.sin(jax.lax.complex(x, x / 2) @ (w * 0.5j)).imag)

    check(lambda p, x: jshard.run_layers(layer, p["v"], x))
