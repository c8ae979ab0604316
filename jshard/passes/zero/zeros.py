"""Have each array of zeros wait until it is needed.

They depend on nothing, so XLA would fill them early, and they would take memory from then on.
"""

import collections
import itertools

from jshard.ir.program import Loop, Op, Program, Value, barrier


def delay_zeros(program: Program) -> None:
    """Those that a lookup's gradient is scattered into, and those that a loop starts from."""
    fills: dict[Value, list[Op]] = {}  # the operations that make each from a constant
    casts: dict[Value, tuple[int, Value]] = {}
    added: dict[int, list[Op]] = collections.defaultdict(list)

    def refill(op: Op, slot: int, position: int, held: Value, held_at: int) -> None:
        """Make that operand again, from a zero that waits for `held`."""
        steps = fills[op.inputs[slot]]
        values = [Value(), *(Value(step.outputs[0].shape) for step in steps)]
        added[held_at].append(barrier([steps[0].inputs[0], held], [values[0], held]))
        for step, (x, y) in zip(steps, itertools.pairwise(values), strict=True):
            added[position].append(Op(step.name, [x], [y], step.run))
        op.inputs[slot] = values[-1]

    for position, op in enumerate(program.ops):
        if op.name == "broadcast_in_dim" and op.inputs[0] in program.constants:
            fills[op.outputs[0]] = [op]
        elif op.name == "partials" and op.inputs[0] in fills:
            fills[op.outputs[0]] = [*fills[op.inputs[0]], op]
        elif op.name == "convert_element_type":
            casts[op.outputs[0]] = position, op.inputs[0]
        elif op.name == "scatter-add" and op.inputs[0] in fills:
            # What a barrier holds is stored, so it goes ahead of a cast to float32.
            at, held = casts.get(op.inputs[2], (position, op.inputs[2]))
            refill(op, 0, position, held, at)
        elif isinstance(loop := op.run, Loop):
            read = [x for x in op.inputs[loop.first_stack :] if x not in program.inputs]
            for slot in range(loop.constant_count, loop.first_stack):
                if read and op.inputs[slot] in fills:
                    refill(op, slot, position, read[0], position)
    program.insert(added)
