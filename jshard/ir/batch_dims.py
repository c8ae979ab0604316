"""Which dimension of each value is the batch dimension, and which is a split sequence.

This only guides where a sum is split. A wrong guess costs traffic, and never changes a result.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator

from jshard.ir.primitives import BARRIERS, factors_of
from jshard.ir.program import Loop, Op, Program, Value
from jshard.utils.partition_specs import dims_of

_Dims = dict[Value, int]


@dataclasses.dataclass(frozen=True)
class BatchDims:
    batch: _Dims
    sequence: _Dims
    sequence_shards: int

    def __contains__(self, value: Value) -> bool:
        """Whether it is an activation. One of a single example may show only its sequence."""
        return value in self.batch or value in self.sequence


def find_batch_dims(
    program: Program, batch: Iterable[Value], sequence_axes: Collection[str] = (), shards: int = 1
) -> BatchDims:
    """`batch` are the inputs whose first dimension it is. Constraints show where a sequence is."""
    dims = {x: 0 for x in batch if x.shape}
    sequence = dict(constrained_over(program, sequence_axes))
    _follow(program, dims)
    if sequence:
        _follow(program, sequence)
    return BatchDims(dims, sequence, shards)


def constrained_over(program: Program, axes: Collection[str]) -> Iterator[tuple[Value, int]]:
    """Each value that a sharding constraint splits over one of `axes`, and along what."""
    for op in program.ops if axes else ():
        if isinstance(op.run, Loop):
            yield from constrained_over(op.run.body, axes)
        elif op.name == "sharding_constraint":
            for dim, entry in enumerate(getattr(op.params["sharding"], "spec", ())):
                if any(name in axes for name in (entry if isinstance(entry, tuple) else [entry])):
                    yield from ((x, dim) for x in (*op.inputs, *op.outputs))


def _follow(program: Program, dims: _Dims) -> None:
    for op in program.ops:
        if isinstance(op.run, Loop):
            _follow_loop(op, op.run, dims)
        elif op.name in BARRIERS:
            _copy(op.inputs, op.outputs, dims)
        elif not dims.keys().isdisjoint(op.inputs):
            dims.update(reversed(list(_carried(op, dims))))


def _copy(sources: list[Value], targets: list[Value], dims: _Dims, shift: int = 0) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source in dims and dims[source] + shift >= 0:
            dims.setdefault(target, dims[source] + shift)


def _follow_loop(op: Op, loop: Loop, dims: _Dims) -> None:
    body, stacks, carries = loop.body, loop.first_stack, loop.carry_count
    _copy(op.inputs[:stacks], body.inputs[:stacks], dims)
    _copy(op.inputs[stacks:], body.inputs[stacks:], dims, shift=-1)
    _follow(body, dims)
    # A carry that starts as a constant, like the first cotangent, has one from its second value.
    _copy(body.outputs[:carries], body.inputs[loop.constant_count : stacks], dims)
    _follow(body, dims)
    _copy(body.outputs[:carries], op.outputs[:carries], dims)
    _copy(body.outputs[carries:], op.outputs[carries:], dims, shift=1)


def _carried(op: Op, dims: _Dims) -> Iterator[tuple[Value, int]]:
    """Where each operand's ends up. With no rule, it is taken to stay where its size does."""
    factors = factors_of(op)
    for i, x, dim in ((i, x, dims[x]) for i, x in enumerate(op.inputs) if x in dims):
        for j, y in enumerate(op.outputs):
            if factors is None and y.shape[dim : dim + 1] == x.shape[dim : dim + 1]:
                yield y, dim
            elif op.name == "shard_map":  # It goes where the same mesh axes do.
                names = set(dims_of(op.params["in_specs"][i], len(x.shape))[dim])
                after = dims_of(op.params["out_specs"][j])
                yield from ((y, k) for k, own in enumerate(after) if names & set(own))
            elif factors and (factor := factors.operands[i][dim]) is not None:
                yield from ((y, k) for k, own in enumerate(factors.results[j]) if own == factor)
