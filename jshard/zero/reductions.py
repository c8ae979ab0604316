"""Gradients as partial sums, added across devices when and how the ZeRO stage says.

A weight's gradient ends in a sum over the batch's rows: a matmul, a reduction or a scatter. Giving
that sum a leading dimension, one addend for each data shard, makes it local. It is the same sum in
another order, so this holds for any loss, even one that couples its rows.
"""

import bisect
import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard.zero.matmuls import end_of_kernel
from jshard.zero.program import Loop, Op, Program, Value, barrier, single
from jshard.zero.rows import Rows
from jshard.zero.weights import Weight

# f(a + b) = f(a) + f(b), in all their operands together.
_LINEAR = frozenset(
    {
        "add_any",
        "broadcast_in_dim",
        "concatenate",
        "convert_element_type",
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


def place_reductions(
    program: Program,
    gradients: Mapping[int, Weight],
    rows: Rows,
    deferred: Collection[int],
    *,
    overlap: bool,
) -> set[int]:
    """Rewrite `program` so that the outputs in `gradients` come out in their stored layouts.

    Those in `deferred` come out as partial sums instead, where they can. Returns which ones do.
    """
    producers = {x: position for position, op in enumerate(program.ops) for x in op.outputs}
    uses = collections.Counter([*program.outputs, *(x for op in program.ops for x in op.inputs)])
    added: dict[int, list[Op]] = collections.defaultdict(list)
    in_loops: dict[int, dict[int, int]] = collections.defaultdict(dict)
    partial: set[int] = set()
    sums = []

    for index, weight in gradients.items():
        gradient = program.outputs[index]
        position = producers.get(gradient) if uses[gradient] == 1 else None
        if position is not None and isinstance(loop := program.ops[position].run, Loop):
            slot = program.ops[position].outputs.index(gradient)
            if slot >= loop.carry_count and weight.layer:
                in_loops[position][slot] = index
                continue
        is_partial = _split_sums(program, gradient, weight, rows, producers, uses)
        if is_partial and index in deferred:
            partial.add(index)
            continue
        stored = program.outputs[index] = Value(gradient.shape)
        after = producers.get(gradient, len(program.ops) - 1) + 1
        if is_partial:
            sums.append(_Sum(after, weight, gradient, stored))
        else:
            added[after].append(single("reduce", [gradient], stored, weight.store))

    for position, slots in in_loops.items():
        op = program.ops[position]
        assert isinstance(op.run, Loop)
        layers = {slot: layer for slot, i in slots.items() if (layer := gradients[i].layer)}
        late = [slot for slot, index in slots.items() if index in deferred]
        for slot in place_reductions(op.run.body, layers, rows, late, overlap=overlap):
            stack = op.outputs[slot]
            added[position + 1].append(single("swap", [stack], stack, lambda x: x.swapaxes(0, 1)))
            partial.add(slots[slot])

    _hide(program, sums, rows, added, overlap)
    program.insert(added)
    return partial


class _Sum(NamedTuple):
    after: int  # the position from which `partial` is ready
    weight: Weight
    partial: Value
    stored: Value


def _hide(
    program: Program, sums: list[_Sum], rows: Rows, added: dict[int, list[Op]], overlap: bool
) -> None:
    """Put each reduce-scatter round the next matmul: as a rule, its weight's other one.

    Left free, XLA merges reductions, or puts them off and holds the gradients whole meanwhile.
    A sum's second hop, across replicas, has until the next sum begins.
    """
    ops = program.ops
    matmuls = [
        position
        for position, op in enumerate(ops)
        if op.name == "dot_general" and op.outputs[0] in rows and not op.is_unreduced
    ]
    under_way: list[tuple[int, Value]] = []
    for after, weight, partial, stored in sorted(sums, key=lambda each: each.after):
        if not matmuls or matmuls[-1] < after:
            added[after].append(single("reduce", [partial], stored, weight.reduce))
            continue
        position = matmuls[bisect.bisect_left(matmuls, after)]
        held = [x for x in ops[position].inputs if x in rows][:1]
        if not overlap:
            reduce = single("reduce", [partial], stored, weight.reduce)
            added[position] += [reduce, barrier([*held, stored])]
            continue
        # Gradients that share a matmul, as those of a fused weight's parts do, may travel together.
        earlier = [x for done, x in under_way if done <= position]
        end = end_of_kernel(ops, position) + 1
        added[position] += [
            barrier([*held, partial, *earlier]),
            single("scatter", [partial], stored, weight.scatter),
        ]
        added[end] += [
            barrier([*ops[end - 1].outputs, stored]),
            single("finish", [stored], stored, weight.finish),
        ]
        under_way = [(done, x) for done, x in under_way if done > position] + [(end, stored)]


def _split_sums(
    program: Program,
    gradient: Value,
    weight: Weight,
    rows: Rows,
    producers: Mapping[Value, int],
    uses: Mapping[Value, int],
) -> bool:
    """Make `gradient` a partial sum, if it comes of sums over rows by linear steps."""
    shards = weight.axes.batch_shards
    chain: dict[int, Sequence[int | None] | None] = {}
    pending = [gradient]
    while pending and shards > 1:
        value = pending.pop()
        if uses[value] != 1 or value not in producers:
            continue
        op = program.ops[producers[value]]
        dims = _summed_rows(op, rows, shards)
        if dims or op.name in _LINEAR:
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
        is_zero = [
            x in program.constants and not np.any(_known(program.constants[x])) for x in op.inputs
        ]
        op.run = _per_shard(op.run, ways, is_ready, is_zero, shards)
    return gradient in partials


def _known(constant: Any) -> Any:
    return True if isinstance(constant, jax.Array) else constant


def _summed_rows(op: Op, rows: Rows, shards: int) -> Sequence[int | None] | None:
    """If `op` sums over the batch's rows, their dimension in each operand."""

    def holds_rows(operand: int, dim: int) -> bool:
        x = op.inputs[operand]
        return rows.get(x) == dim and x.shape[dim] % shards == 0

    if op.name == "dot_general":
        for left, right in zip(*op.params["dimension_numbers"][0], strict=True):
            if holds_rows(0, left) or holds_rows(1, right):
                return left, right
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
            return x.reshape(
                *x.shape[:dim], shards, x.shape[dim] // shards, *x.shape[dim + 1 :]
            ), dim
        if is_partial[i] or is_zero[i]:
            return x, 0 if is_partial[i] else None
        # A term that owes nothing to the rows, such as a penalty's, must be counted once.
        is_first = (jnp.arange(shards) == 0).reshape(shards, *[1] * jnp.ndim(x))
        return jnp.where(is_first, x, jnp.zeros_like(x)), 0

    def split_run(*args: Any) -> Sequence[Any]:
        operands, in_axes = zip(*(addends(i, x) for i, x in enumerate(args)), strict=True)
        return jax.vmap(run, in_axes)(*operands)

    return split_run
