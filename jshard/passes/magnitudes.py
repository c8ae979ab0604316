"""FP8 scales an activation by its largest magnitude on any device, which takes an all-reduce.

This pass does as few as it can, and shows the scheduler the rest. Unscheduled, each would queue
behind a large collective on the runtime's one stream, while its matmul waited.
"""

import collections
from collections.abc import Hashable

import jax
import numpy as np

from jshard.ir.primitives import BARRIERS, IDENTITIES
from jshard.ir.program import Loop, Op, Program, Send, Value, do_the_same, single
from jshard.passes.quantizing import largest_of
from jshard.passes.scheduling.work import Prices
from jshard.passes.signature import Signature

LARGEST = "largest"
# They move an array's numbers, or round them to what they were going to be.
_KEEP_MAGNITUDES = {*IDENTITIES, *BARRIERS, "sharding_constraint", "reduce_precision"}
_KEEP_MAGNITUDES |= {"tensor_gather", "reorder"}


def find_largest(arrays: list[Value], results: list[Value]) -> Op:
    return Op(LARGEST, arrays, results, lambda *xs: [largest_of(x) for x in xs])


def share_magnitudes(program: Program, signature: Signature) -> Program:
    if all(op.name != LARGEST for op in program.walk()):
        return program
    program, prices = program.copy(), Prices.of(signature.plan.axes)
    is_beside_sends = bool(prices.axes.stages) and bool(_axes_of(prices))
    for own in [program, *(op.run.body for op in program.walk() if isinstance(op.run, Loop))]:
        own.assign_once()
        _reuse(own)
        if is_beside_sends or any(op.collective for op in own.ops):
            _merge(own, prices)
    return program


def _axes_of(prices: Prices) -> tuple[str, ...]:
    axes = prices.axes
    return axes.wide(dict.fromkeys([*axes.gradient, *axes.tensor]))


def _reuse(program: Program) -> None:
    """What remat computes again has the magnitude that it had in the forward pass."""
    numbers: dict[Value, Hashable] = {x: x for x in program.inputs}
    for x, constant in program.constants.items():
        is_known = not isinstance(constant, jax.Array) and np.ndim(constant) == 0
        numbers[x] = (repr(constant), x.dtype) if is_known else id(constant)
    earlier: dict[Hashable, list[Op]] = collections.defaultdict(list)
    for position, op in enumerate(program.ops):
        if op.name in _KEEP_MAGNITUDES:
            numbers.update(zip(op.outputs, [numbers[x] for x in op.inputs], strict=True))
            continue
        alike = earlier[op.name, tuple(numbers[x] for x in op.inputs)]
        first = next((x for x in alike if not op.has_effects and do_the_same(x, op)), op)
        numbers.update(zip(op.outputs, first.outputs, strict=True))
        if first is op:
            alike.append(op)
        elif op.name == LARGEST:
            program.ops[position] = single("alias", first.outputs, op.outputs[0], lambda x: x)


def _merge(program: Program, prices: Prices) -> None:
    """Those that wait for the same kernels travel together, as q's, k's and v's gradients do."""
    send = Send("all-reduce", _axes_of(prices), 4)
    waits: dict[Value, frozenset[Op]] = collections.defaultdict(frozenset)
    merged: dict[frozenset[Op], Op] = {}
    ops = []
    for op in program.ops:
        needs = frozenset[Op]().union(*(waits[x] for x in op.inputs))
        if op.name == LARGEST and needs in merged:
            merged[needs].inputs += op.inputs
            merged[needs].outputs += op.outputs
        else:
            ops.append(op)
        if op.name == LARGEST:
            op.collective = send
            # With no kernel before them, they may belong to different passes of a pipeline.
            needs = frozenset([merged.setdefault(needs, op) if needs else op])
        elif prices.seconds(op):
            needs = frozenset([op])
        waits.update(dict.fromkeys(op.outputs, needs))
    program.ops = _in_order(ops, {*program.inputs, *program.constants})


def _in_order(ops: list[Op], existing: set[Value]) -> list[Op]:
    """An operation is put off until its operands exist. Effects keep their order."""
    ordered: list[Op] = []
    waiting: list[Op] = []
    for op in ops:
        waiting.append(op)
        while waiting:
            first_effect = next((x for x in waiting if x.has_effects), None)
            free = (x for x in waiting if not x.has_effects or x is first_effect)
            if not (ready := next((x for x in free if existing.issuperset(x.inputs)), None)):
                break
            waiting.remove(ready)
            ordered.append(ready)
            existing.update(ready.outputs)
    assert not waiting
    return ordered
