"""Which dimension of each value holds the batch's rows.

This only guides where a sum is split. A wrong guess costs traffic, and never changes a result.
"""

import math

from jshard.ir.program import Loop, Op, Program, Value

Rows = dict[Value, int]


def follow_rows(program: Program, rows: Rows) -> None:
    """Extend `rows`, known for some inputs, to the whole program and its loops."""
    for op in program.ops:
        if isinstance(op.run, Loop):
            _follow_loop(op, op.run, rows)
        elif op.name in ("barrier", "optimization_barrier"):
            _copy(op.inputs, op.outputs, rows)
        else:
            for output in op.outputs:
                dims = (
                    _carried(op, i, rows[x], output) for i, x in enumerate(op.inputs) if x in rows
                )
                dim = next((dim for dim in dims if dim is not None), None)
                if dim is not None:
                    rows[output] = dim


def _copy(sources: list[Value], targets: list[Value], rows: Rows, shift: int = 0) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source in rows and rows[source] + shift >= 0:
            rows.setdefault(target, rows[source] + shift)


def _follow_loop(op: Op, loop: Loop, rows: Rows) -> None:
    body, stacks, carries = loop.body, loop.first_stack, loop.carry_count
    _copy(op.inputs[:stacks], body.inputs[:stacks], rows)
    _copy(op.inputs[stacks:], body.inputs[stacks:], rows, shift=-1)
    follow_rows(body, rows)
    # A carry that starts as a constant, like the first cotangent, has rows from the second turn.
    _copy(body.outputs[:carries], body.inputs[loop.constant_count : stacks], rows)
    follow_rows(body, rows)
    _copy(body.outputs[:carries], op.outputs[:carries], rows)
    _copy(body.outputs[carries:], op.outputs[carries:], rows, shift=1)


def _carried(op: Op, operand: int, dim: int, output: Value) -> int | None:
    """Where dimension `dim` of an operand ends up in `output`."""
    shape, params = op.inputs[operand].shape, op.params
    if op.name == "transpose":
        return params["permutation"].index(dim)
    if op.name == "broadcast_in_dim":
        return params["broadcast_dimensions"][dim]
    if op.name in ("reshape", "squeeze"):
        ahead = math.prod(shape[:dim])
        starts = (
            i for i, n in enumerate(output.shape) if n > 1 and math.prod(output.shape[:i]) == ahead
        )
        return next(starts, None)
    if op.name == "dot_general":
        contracted, batched = params["dimension_numbers"]
        if dim in batched[operand]:
            return list(batched[operand]).index(dim)
        if dim in contracted[operand]:
            return None
        ahead = len(op.inputs[0].shape) - len(contracted[0]) if operand else len(batched[0])
        return ahead + dim - sum(d < dim for d in (*contracted[operand], *batched[operand]))
    if op.name.startswith(("reduce_", "argm")) and "axes" in params:
        return None if dim in params["axes"] else dim - sum(d < dim for d in params["axes"])
    return dim if output.shape[dim : dim + 1] == shape[dim : dim + 1] else None
