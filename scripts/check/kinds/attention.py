"""The attention that a step would use, against the plain formula in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jshard
from jshard.hardware.capabilities import has_flash_attention, widest_flash_head
from jshard.nn.self_attention import causal_attention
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

ADVICE = (
    "Reinstall jshard's cuda or cuda12 extra, and see that LD_LIBRARY_PATH brings in no other "
    f"cuDNN. Until then --dtype float32 trains without cuDNN's attention. {REPORT_IT}"
)
CUDNN_CALL = "__cudnn$fmha"
# For each: whether documents are packed, and the window.
CASES = {
    "grouped heads": (False, None),
    "a window": (False, 40),
    "packed documents": (True, None),
    "packed documents in a window": (True, 40),
}
# Rounding to bfloat16 gives about 0.4%, and a window that is one too long about 10%.
TOLERANCE = 0.02
_RESULTS = ("output", "query gradient", "key gradient", "value gradient")
_LENGTH, _HEADS, _KV_HEADS, _HEAD_DIM = 256, 4, 2, 64
# So short that a tile of long attention takes several calls, which start at later offsets.
_DOCUMENT = 43
# The formula takes so many queries at a time, to save memory.
_QUERIES = 512


def check(setup: Setup) -> Outcome:
    is_flash, errors = has_flash_attention(setup.device), {}
    # Heads of over 128 have kernels of their own.
    widest = widest_flash_head(setup.device) if is_flash else 0
    for head_dim in [_HEAD_DIM, widest] if widest > 128 else [_HEAD_DIM]:
        program = comparison(setup, head_dim).lower().compile()
        if is_flash and CUDNN_CALL not in program.as_text():
            return Outcome(False, "This GPU could run cuDNN's attention, but was given another.")
        for name, x in program().items():
            errors[f"{name}, in heads of {head_dim}"] = float(x.addressable_data(0))
    name, error = worst(errors)
    kernel = f"{'cuDNN' if is_flash else 'XLA'}'s attention in {setup.half_dtype}"
    figures = {"is_cudnn": is_flash, "relative_errors": errors}
    if not error <= TOLERANCE:
        detail = f"{kernel} is {error:.1%} off in the {name}, where {TOLERANCE:.0%} is allowed."
        return Outcome(False, detail, figures)
    detail = (
        f"{kernel} is within {error:.2%} of the formula, in values and gradients, with grouped "
        "heads, a window and packed documents."
    )
    detail += "" if is_flash else " cuDNN's cannot run on these devices, and was not tested."
    return Outcome(True, detail, figures)


def comparison(setup: Setup, head_dim: int = _HEAD_DIM) -> Any:
    return compare(setup, jshard.make_plan(NO_WEIGHTS, setup.data_mesh), _LENGTH, CASES, head_dim)


def compare(
    setup: Setup, plan: jshard.Plan, length: int, cases: dict[str, Any], head_dim: int = _HEAD_DIM
) -> Any:
    """A program in which each data shard has one sequence. It gives the worst one's errors."""
    batch, split = plan.axes.batch_shards, plan.axes.sharding(jax.P(plan.axes.batch))

    def errors() -> dict[str, jax.Array]:
        shape = (batch, length, 2 * _HEADS + 2 * _KV_HEADS, head_dim)
        drawn = jax.random.normal(jax.random.key(0), shape).astype(setup.half_dtype)
        drawn = jax.lax.optimization_barrier(jax.lax.with_sharding_constraint(drawn, split))
        q, cotangent, k, v = jnp.split(drawn, [_HEADS, 2 * _HEADS, 2 * _HEADS + _KV_HEADS], 2)
        # Each sequence's documents end at other places. A long one spans the middle.
        tokens = jnp.arange(length) + 13 * jnp.arange(batch)[:, None]
        is_middle = abs(tokens - length // 2) < length // 8
        packed = jnp.where(is_middle, -1, tokens // _DOCUMENT)
        found = {}
        for case, (is_packed, window) in cases.items():
            options: Any = {"documents": packed if is_packed else None, "window": window}
            with following(plan):
                ours = results(functools.partial(causal_attention, **options), q, k, v, cotangent)
            wide = (x.astype(jnp.float32) for x in (q, k, v, cotangent))
            plain = results(functools.partial(formula, **options), *wide)
            for name, x, y in zip(_RESULTS, ours, plain, strict=True):
                found[f"{name} with {case}"] = worst_sequence(x.astype(jnp.float32), y)
        return found

    whole = plan.axes.sharding(jax.P())
    return jax.jit(errors, out_shardings=whole, compiler_options=jshard.compiler_options(plan))


def formula(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sinks: jax.Array | None = None,
    *,
    documents: jax.Array | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    keys = jnp.arange(k.shape[1])

    @jax.checkpoint
    def attend(i: jax.Array) -> jax.Array:
        is_seen = (keys <= i) & (i - keys < (window or len(keys)))
        if documents is not None:
            is_seen &= documents[:, None, i, None] == documents[:, None, :]
        scores = jnp.einsum("bhd,bkhd->bhk", q[:, i], k, precision="highest") / q.shape[3] ** 0.5
        scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
        weights = jnp.where(is_seen, jnp.exp(scores), 0)
        rest = 0 if sinks is None else jnp.exp(sinks)[:, None]
        weights /= weights.sum(-1, keepdims=True) + rest
        return jnp.einsum("bhk,bkhd->bhd", weights, v, precision="highest")

    return jax.lax.map(attend, keys, batch_size=min(_QUERIES, len(keys))).swapaxes(0, 1)
