"""The matmuls that collectives hide behind."""

import math
from collections.abc import Collection, Sequence

from jshard.ir.primitives import SUMS, factors_of
from jshard.ir.program import Loop, Op, Value


def work(op: Op) -> float:
    """The arithmetic in a matmul, or in a loop's largest one. Otherwise zero."""
    if isinstance(op.run, Loop):
        return max(map(work, op.run.body.ops), default=0)
    factors = factors_of(op) if op.name in SUMS else None
    return factors.flops if factors else 0


def activation_of(op: Op, ignored: Collection[Value]) -> Value | None:
    """The largest array that `op` computes on: a barrier that holds it holds `op` back."""
    inputs = op.inputs
    if isinstance(op.run, Loop):
        inputs = inputs[op.run.constant_count : op.run.first_stack]
    arrays = [x for x in inputs if x.shape and x not in ignored]
    return max(arrays, key=lambda x: math.prod(x.shape), default=None)


def end_of_kernel(ops: Sequence[Op], position: int) -> int:
    """The last operation of the matmul at `position`: what is added to it is part of its kernel."""
    for later in range(position + 1, len(ops)):
        if work(ops[later]) or ops[later].name == "barrier":
            break
        if set(ops[position].outputs).isdisjoint(ops[later].inputs):
            continue
        if ops[later].name not in ("add", "add_any", "reduce_precision"):
            break
        position = later
    return position


def depends_on(ops: Sequence[Op], later: int, earlier: int) -> bool:
    reached = set(ops[earlier].outputs)
    for op in ops[earlier + 1 : later]:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return not reached.isdisjoint(ops[later].inputs)
