"""Gradients as partial sums, added across devices when and how the ZeRO stage says.

A weight's gradient ends in a sum over the batch's rows: a matmul, a reduction or a scatter. Giving
that sum a leading dimension, one addend for each data shard, makes it local. It is the same sum in
another order, so this holds for any loss, even one that couples its rows.
"""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.zero.program import Loop, Op, Program, Value, barrier, main_input, single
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
# A reduce-scatter has this many further gradients' matmuls to hide behind.
_GRACE = 2


def place_reductions(
    program: Program,
    gradients: Mapping[int, Weight],
    rows: Rows,
    *,
    deferred: Collection[int],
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
    reduced: list[tuple[int, int, Value]] = []

    for index, weight in gradients.items():
        gradient = program.outputs[index]
        position = producers.get(gradient) if uses[gradient] == 1 else None
        if position is not None and isinstance(loop := program.ops[position].run, Loop):
            slot = program.ops[position].outputs.index(gradient)
            if slot >= loop.carry_count and weight.layer:
                in_loops[position][slot] = index
                continue
        last_sum = _split_sums(program, gradient, weight, rows, producers, uses)
        if last_sum is not None and index in deferred:
            partial.add(index)
            continue
        stored = program.outputs[index] = Value(gradient.shape)
        finish = weight.store if last_sum is None else weight.reduce
        after = producers.get(gradient, len(program.ops) - 1) + 1
        added[after].append(single("reduce", [gradient], stored, finish))
        if last_sum is not None:
            reduced.append((after, last_sum, stored))

    for position, slots in in_loops.items():
        op = program.ops[position]
        assert isinstance(op.run, Loop)
        layers = {slot: layer for slot, i in slots.items() if (layer := gradients[i].layer)}
        late = [slot for slot, index in slots.items() if index in deferred]
        for slot in place_reductions(op.run.body, layers, rows, deferred=late, overlap=overlap):
            stack = op.outputs[slot]
            added[position + 1].append(single("swap", [stack], stack, lambda x: x.swapaxes(0, 1)))
            partial.add(slots[slot])

    reduced.sort(key=lambda reduction: reduction[0])
    _set_deadlines(program, reduced, rows, added, _GRACE if overlap else 0)
    program.insert(added)
    return partial


def _set_deadlines(
    program: Program,
    reduced: Sequence[tuple[int, int, Value]],
    rows: Rows,
    added: dict[int, list[Op]],
    grace: int,
) -> None:
    """Left free, XLA may put every reduction off to the end and hold all the gradients whole."""
    for i, (after, _, stored) in enumerate(reduced):
        for _, position, _ in reduced[i + 1 + grace :]:
            op = program.ops[position]
            held = main_input(op, [x for x in op.inputs if x not in rows])
            if position >= after and held:
                added[position].append(barrier([held, stored]))
                break


def _split_sums(
    program: Program,
    gradient: Value,
    weight: Weight,
    rows: Rows,
    producers: Mapping[Value, int],
    uses: Mapping[Value, int],
) -> int | None:
    """Make `gradient` a partial sum. Returns the position of its last sum over rows, if any."""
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
    return max((position for position, dims in chain.items() if dims), default=None)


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
