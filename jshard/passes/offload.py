"""Update an optimizer's state that lives in host memory, one weight's part at a time."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jshard.ir.program import Op, Program, Value, barrier, single
from jshard.passes.fallbacks import give_up


def stream_state(program: Program, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
    """Rewrite `program` to take and give the arrays at those positions in host memory.

    While one group is updated and goes back to the host, the next is on its way to the device.
    """
    program = program.copy()
    fetched = {program.inputs[i]: i for i in inputs}
    groups, ops = _groups(program, list(fetched))
    program.ops = ops.pop(None, [])
    stores = collections.defaultdict(list)
    for i in outputs:
        x, program.outputs[i] = program.outputs[i], Value()
        stores[groups.get(x)].append(_copy(x, program.outputs[i], jax.memory.Space.Host))
    program.ops += stores.pop(None, [])

    loads = collections.defaultdict(list)
    for x, i in fetched.items():
        program.inputs[i] = Value(x.shape, x.dtype)
        loads[groups[x]].append(_copy(program.inputs[i], x, jax.memory.Space.Device))

    # The smallest go first, so that most gradients are gone before the largest need room.
    order = sorted(
        loads, key=lambda group: sum(math.prod(x.outputs[0].shape) for x in loads[group])
    )
    is_one_group = len(order) == 1 and len({x.shape for x in fetched}) > 1
    copied: list[Value] = []
    for done, coming in itertools.pairwise([None, *order, None]):
        program.ops += [barrier(copied)] * bool(copied) + ops[done]
        # One array goes each way at a time, so the two groups are never both whole.
        for pair in itertools.zip_longest(stores[done], loads[coming]):
            copies = [op for op in pair if op]
            tie = barrier([*copied, *(op.inputs[0] for op in copies)])
            program.ops += [give_up(tie, "unstreamed", "") if is_one_group else tie, *copies]
            copied = [op.outputs[0] for op in copies]
    return program


def _groups(
    program: Program, state: Sequence[Value]
) -> tuple[dict[Value, Value | None], dict[Value | None, list[Op]]]:
    """Arrays that meet in any operation are in one group. None is what needs no such array."""
    from scipy.cluster.hierarchy import DisjointSet  # Most uses of jshard need not wait for this.

    sets = DisjointSet(state)
    for op in program.ops:
        if read := [x for x in op.inputs if x in sets]:
            for x in (*read, *op.outputs):
                sets.add(x)
                sets.merge(read[0], x)
    ops: dict[Value | None, list[Op]] = collections.defaultdict(list)
    for op in program.ops:
        ops[next((sets[x] for x in op.inputs if x in sets), None)].append(op)
    return {x: sets[x] for x in sets}, ops


def _copy(source: Value, target: Value, home: Any) -> Op:
    return single("device_put", [source], target, functools.partial(jax.device_put, device=home))
