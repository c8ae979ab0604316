"""Allocate the stacks that a loop writes, with no zeros or at the last moment.

A scan fills its own stacks with zeros, which takes time, and XLA may do that long before the loop.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.ir.batch_dims import BatchDims
from jshard.ir.program import Loop, Program, Value
from jshard.passes.stacked_matmuls import write_into_stacks, write_slice
from jshard.sharding.axes import Axes
from jshard.utils.partition_specs import dims_of, spec_of


def allocate_stacks(program: Program, batch_dims: BatchDims, axes: Axes) -> None:
    """An unfilled array needs a known layout, or XLA allocates all of it on every device."""

    def layout(stack: Value) -> PartitionSpec | None:
        dim = batch_dims.batch.get(stack)
        is_known = dim and axes.batch_shards == axes.mesh.size and not axes.experts
        if not (dim and is_known and stack.shape[dim] % axes.batch_shards == 0):
            return None
        return spec_of([*[()] * dim, axes.batch])

    for op in program.ops if not axes.stages else ():
        if isinstance(loop := op.run, Loop) and loop.length:
            layouts = [layout(x) for x in op.outputs[loop.carry_count :]]
            op.run = _CarriesStacks(**vars(loop), axes=axes, layouts=layouts)


@dataclasses.dataclass(eq=False)
class _CarriesStacks(Loop):
    axes: Axes
    layouts: Sequence[PartitionSpec | None]  # of its first stacks. Later passes may add others.

    def __call__(self, *args: Any) -> list[Any]:
        if jax.sharding.get_abstract_mesh().manual_axes:
            return super().__call__(*args)
        constants, stacks = args[: self.constant_count], args[self.first_stack :]
        carries, count = args[self.constant_count : self.first_stack], self.carry_count
        program, results = write_into_stacks(self.body, count)
        body = jax.jit(lambda *xs: program(*xs), inline=True)  # One trace serves both calls.
        # With one zero for all, XLA would fill one stack and copy it, which takes twice as long.
        zeros = jnp.zeros(len(self.body.outputs) - count)
        zeros, carries = jax.lax.optimization_barrier((zeros, carries))
        direct = {i: self._allocate(i, x, zeros[i]) for i, x in results.items()}
        # XLA can tell ahead of time where a counter points, but not where a stack of indices does.
        first = jnp.int32(self.length - 1 if self.reverse else 0)
        types: list[Any] = []

        def probe() -> None:
            slices = (x[0] for x in stacks)
            types.extend(
                map(jax.typeof, body(*constants, *carries, *slices, first, *direct.values()))
            )

        jax.eval_shape(probe)
        if not types[count:] or not all(map(_is_plain, types[count:])):
            return super().__call__(*args)
        written = [
            direct[i] if i in direct else self._allocate(i, x, zeros[i])
            for i, x in enumerate(types[count:])
        ]

        entering = self.body.inputs[self.constant_count : self.first_stack]
        saved = {
            i: entering.index(x) for i, x in enumerate(self.body.outputs[count:]) if x in entering
        }

        def step(state: Any, slices: Any) -> Any:
            index, carries, written = state[0], list(state[1]), list(state[2])
            for i, j in saved.items():  # Saved first, a carry can be overwritten with no copy.
                pair = write_slice(written[i], carries[j], index), carries[j]
                written[i], carries[j] = jax.lax.optimization_barrier(pair)
            outputs = body(*constants, *carries, *slices, index, *(written[i] for i in direct))
            for i, x in enumerate(outputs[count:]):
                if i not in saved:
                    written[i] = x if i in direct else write_slice(written[i], x, index)
            return (index + (-1 if self.reverse else 1), tuple(outputs[:count]), written), None

        (_, carries, written), _ = jax.lax.scan(
            step, (first, carries, written), stacks, self.length, self.reverse, self.unroll
        )
        return [*carries, *written]

    def _allocate(self, position: int, like: Any, zero: jax.Array) -> jax.Array:
        shape, layout = (self.length, *like.shape), dict(enumerate(self.layouts)).get(position)
        if layout is None:
            return jnp.full(shape, zero, like.dtype)
        dims = zip(shape, dims_of(layout, len(shape)), strict=True)
        own = tuple(size // self.axes.size(names) for size, names in dims)
        return jax.shard_map(
            lambda: jax.lax.empty(own, like.dtype),
            mesh=self.axes.mesh,
            in_specs=(),
            out_specs=layout,
        )()


def _is_plain(kind: Any) -> bool:
    """Random keys and arrays in host memory are left to the scan."""
    is_number = jnp.issubdtype(kind.dtype, jnp.number) or kind.dtype == jnp.bool_
    return is_number and kind.memory_space == jax.memory.Space.Device
