"""Allocate the stacks that a loop writes, with no zeros or at the last moment.

A scan fills its own stacks with zeros, which takes time, and XLA may do that long before the loop.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.ir.batch_dims import BatchDims
from jshard.ir.program import Loop, Program, Value
from jshard.sharding.axes import Axes
from jshard.sharding.specs import dims_of, spec_of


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
        constants, stacks = args[: self.constant_count], args[self.first_stack :]
        carries, count = args[self.constant_count : self.first_stack], self.carry_count
        body = jax.jit(lambda *xs: self.body(*xs), inline=True)  # One trace serves both calls.
        types: list[Any] = []

        def probe() -> None:
            types.extend(map(jax.typeof, body(*constants, *carries, *(x[0] for x in stacks))))

        jax.eval_shape(probe)
        if not types[count:] or not all(map(_is_plain, types[count:])):
            return super().__call__(*args)
        zero, carries = jax.lax.optimization_barrier((jnp.zeros(()), carries))
        layouts = dict(enumerate(self.layouts))
        written = [self._allocate(x, layouts.get(i), zero) for i, x in enumerate(types[count:])]

        entering = self.body.inputs[self.constant_count : self.first_stack]
        saved = {
            i: entering.index(x) for i, x in enumerate(self.body.outputs[count:]) if x in entering
        }

        def step(state: Any, slices: Any) -> Any:
            (carries, written), (index, *slices) = map(list, state), slices
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            for i, j in saved.items():  # Saved first, a carry can be overwritten with no copy.
                pair = write(written[i], carries[j]), carries[j]
                written[i], carries[j] = jax.lax.optimization_barrier(pair)
            results = body(*constants, *carries, *slices)
            for i, x in enumerate(results[count:]):
                written[i] = written[i] if i in saved else write(written[i], x)
            return (tuple(results[:count]), written), None

        indices = jnp.arange(self.length, dtype=jnp.uint32)
        (carries, written), _ = jax.lax.scan(
            step, (carries, written), (indices, *stacks), reverse=self.reverse, unroll=self.unroll
        )
        return [*carries, *written]

    def _allocate(self, like: Any, layout: PartitionSpec | None, zero: jax.Array) -> jax.Array:
        shape = self.length, *like.shape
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
    """Random keys, and arrays in host memory or inside a `shard_map`, are left to the scan."""
    is_number = jnp.issubdtype(kind.dtype, jnp.number) or kind.dtype == jnp.bool_
    is_here = kind.memory_space == jax.memory.Space.Device
    return is_number and is_here and not jax.sharding.get_abstract_mesh().manual_axes
