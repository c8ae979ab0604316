"""Software pipelining: move a loop body's last matmul and its collective to the next iteration.

Nothing can hide the collective that ends a body, or the one that starts it. With two half-batches,
the second half's last matmul can wait for the next iteration. There it hides the first half's
first collective, and its own is hidden in turn.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.program import Loop, Op, Program, Value, single


def rotate(loop_op: Op, kernel: Op, constants: dict[Value, Any]) -> list[Op] | None:
    """What replaces the loop, or None if what follows from `kernel` is more than some carries.

    Each of the body's values must be assigned once. `constants` are the outer program's.
    """
    loop = loop_op.run
    assert isinstance(loop, Loop)
    body, made, tail, rest = loop.body, set[Value](), list[Op](), list[Op]()
    for op in body.ops:
        is_tail = op is kernel or not made.isdisjoint(op.inputs)
        (tail if is_tail else rest).append(op)
        made.update(op.outputs if is_tail else ())
    slots = [slot for slot, x in enumerate(body.outputs) if x in made]
    if not slots or slots[-1] >= loop.carry_count or any(op.has_effects for op in body.walk()):
        return None

    fixed = dict(zip(body.inputs[: loop.constant_count], loop_op.inputs, strict=False))
    read = dict.fromkeys(x for op in tail for x in op.inputs)
    handed = [x for x in read if x not in made and x not in fixed and x not in body.constants]
    results = [body.outputs[slot] for slot in slots]
    carries = [body.inputs[loop.constant_count + slot] for slot in slots]

    # The first iteration runs the tail on zeros, and takes the loop's own carries instead.
    is_first, never, received, starts = Value(), Value(), _like(handed), _like(carries)
    names = dict(zip(handed, received, strict=True))
    ops = _renamed(tail, names)
    for carry, start, result in zip(carries, starts, results, strict=True):
        ops.append(single("select", [is_first, start, names[result]], carry, jnp.where))
    inputs, outputs = list(body.inputs), list(body.outputs)
    for slot, start in zip(slots, starts, strict=True):
        inputs[loop.constant_count + slot] = outputs[slot] = start
    inputs[loop.first_stack : loop.first_stack] = is_first, *received
    outputs[loop.carry_count : loop.carry_count] = never, *handed
    rotated = Program(inputs, [*ops, *rest], outputs, {**body.constants, never: False})

    zeros, last = _like([is_first, *handed]), _like([is_first, *handed])
    begin = functools.partial(_begin, loop, Program(body.inputs, rest, handed, body.constants))
    inputs, outputs = list(loop_op.inputs), list(loop_op.outputs)
    inputs[loop.first_stack : loop.first_stack] = zeros
    for slot in slots:
        outputs[slot] = dataclasses.replace(outputs[slot])
    outputs[loop.carry_count : loop.carry_count] = last
    run = dataclasses.replace(loop, body=rotated, carry_count=loop.carry_count + len(zeros))

    constants.update(body.constants)
    names = {**fixed, **dict(zip(handed, last[1:], strict=True))}
    after = _renamed(tail, names)
    for slot, result in zip(slots, results, strict=True):
        after.append(single("alias", [names[result]], loop_op.outputs[slot], lambda x: x))
    new_loop = dataclasses.replace(loop_op, inputs=inputs, outputs=outputs, run=run)
    return [Op("zeros", list(loop_op.inputs), zeros, begin), new_loop, *after]


def _begin(loop: Loop, head: Program, *args: Any) -> list[jax.Array]:
    """The flag, and zeros like what `head` hands to the tail."""

    def first_iteration() -> list[Any]:
        return head(*args[: loop.first_stack], *(stack[0] for stack in args[loop.first_stack :]))

    return [
        jnp.array(True),
        *(jnp.zeros(x.shape, x.dtype) for x in jax.eval_shape(first_iteration)),
    ]


def _like(values: list[Value]) -> list[Value]:
    return [dataclasses.replace(x) for x in values]


def _renamed(ops: list[Op], names: dict[Value, Value]) -> list[Op]:
    """A copy of `ops` with new results, which are added to `names`."""
    copies = []
    for op in ops:
        inputs, outputs = [names.get(x, x) for x in op.inputs], _like(op.outputs)
        names.update(zip(op.outputs, outputs, strict=True))
        copies.append(dataclasses.replace(op, inputs=inputs, outputs=outputs))
    return copies
