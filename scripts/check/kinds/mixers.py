"""Sinks, latent heads, a soft cap and the delta rule, against their formulas in float32."""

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
from jshard.scripts.check.kinds.attention import TOLERANCE, formula
from jshard.sharding.scope import following

ADVICE = f"Do not train a model that has this form of attention here yet. {REPORT_IT}"
_LENGTH, _HEADS, _WIDTH = 256, 4, 64
_DRAWN = 640  # numbers for each head of a token: the widest case's arrays and its cotangent


def softmax_attention(q: Any, k: Any, v: Any, sinks: Any = None, **options: Any) -> jax.Array:
    return jshard.nn.attention(q, k, v, causal=True, sinks=sinks, **options)


def delta_rule(q: Any, k: Any, v: Any, gates: Any) -> jax.Array:
    k, log_decay, beta = _prepared(k, gates)
    return jshard.nn.linear_attention(q, k.astype(q.dtype), v, log_decay, beta=beta)


def recurrence(q: Any, k: Any, v: Any, gates: Any) -> jax.Array:
    def token(state: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
        q, v, k, log_decay, beta = own
        state *= jnp.exp(log_decay)[..., None, None]
        written = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state += k[..., None] * written[..., None, :]
        return state, (q[..., None] * state).sum(-2) / _WIDTH**0.5

    by_token = [x.swapaxes(0, 1) for x in (q, v, *_prepared(k, gates))]
    return jax.lax.scan(token, jnp.zeros((len(q), _HEADS, _WIDTH, _WIDTH)), by_token)[1].swapaxes(
        0, 1
    )


def _prepared(k: jax.Array, gates: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    k, gates = k.astype(jnp.float32), jax.nn.sigmoid(gates.astype(jnp.float32))
    return k / jnp.linalg.norm(k, axis=-1, keepdims=True), -0.05 * gates[..., 0], gates[..., 1]


# For each: our function, its formula, their options, and the widths of their arrays by token.
CASES: dict[str, Any] = {
    "sinks": (softmax_attention, formula, {"window": 40}, [_WIDTH] * 3),
    "latent heads": (softmax_attention, formula, {}, [192, 192, 128]),
    "a soft cap": (softmax_attention, formula, {"soft_cap": 2.0}, [_WIDTH] * 3),
    "the delta rule": (delta_rule, recurrence, {}, [_WIDTH] * 3 + [2]),
}


def check(setup: Setup) -> Outcome:
    errors = {name: float(x.addressable_data(0)) for name, x in comparison(setup)().items()}
    (name, error), figures = worst(errors), {"relative_errors": errors}
    if not error <= TOLERANCE:
        detail = f"Attention with {name} is {error:.1%} off, where {TOLERANCE:.0%} is allowed."
        return Outcome(False, detail, figures)
    detail = (
        f"Attention with {', '.join(CASES)} is within {error:.2%} of the formulas in "
        f"{setup.half_dtype}, in values and gradients."
    )
    return Outcome(True, detail, figures)


def comparison(setup: Setup) -> Any:
    """A program in which each data shard has one sequence. It gives each case's worst error."""
    plan = jshard.make_plan(NO_WEIGHTS, setup.data_mesh)
    batch, split = plan.axes.batch_shards, plan.axes.sharding(jax.P(plan.axes.batch))

    def errors() -> dict[str, jax.Array]:
        drawn = jax.random.normal(jax.random.key(0), (batch, _LENGTH, _HEADS, _DRAWN)).astype(
            setup.half_dtype
        )
        drawn, found = (
            jax.lax.optimization_barrier(jax.lax.with_sharding_constraint(drawn, split)),
            {},
        )
        for name, (call, plain, options, widths) in CASES.items():
            *arrays, cotangent, _ = jax.lax.split(
                drawn, [*widths, widths[2], _DRAWN - sum(widths) - widths[2]], 3
            )
            arrays += [jnp.linspace(1.0, 4.0, _HEADS)] if name == "sinks" else []
            with following(plan):
                ours = results(functools.partial(call, **options), *arrays, cotangent)
            expected = results(
                functools.partial(plain, **options),
                *(x.astype(jnp.float32) for x in (*arrays, cotangent)),
            )
            pairs = zip(ours, expected, strict=True)
            each = [worst_sequence(*jnp.atleast_2d(x.astype(jnp.float32), y)) for x, y in pairs]
            found[name] = jnp.stack(each).max()
        return found

    whole = plan.axes.sharding(jax.P())
    return jax.jit(errors, out_shardings=whole, compiler_options=jshard.compiler_options(plan))
