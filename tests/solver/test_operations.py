"""Any JAX function can be solved, and each rule's splits are true."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jshard
from jshard.ir.primitives import factors_of
from jshard.ir.tracing import trace
from tests.helpers import assert_matches_plain_run, random
from tests.solver.cases import KEEP_ROLES, SLOW_CHIP, mesh, shape, split_dims

IDS = np.array([[3, 0], [1, 1], [2, 3], [0, 2]])
NHWC = ("NHWC", "HWIO", "NHWC")


def convolve(groups):
    def function(x):
        kernel = x[:2, :2, : 4 // groups]
        return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", None, None, NHWC, groups)

    return function


# Functions of a [4, 4, 4, 4] array. With their gradients, they reach every rule.
FUNCTIONS = {
    "einsum": lambda x: jnp.einsum("abcd,aedc->eab", x, jnp.sin(x)),
    "reshape": lambda x: x.reshape(2, 8, 1, 16).transpose(3, 0, 2, 1).squeeze(2) * 2,
    "slices": lambda x: jnp.concatenate([x[:, 1:3], jnp.pad(x, 1)[1:-1, :2, 1:-1, 2:]], 1)[::-1],
    "stack": lambda x: (
        jnp.stack(jnp.split(x, 2, 1), 2) + jnp.tile(x[:, :1, :1], (1, 2, 1, 1))[:, :, None]
    ),
    "update": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice_in_dim(x, 1, 2, 2), (0, 0, 2, 0)
    ),
    "reduce": lambda x: x.sum((0, 2))[:, None] * x.argmax(1),
    "ordered": lambda x: jnp.cumsum(jnp.sort(x, 1), 2) + lax.top_k(x, 2)[0].sum(-1, keepdims=True),
    "lookup": lambda x: x[:, IDS] + jnp.take_along_axis(x, IDS[:, :, None, None], 1)[:, None],
    "scatter": lambda x: x.at[IDS[0]].set(x[:2] * 2),
    "convolution": convolve(1),
    "grouped": convolve(2),
    "pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1, 1), (1, 2, 1, 1), "VALID"),
}
# Their parameters do not depend on the shapes, so they can be run on a shard as they are.
SHAPE_FREE = frozenset(
    """add add_any argmax concatenate conv_general_dilated cumsum dot_general mul pad reduce_sum
    reduce_window_max rev select_and_scatter_add sin sort split squeeze stack top_k transpose
    unstack""".split()  # noqa: SIM905
)


def halves(x, letters, factor):
    return np.split(x, 2, letters.index(factor)) if factor in letters else [x, x]


def only_half(x, letters, factor, half):
    """`x` with the other half of `factor` spoilt."""
    if factor not in letters or not np.issubdtype(x.dtype, np.floating):
        return x
    parts = halves(x, letters, factor)
    parts[1 - half] = parts[1 - half] + 7
    return np.concatenate(parts, letters.index(factor))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_half_of_a_factor_needs_only_that_half_of_the_operands(name):
    x = random(4, 4, 4, 4)
    gradient = jax.value_and_grad(lambda x: jnp.sum(FUNCTIONS[name](x)))
    program = trace(gradient, x).program(is_final=True)
    values, checked = {**program.constants, program.inputs[0]: x}, 0
    for op in program.ops:
        inputs = [np.asarray(values[value]) for value in op.inputs]
        values.update(zip(op.outputs, map(np.asarray, op.run(*inputs)), strict=True))
        factors = factors_of(op) if op.inputs else None
        assert factors or not op.inputs, op.name
        for factor, size in enumerate(factors.sizes if factors else ()):
            carried = list(zip(inputs, factors.operands, strict=True))
            is_kept = factor in factors.results[0]
            if size % 2 or not (is_kept or op.name in SHAPE_FREE):
                continue
            expected, checked = values[op.outputs[0]], checked + 1
            if is_kept:
                spoilt = op.run(*(only_half(*pair, factor, 0) for pair in carried))[0]
                found, expected = (
                    halves(np.asarray(y), factors.results[0], factor)[0] for y in (spoilt, expected)
                )
            else:
                shards = zip(*(halves(*pair, factor) for pair in carried), strict=True)
                found = sum(op.run(*shard)[0] for shard in shards)
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=f"{op.name} {factors}")
    assert checked


@jax.custom_vjp
def custom_matmul(x, w):
    return x @ w


custom_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda xw, g: (g @ xw[1].T, jnp.einsum("btd,btf->df", xw[0], g))
)
MATMULS = {
    "jit": jax.jit(jnp.matmul),
    "remat": jax.checkpoint(jnp.matmul),
    "custom_vjp": custom_matmul,
    # The newest jax makes an `eval_jaxpr` of its gradient.
    "scan under remat": jax.checkpoint(
        lambda x, w: lax.scan(lambda c, _: (jnp.sin(c) * (x @ w), None), x @ w, length=2)[0]
    ),
    "map": lambda x, w: lax.map(lambda rows: rows @ w, x.swapaxes(0, 1)).swapaxes(0, 1),
}


@pytest.mark.parametrize("name", MATMULS)
def test_it_sees_into_bodies(name):
    def loss(p, x):
        return jnp.mean(MATMULS[name](jax.nn.relu(MATMULS[name](x, p["up"])), p["down"]) ** 2)

    params = {"up": shape(1024, 8192), "down": shape(8192, 1024)}
    plan = jshard.solve(loss, params, shape(1022, 2, 1024), mesh(data=2, model=4))
    assert (split_dims(plan), plan.prediction.without_rule) == ({"up": 1, "down": 0}, ())


def test_a_scan_costs_what_its_unrolled_matmuls_do():
    def block(x, layer):
        return x + jax.nn.relu(x @ layer["up"]) @ layer["down"], None

    def matmul_ms(loss, params, **options):
        plan = jshard.solve(loss, params, shape(2046, 1024), mesh(data=2, model=4), **options)
        return sum(
            x.compute_ms for x in plan.prediction.operations if x.name.endswith("down: gradient")
        )

    def unrolled(layers, x):
        return jnp.mean(
            list(itertools.accumulate(layers, lambda x, p: block(x, p)[0], initial=x))[-1] ** 2
        )

    layers = [{"up": shape(1024, 8192), "down": shape(8192, 1024)}] * 5
    stack = {"up": shape(5, 1024, 8192), "down": shape(5, 8192, 1024)}
    scanned = matmul_ms(lambda p, x: jnp.mean(lax.scan(block, x, p)[0] ** 2), stack, stacked="*")
    assert scanned == pytest.approx(matmul_ms(unrolled, layers))
    assert scanned == pytest.approx(5 * (2 * 2046 * 1024 * 8192 / 8 / 350e12 + 4e-6) * 1e3)


def odd_loss(p, batch):
    """Routing, a transform with no rule, a branch, rows that meet, and weights that go unused."""
    x = p["table"][batch["ids"]] * batch["scale"]
    gates, chosen = lax.top_k(jax.nn.softmax(x @ p["router"]), 2)
    mixed = jnp.einsum("btk,btke->bte", gates, jax.nn.one_hot(chosen, 4))
    x = jnp.einsum("bte,btd,edf->btf", mixed, x, p["experts"])
    x = lax.cond(x.sum() > 0, jnp.sin, jnp.cos, jnp.fft.fft(x).real).mean(1)
    return jax.nn.logsumexp(x @ x.T / 16, 1).mean() + 0.1 * jnp.sum(p["router"] ** 2) * p["gain"]


@pytest.mark.parametrize("sizes", [{"data": 2, "model": 4}, {}])
def test_what_has_no_rule_is_named_and_still_trains(sizes):
    params = {"table": random(32, 16), "router": random(16, 4), "experts": random(4, 16, 16) / 8}
    params |= {"gain": np.float32(1), "unused": random(8, 8), "empty": np.zeros((0, 4), np.float32)}
    batches = [{"ids": np.arange(32).reshape(8, 4), "scale": np.float32(0.5)}]
    tx, on = optax.sgd(0.1), jshard.make_mesh(**sizes)
    plan = jshard.solve(odd_loss, params, batches[0], on, tx, SLOW_CHIP, overrides=KEEP_ROLES)
    assert set(plan.prediction.without_rule) == {"fft", "cond"}
    assert "priced as replicated: fft, cond" in str(plan)
    assert_matches_plain_run(odd_loss, params, tx, batches, plan)


def test_a_loss_with_a_key_and_a_shard_map_of_its_own():
    on = jshard.make_mesh(data=2, model=4)

    def loss(w, x, key):
        local = jax.shard_map(
            jnp.tanh, mesh=on, in_specs=P("data", "model"), out_specs=P("data", "model")
        )
        return jnp.mean(local(x @ w) * jax.random.bernoulli(key, 0.5, (len(x), 4096)))

    plan = jshard.solve(loss, shape(4096, 4096), shape(510, 4096), on)
    assert (split_dims(plan), plan.prediction.without_rule) == ({"": 1}, ())
    assert all(c.bytes <= 4 for c in plan.prediction.collectives if c.axes == ("model",))
