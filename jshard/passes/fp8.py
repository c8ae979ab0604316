"""FP8 matmuls, as a rewrite of the traced gradient, so that they serve any model unmodified."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.primitives import BARRIERS, VIEWS, is_linear
from jshard.ir.program import Loop, Op, Program, Value
from jshard.passes.fallbacks import fallback
from jshard.passes.signature import Signature

# Gradients need the range more than the precision.
_FORWARD, _BACKWARD = jnp.float8_e4m3fn, jnp.float8_e5m2


def quantize_matmuls(program: Program, signature: Signature) -> Program:
    """In a train step, use FP8 for the matmuls that read a marked weight or make its gradient."""
    weights, trained = signature.weights, signature.gradients
    chosen = {x for x, weight in zip(program.inputs, weights, strict=False) if weight.fp8}
    if not chosen or not trained:
        return program
    program, cotangents = program.copy(), set(program.inputs[-signature.cotangents :])
    gradients = {x for x, i in zip(program.outputs, trained, strict=False) if weights[i].fp8}
    _spread(program, cotangents)
    _spread(program, chosen, through=VIEWS)
    _rewrite(program, chosen, gradients, cotangents)
    return program


def _spread(program: Program, marked: set[Value], through: Collection[str] | None = None) -> None:
    """Mark what is computed from marked values, by any operation or only by those in `through`."""

    def copy(sources: Sequence[Value], targets: Sequence[Value]) -> None:
        marked.update(y for x, y in zip(sources, targets, strict=False) if x in marked)

    for op in program.ops:
        if isinstance(loop := op.run, Loop):
            copy(op.inputs, loop.body.inputs)
            count = -1
            while count != len(marked):
                count = len(marked)
                _spread(loop.body, marked, through)
                copy(loop.body.outputs, loop.body.inputs[loop.constant_count : loop.first_stack])
            copy(loop.body.outputs, op.outputs)
        elif op.name in BARRIERS:
            copy(op.inputs, op.outputs)
        elif (through is None or op.name in through) and not marked.isdisjoint(op.inputs):
            marked.update(op.outputs)


def _rewrite(
    program: Program, weights: set[Value], gradients: set[Value], cotangents: set[Value]
) -> None:
    for op in reversed(program.ops):
        if isinstance(loop := op.run, Loop):
            pairs = zip(op.outputs, loop.body.outputs, strict=True)
            gradients.update([inner for outer, inner in pairs if outer in gradients])
            _rewrite(loop.body, weights, gradients, cotangents)
        elif is_linear(op) and op.outputs[0] in gradients:
            gradients.update(op.inputs)

    # An activation is quantized once for all its matmuls, and only that copy is kept.
    copies: dict[Value, list[Value]] = {}
    added: dict[int, list[Op]] = {}
    for position, op in enumerate(program.ops):
        is_chosen = not weights.isdisjoint(op.inputs) or not gradients.isdisjoint(op.outputs)
        if op.name != "dot_general" or not is_chosen:
            continue
        for x in op.inputs:
            if x not in weights and x not in copies:
                copies[x] = [Value(x.shape), Value()]
                run = functools.partial(_quantize, _BACKWARD if x in cotangents else _FORWARD)
                added.setdefault(position, []).append(Op("quantize", [x], copies[x], run))
        op.run = functools.partial(_matmul, op.params, [x in weights for x in op.inputs])
        largest = [copies[x][1] for x in op.inputs if x not in weights]
        op.inputs = [*(x if x in weights else copies[x][0] for x in op.inputs), *largest]
    program.insert(added)


def _quantize(dtype: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` as FP8 numbers, and its largest magnitude, from which their one scale follows."""
    largest = jnp.max(jnp.abs(x), initial=0)
    if jnp.iscomplexobj(x):  # FP8 has no complex numbers.
        return x, largest
    return (x.astype(jnp.float32) * (1 / _scale(largest, dtype))).astype(dtype), largest


def _scale(largest: jax.Array, dtype: Any) -> jax.Array:
    """A power of two, so that scaling rounds nothing. An overflow in `x` stays not finite."""
    least = jnp.maximum(largest.astype(jnp.float32) / float(jnp.finfo(dtype).max), 2.0**-100)
    return jnp.where(jnp.isfinite(least), jnp.ldexp(jnp.float32(1), jnp.frexp(least)[1]), jnp.nan)


def _restore(x: jax.Array, largest: jax.Array, dtype: Any) -> jax.Array:
    return x.astype(dtype) * _scale(largest, x.dtype).astype(dtype)


def _matmul(params: Any, is_weight: Sequence[bool], *inputs: jax.Array) -> list[jax.Array]:
    """Takes two operands, then the largest magnitude of each that is quantized already."""
    given = iter(inputs[2:])
    operands = [
        _quantize(_FORWARD, x) if flag else (x, next(given))
        for x, flag in zip(inputs, is_weight, strict=False)
    ]
    if any(jnp.iscomplexobj(x) for x, _ in operands):
        with fallback("complex"):
            left, right = (
                x if jnp.iscomplexobj(x) else _restore(x, top, jnp.float32) for x, top in operands
            )
            return [jax.lax.dot_general(left, right, **{**params, "out_sharding": None})]
    dtype = params["preferred_element_type"] or operands[0][1].dtype
    wide = dtype if dtype == jnp.bfloat16 else jnp.float32  # float16 cannot hold the scales.
    # XLA turns this pattern into one FP8 kernel of cuBLAS, and needs no FP8 hardware to run it.
    left, right = (_restore(x, top, wide) for x, top in operands)
    return [jax.lax.dot_general(left, right, params["dimension_numbers"]).astype(dtype)]
