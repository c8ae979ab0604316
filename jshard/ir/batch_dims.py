"""Which dimension of each value is the batch dimension.

This only guides where a sum is split. A wrong guess costs traffic, and never changes a result.
"""

from collections.abc import Iterable, Iterator

from jshard.ir.primitives import BARRIERS, factors_of
from jshard.ir.program import Loop, Op, Program, Value

BatchDims = dict[Value, int]


def find_batch_dims(program: Program, batch: Iterable[Value]) -> BatchDims:
    """`batch` are the inputs whose first dimension it is."""
    dims = {x: 0 for x in batch if x.shape}
    _follow(program, dims)
    return dims


def _follow(program: Program, dims: BatchDims) -> None:
    for op in program.ops:
        if isinstance(op.run, Loop):
            _follow_loop(op, op.run, dims)
        elif op.name in BARRIERS:
            _copy(op.inputs, op.outputs, dims)
        elif not dims.keys().isdisjoint(op.inputs):
            dims.update(reversed(list(_carried(op, dims))))


def _copy(sources: list[Value], targets: list[Value], dims: BatchDims, shift: int = 0) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source in dims and dims[source] + shift >= 0:
            dims.setdefault(target, dims[source] + shift)


def _follow_loop(op: Op, loop: Loop, dims: BatchDims) -> None:
    body, stacks, carries = loop.body, loop.first_stack, loop.carry_count
    _copy(op.inputs[:stacks], body.inputs[:stacks], dims)
    _copy(op.inputs[stacks:], body.inputs[stacks:], dims, shift=-1)
    _follow(body, dims)
    # A carry that starts as a constant, like the first cotangent, has one from its second value.
    _copy(body.outputs[:carries], body.inputs[loop.constant_count : stacks], dims)
    _follow(body, dims)
    _copy(body.outputs[:carries], op.outputs[:carries], dims)
    _copy(body.outputs[carries:], op.outputs[carries:], dims, shift=1)


def _carried(op: Op, dims: BatchDims) -> Iterator[tuple[Value, int]]:
    """Where each operand's ends up. With no rule, it is taken to stay where its size does."""
    factors = factors_of(op)
    for i, x, dim in ((i, x, dims[x]) for i, x in enumerate(op.inputs) if x in dims):
        for j, y in enumerate(op.outputs):
            if factors is None and y.shape[dim : dim + 1] == x.shape[dim : dim + 1]:
                yield y, dim
            elif op.name == "shard_map":  # It goes where the same mesh axes do.
                before, after = op.params["in_specs"][i], op.params["out_specs"][j]
                names = _names(before[dim]) if dim < len(before) else set()
                yield from ((y, k) for k, entry in enumerate(after) if names & _names(entry))
            elif factors and (factor := factors.operands[i][dim]) is not None:
                yield from ((y, k) for k, own in enumerate(factors.results[j]) if own == factor)


def _names(entry: str | tuple[str, ...] | None) -> set[str]:
    return {entry} if isinstance(entry, str) else set(entry or ())
