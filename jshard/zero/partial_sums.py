"""Gradients as partial sums, which no device has to send until it is told to.

A weight's gradient ends in a sum over the batch's rows: a matmul, a reduction or a scatter. Giving
that sum a leading dimension, one addend for each data shard, makes it local. It is the same sum in
another order, so this holds for any loss, even one that couples its rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.zero.program import Op, Program, Value
from jshard.zero.rows import Rows

# f(a + b) = f(a) + f(b), in all their operands together.
_LINEAR = frozenset(
    {
        "add_any",
        "broadcast_in_dim",
        "concatenate",
        "copy",
        "name",
        "neg",
        "pad",
        "reduce_sum",
        "reshape",
        "sharding_constraint",
        "slice",
        "squeeze",
        "transpose",
    }
)


def split_sums(
    program: Program,
    gradient: Value,
    shards: int,
    rows: Rows,
    producers: Mapping[Value, int],
    uses: Mapping[Value, int],
) -> bool:
    """Make `gradient` a partial sum, if it comes of sums over rows by linear steps."""
    chain: dict[int, Sequence[int | None] | None] = {}
    pending = [gradient]
    while pending and shards > 1:
        value = pending.pop()
        if uses[value] != 1 or value not in producers:
            continue
        op = program.ops[producers[value]]
        dims = _summed_rows(op, rows, shards)
        if dims or is_linear(op):
            chain[producers[value]] = dims
            pending += [x for i, x in enumerate(op.inputs) if not dims or dims[i] is None]

    partials: set[Value] = set()
    for position, dims in sorted(chain.items()):
        op = program.ops[position]
        if not dims and not partials.intersection(op.inputs):
            continue
        partials.update(op.outputs)
        if op.name == "sharding_constraint":  # The plan, not an annotation, lays out a gradient.
            op.run = lambda x: [x]
            continue
        ways = dims or [None] * len(op.inputs)
        is_ready = [x in partials for x in op.inputs]
        is_zero = [_is_zero(program.constants.get(x)) for x in op.inputs]
        op.run = _per_shard(op.run, ways, is_ready, is_zero, shards)
    return gradient in partials


def is_linear(op: Op) -> bool:
    if op.name == "convert_element_type":  # A custom gradient may be quantizing.
        dtype = op.params["new_dtype"]
        return jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 2
    return op.name in _LINEAR


def _is_zero(constant: Any) -> bool:
    return constant is not None and not isinstance(constant, jax.Array) and not np.any(constant)


def _summed_rows(op: Op, rows: Rows, shards: int) -> Sequence[int | None] | None:
    """If `op` sums over the batch's rows, their dimension in each operand."""

    def holds_rows(operand: int, dim: int) -> bool:
        x = op.inputs[operand]
        return rows.get(x) == dim and x.shape[dim] % shards == 0

    if op.name == "dot_general":
        for left, right in zip(*op.params["dimension_numbers"][0], strict=True):
            if holds_rows(0, left) or holds_rows(1, right):
                return left, right, *[None] * (len(op.inputs) - 2)
    elif op.name == "reduce_sum":
        for dim in op.params["axes"]:
            if holds_rows(0, dim):
                return (dim,)
    elif op.name == "scatter-add":
        numbers = op.params["dimension_numbers"]
        is_lookup = not numbers.operand_batching_dims and 0 not in numbers.update_window_dims
        if is_lookup and len(op.inputs[1].shape) > 1 and holds_rows(1, 0):
            return None, 0, 0
    return None


def _per_shard(
    run: Callable[..., Sequence[Any]],
    row_dims: Sequence[int | None],
    is_partial: Sequence[bool],
    is_zero: Sequence[bool],
    shards: int,
) -> Callable[..., Sequence[Any]]:
    def addends(i: int, x: jax.Array) -> tuple[jax.Array, int | None]:
        if (dim := row_dims[i]) is not None:
            shape = (*x.shape[:dim], shards, x.shape[dim] // shards, *x.shape[dim + 1 :])
            return x.reshape(shape), dim
        if is_partial[i] or is_zero[i]:
            return x, 0 if is_partial[i] else None
        # A term that owes nothing to the rows, such as a penalty's, must be counted once.
        is_first = (jnp.arange(shards) == 0).reshape(shards, *[1] * jnp.ndim(x))
        return jnp.where(is_first, x, jnp.zeros_like(x)), 0

    def split_run(*args: Any) -> Sequence[Any]:
        operands, in_axes = zip(*(addends(i, x) for i, x in enumerate(args)), strict=True)
        return jax.vmap(run, in_axes)(*operands)

    return split_run
