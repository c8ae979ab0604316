"""Keep XLA from holding an embedding table all through a step."""

from jshard.ir.program import Op, barrier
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
