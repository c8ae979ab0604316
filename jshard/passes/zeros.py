"""Have each array of zeros wait until it is needed.

They depend on nothing, so XLA would fill them early, and they would take memory from then on.
"""

import collections
import itertools
from typing import Any

import jax
import jax.numpy as jnp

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
            op.run = _FilledLate(**vars(loop)) if op.is_backward else loop
    program.insert(added)


class _FilledLate(Loop):
    """A scan makes its own stacks, which nothing can hold back. Here they are carries instead."""

    def __call__(self, *args: Any) -> list[Any]:
        if jax.sharding.get_abstract_mesh().manual_axes or not self.length:
            return super().__call__(*args)
        constants, stacks = args[: self.constant_count], args[self.first_stack :]
        carries, count = args[self.constant_count : self.first_stack], self.carry_count
        body = jax.jit(self.body, inline=True)  # It is traced once for both uses.
        slices = jax.eval_shape(lambda: body(*constants, *carries, *(x[0] for x in stacks)))[count:]
        zero, carries = jax.lax.optimization_barrier((jnp.zeros(()), carries))
        filled = [jnp.full((self.length, *x.shape), zero, x.dtype) for x in slices]

        def step(state: Any, slices: Any) -> Any:
            (carries, filled), (index, *slices) = state, slices
            results = body(*constants, *carries, *slices)
            pairs = zip(filled, results[count:], strict=True)
            filled = [jax.lax.dynamic_update_index_in_dim(x, y, index, 0) for x, y in pairs]
            return (tuple(results[:count]), filled), None

        indices = jnp.arange(self.length, dtype=jnp.uint32)
        (carries, filled), _ = jax.lax.scan(
            step, (carries, filled), (indices, *stacks), reverse=self.reverse, unroll=self.unroll
        )
        return [*carries, *filled]
