"""Sharded runs, and the plain one-device runs that they must equal."""

import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jshard
from jshard.checkpoints import Checkpoints, load
from jshard.utils.trees import leaves_with_paths

ROOT = Path(__file__).parents[1]
COMPILATIONS = collections.Counter()


@jax.monitoring.register_event_duration_secs_listener
def _count_compilation(event, _, fun_name=None, **__):
    COMPILATIONS[fun_name] += event.endswith("backend_compile_duration")


def scalar(loss):
    return loss.total / loss.count if isinstance(loss, jshard.Mean) else loss


def plain_run(loss_fn, params, tx, batches, needs=()):
    """Textbook training on one device, with nothing of jshard's. Gives losses and weights."""

    @jax.jit
    def step(params, opt_state, batch):
        def value_fn(params):
            return scalar(loss_fn(params, batch))

        value, grad = jax.value_and_grad(value_fn)(params)
        extra = {"value": value, "grad": grad, "value_fn": value_fn, "obj_fn": value_fn}
        extra["grad_fn"] = lambda params, _: jax.grad(value_fn)(params)
        updates, opt_state = tx.update(grad, opt_state, params, **{k: extra[k] for k in needs})
        return optax.apply_updates(params, updates), opt_state, value

    opt_state, losses = jax.jit(tx.init)(params), []
    for batch in batches:
        params, opt_state, loss = step(params, opt_state, batch)
        losses.append(float(loss))
    return losses, params


def sharded_run(loss_fn, params, tx, batches, plan, **step_options):
    """The losses and the last state. It also holds every run to one compilation."""
    state = jshard.init_state(params, tx, plan)
    step = jax.jit(jshard.make_train_step(loss_fn, tx, plan, **step_options), donate_argnums=0)
    losses, before = [], COMPILATIONS["jit(train_step)"]
    for batch in batches:
        state, metrics = step(state, jshard.shard_batch(batch, plan))
        losses.append(float(metrics["loss"]))
    assert COMPILATIONS["jit(train_step)"] == before + 1
    return losses, state


def assert_matches_plain_run(loss_fn, params, tx, batches, plan, atol=1e-5, needs=()):
    losses, state = sharded_run(loss_fn, params, tx, batches, plan)
    expected_losses, expected = plain_run(loss_fn, params, tx, batches, needs)
    np.testing.assert_allclose(losses, expected_losses, atol=atol, rtol=0)
    assert_close(state.params, expected, atol)
    return state


def to_numpy(x):
    is_key = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def assert_close(actual, expected, atol=1e-5):
    actual, expected = dict(leaves_with_paths(actual)), dict(leaves_with_paths(expected))
    assert actual.keys() == expected.keys()
    for path, x in actual.items():
        np.testing.assert_allclose(
            to_numpy(x), to_numpy(expected[path]), atol=atol, rtol=0, err_msg=path, equal_nan=False
        )


def share(x):
    """The number of distinct parts that the devices hold of `x`."""
    return x.size // x.addressable_shards[0].data.size


def random(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng([seed, *shape]).normal(size=shape)).astype(np.float32)


def mlp(depth=3, width=32):
    def layer(i):
        return {"w": random(width, width, seed=i, scale=width**-0.5), "b": random(width, seed=i)}

    return {"layers": [layer(i) for i in range(depth)]}


def dense_layer(layer, x):
    return jnp.tanh(x @ layer["w"] + layer["b"])


def mlp_loss(params, batch):
    x = jshard.run_layers(dense_layer, params["layers"], batch["x"])
    return jnp.mean((x - batch["y"]) ** 2)


def stack(params):
    return {"layers": jax.tree.map(lambda *xs: np.stack(xs), *params["layers"])}


def regression_batches(count=3, rows=32, width=32):
    return [
        {"x": random(rows, width, seed=100 + i), "y": random(rows, width, seed=200 + i)}
        for i in range(count)
    ]


def token_batches(vocabulary, count=3, rows=16, seq=16):
    rng = np.random.default_rng(0)
    return [{"tokens": rng.integers(0, vocabulary, (rows, seq))} for _ in range(count)]


def python(*args, optimized=False):
    """Run Python on this checkout. Unless `optimized`, it compiles as quickly as the tests."""
    flags = {"XLA_FLAGS": ""} if optimized else {}
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", **flags},
        capture_output=True,
        text=True,
        timeout=900,
    )


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def restored(folder, state, wanted):
    """`state`, saved and then read back in the layout of `wanted`."""
    with Checkpoints(folder) as checkpoints:
        checkpoints.save(state)
    return load(folder, wanted).state
