"""FP8 matmuls, as a rewrite of the traced gradient, so that they serve any model unmodified."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.zero.partial_sums import is_linear
from jshard.zero.program import Loop, Op, Program, Value
from jshard.zero.rows import Rows
from jshard.zero.views import VIEWS
from jshard.zero.weights import Weight

# Gradients need the range more than the precision.
_FORWARD, _BACKWARD = jnp.float8_e4m3fn, jnp.float8_e5m2


def quantize_matmuls(
    program: Program, weights: Sequence[Weight], trained: Sequence[int], rows: Rows
) -> None:
    """Run in FP8 the matmuls that read a weight marked for it, or that make its gradient.

    `program` takes `weights` first and the loss's scale last, and gives the gradients first.
    """
    chosen = {x for x, weight in zip(program.inputs, weights, strict=False) if weight.fp8}
    if chosen:
        gradients = [x for x, i in zip(program.outputs, trained, strict=False) if weights[i].fp8]
        cotangents = {program.inputs[-1]}
        _spread(program, cotangents)
        _spread(program, chosen, through=VIEWS)
        _rewrite(program, chosen, set(gradients), cotangents, rows)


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
        elif op.name in ("barrier", "optimization_barrier"):
            copy(op.inputs, op.outputs)
        elif (through is None or op.name in through) and not marked.isdisjoint(op.inputs):
            marked.update(op.outputs)


def _rewrite(
    program: Program, weights: set[Value], gradients: set[Value], cotangents: set[Value], rows: Rows
) -> None:
    for op in reversed(program.ops):
        if isinstance(loop := op.run, Loop):
            pairs = zip(op.outputs, loop.body.outputs, strict=True)
            gradients.update([inner for outer, inner in pairs if outer in gradients])
            _rewrite(loop.body, weights, gradients, cotangents, rows)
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
                run = _Quantize(_BACKWARD if x in cotangents else _FORWARD)
                added.setdefault(position, []).append(Op("quantize", [x], copies[x], run))
                if x in rows:
                    rows[copies[x][0]] = rows[x]
        op.run = _Matmul(op.params, tuple(x in weights for x in op.inputs))
        scales = [copies[x][1] for x in op.inputs if x not in weights]
        op.inputs = [*(x if x in weights else copies[x][0] for x in op.inputs), *scales]
    program.insert(added)


@dataclasses.dataclass(frozen=True)
class _Quantize:
    dtype: Any

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`x` as FP8 numbers times one scale, taken from the largest value that it has now."""
        limit = float(jnp.finfo(self.dtype).max)
        largest = jnp.max(jnp.abs(x), initial=0).astype(jnp.float32)
        scale = jnp.maximum(largest, 2.0**-100) / limit
        return jnp.clip(x.astype(jnp.float32) * (1 / scale), -limit, limit).astype(
            self.dtype
        ), scale


@dataclasses.dataclass(frozen=True)
class _Matmul:
    params: Any
    is_weight: tuple[bool, ...]

    def __call__(self, left: jax.Array, right: jax.Array, *given: jax.Array) -> list[jax.Array]:
        scales = iter(given)
        (left, left_scale), (right, right_scale) = (
            _Quantize(_FORWARD)(x) if is_weight else (x, next(scales))
            for x, is_weight in zip((left, right), self.is_weight, strict=True)
        )
        dtype = self.params["preferred_element_type"]
        product = jax.lax.dot_general(
            left, right, self.params["dimension_numbers"], preferred_element_type=jnp.float32
        )
        return [(product * (left_scale * right_scale)).astype(dtype or jnp.bfloat16)]
