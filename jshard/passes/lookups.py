"""Keep XLA from holding an embedding table, or its gradient, all through a step."""

import collections

from jshard.ir.program import Op, Program, Value, barrier
from jshard.ir.tracing import inner_programs
from jshard.passes.weights import Weight
from jshard.sharding.specs import axes_in


def fence_lookup(op: Op, weight: Weight) -> list[Op]:
    """What follows `op`, which reads the gathered `weight`.

    XLA repeats a lookup in each kernel that needs its rows, those of the backward pass included.
    Where the table is split, the collective that joins the rows prevents that.
    """
    is_whole = weight.axes.size(axes_in(weight.used)) == 1
    return [barrier(op.outputs)] if is_whole and _is_lookup(op) else []


def _is_lookup(op: Op) -> bool:
    if op.name.startswith("custom_"):
        return any(_is_lookup(inner) for body in inner_programs(op) for inner in body.ops)
    return op.name == "gather"


def delay_zeros(program: Program) -> None:
    """Have the zeros that a lookup's gradient is scattered into wait for what is scattered.

    They depend on nothing, so XLA would fill them early, or share them with a loop's first total.
    """
    fills: dict[Value, Op] = {}
    casts: dict[Value, tuple[int, Value]] = {}
    added: dict[int, list[Op]] = collections.defaultdict(list)
    for position, op in enumerate(program.ops):
        if op.name == "broadcast_in_dim" and op.inputs[0] in program.constants:
            fills[op.outputs[0]] = op
        elif op.name == "convert_element_type":
            casts[op.outputs[0]] = position, op.inputs[0]
        elif op.name == "scatter-add" and (fill := fills.get(op.inputs[0])):
            # What a barrier holds is stored, so it goes ahead of a cast to float32.
            at, held = casts.get(op.inputs[2], (position, op.inputs[2]))
            zero, op.inputs[0] = Value(), Value(op.inputs[0].shape)
            added[at].append(barrier([fill.inputs[0], held], [zero, held]))
            added[position].append(Op(fill.name, [zero], op.inputs[:1], fill.run))
    program.insert(added)
