"""A mixture of experts over a host's devices, against its definition in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jshard
import jshard.nn
from jshard.scripts.check.common import (
    NO_WEIGHTS,
    REPORT_IT,
    Outcome,
    Setup,
    results,
    worst,
    worst_sequence,
)
from jshard.sharding.scope import following

ADVICE = f"Do not train a mixture of experts here yet. {REPORT_IT}"
# Rounding to bfloat16 gives about 0.7%, and one token dropped from each sequence about 6%.
TOLERANCE = 0.025
_EXPERTS, _TOP_K, _LENGTH, _WIDTH = 8, 2, 128, 64
_RESULTS = ("output", "input gradient", "gate gradient", "up gradient", "down gradient")


def check(setup: Setup) -> Outcome:
    program, errors = comparison(setup), dict[str, float]()
    for routing, spread in {"even": 1.0, "collapsed": 0.01}.items():
        found = program(spread).items()
        errors |= {f"{x} with {routing} routing": float(y.addressable_data(0)) for x, y in found}
    (name, error), figures = worst(errors), {"relative_errors": errors}
    described = f"Experts on expert={setup.group_size(_EXPERTS)} in {setup.half_dtype} are"
    if not error <= TOLERANCE:
        detail = f"{described} {error:.1%} off in the {name}, where {TOLERANCE:.1%} is allowed."
        return Outcome(False, detail, figures)
    detail = f"{described} within {error:.2%} of their definition, with even and collapsed routing."
    return Outcome(True, detail, figures)


def comparison(setup: Setup) -> Any:
    """A program of how far the tokens differ. If they hardly do, all go to the same experts."""
    mesh = jshard.make_mesh(data=-1, expert=setup.group_size(_EXPERTS), devices=setup.devices)
    plan = jshard.make_plan(NO_WEIGHTS, mesh)

    def errors(spread: jax.Array) -> dict[str, jax.Array]:
        keys = jax.random.split(jax.random.key(0), 3)
        x, cotangent = jax.random.normal(keys[0], (2, mesh.size, _LENGTH, _WIDTH))
        x = x * spread + x[0, 0] * (1 - spread)
        router = jax.random.normal(keys[1], (_WIDTH, _EXPERTS)) / _WIDTH**0.5
        matrices = jax.random.normal(keys[2], (3, _EXPERTS, _WIDTH, _WIDTH)) / _WIDTH**0.5
        drawn = [y.astype(setup.half_dtype) for y in (x, *matrices, cotangent)]
        drawn = jax.lax.optimization_barrier(drawn)
        with following(plan):
            ours = results(functools.partial(_routed, router), *drawn)
        with jax.default_matmul_precision("highest"):
            wide = (y.astype(jnp.float32) for y in drawn)
            plain = results(functools.partial(definition, router), *wide)
        return {
            name: worst_sequence(a.astype(jnp.float32)[None], b[None])
            for name, a, b in zip(_RESULTS, ours, plain, strict=True)
        }

    whole = plan.axes.sharding(jax.P())
    return jax.jit(errors, out_shardings=whole, compiler_options=jshard.compiler_options(plan))


def _routed(router: jax.Array, x: jax.Array, *matrices: jax.Array) -> jax.Array:
    return jshard.nn.experts(x, router, *matrices, top_k=_TOP_K)[0]


def definition(
    router: jax.Array, x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array
) -> jax.Array:
    """Every expert on every token."""
    logits, chosen = jax.lax.top_k(x @ router, _TOP_K)
    weights = jnp.einsum("bsk,bske->bse", jax.nn.softmax(logits), jax.nn.one_hot(chosen, _EXPERTS))
    widen = functools.partial(jnp.einsum, "bsd,edf->bsef", x)
    return jnp.einsum("bsef,efd,bse->bsd", jax.nn.silu(widen(gate)) * widen(up), down, weights)
