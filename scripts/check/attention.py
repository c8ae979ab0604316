"""The attention that a step would use, against the plain formula in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jshard
from jshard.hardware.capabilities import has_flash_attention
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


def check(setup: Setup) -> Outcome:
    program, is_flash = comparison(setup).lower().compile(), has_flash_attention(setup.device)
    if is_flash and CUDNN_CALL not in program.as_text():
        return Outcome(False, "This GPU could run cuDNN's attention, but was given another.")
    errors = {name: float(x.addressable_data(0)) for name, x in program().items()}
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


def comparison(setup: Setup) -> Any:
    return compare(setup, jshard.make_plan(NO_WEIGHTS, setup.data_mesh), _LENGTH, CASES)


def compare(setup: Setup, plan: jshard.Plan, length: int, cases: dict[str, Any]) -> Any:
    """A program in which each data shard has one sequence. It gives the worst one's errors."""
    batch, split = plan.axes.batch_shards, plan.axes.sharding(jax.P(plan.axes.batch))

    def errors() -> dict[str, jax.Array]:
        shape = (batch, length, 2 * _HEADS + 2 * _KV_HEADS, _HEAD_DIM)
        drawn = jax.random.normal(jax.random.key(0), shape).astype(setup.half_dtype)
        drawn = jax.lax.optimization_barrier(jax.lax.with_sharding_constraint(drawn, split))
        q, cotangent, k, v = jnp.split(drawn, [_HEADS, 2 * _HEADS, 2 * _HEADS + _KV_HEADS], 2)
        # Each sequence's documents end at other places.
        packed = (jnp.arange(length) + 13 * jnp.arange(batch)[:, None]) // 101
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
    q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array | None, window: int | None
) -> jax.Array:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    distance = jnp.subtract.outer(*2 * [jnp.arange(q.shape[1])])
    is_seen = (distance >= 0) & (distance < (window or q.shape[1]))
    if documents is not None:
        is_seen &= documents[:, None, :, None] == documents[:, None, None, :]
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") / q.shape[3] ** 0.5
    weights = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest")
