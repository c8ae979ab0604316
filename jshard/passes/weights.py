"""One weight's collectives: the gather that fetches it, and the sum that returns its gradient."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.ir.program import Send
from jshard.passes.quantizing import FORWARD, quantize
from jshard.sharding.axes import Axes
from jshard.sharding.plan import Plan
from jshard.sharding.specs import one_layer, shard_size
from jshard.utils.partition_specs import axes_in, dims_of, spec_of
from jshard.utils.trees import bytes_of

# Below this a collective is all latency, so such arrays travel together, once a step.
_SMALL_BYTES = 2**18


@dataclasses.dataclass(frozen=True)
class Weight:
    path: str
    shape: tuple[int, ...]
    stored: PartitionSpec
    used: PartitionSpec
    dtype: Any  # in the computation
    reduce_dtype: Any
    is_gathered: bool
    is_freed: bool
    is_small: bool
    is_stack: bool
    fp8: bool
    axes: Axes
    # Its largest magnitude, or each layer's, if it travels in FP8.
    largest: jax.Array | None = dataclasses.field(default=None, compare=False)

    @property
    def summed(self) -> tuple[str, ...]:
        """The axes over which its gradient is a partial sum. An expert's tokens all come to it."""
        return tuple(name for name in self.axes.gradient if name not in axes_in(self.used))

    @property
    def is_worth_hiding(self) -> bool:
        """Whether its gradient's sum is a collective of its own."""
        return not self.is_small and self.axes.size(self.summed) > 1

    @property
    def layer(self) -> "Weight | None":
        """One slice of the leading dimension, if every device holds a part of each."""
        if not self.shape or self.axes.size(dims_of(self.stored)[0]) > 1:
            return None
        stored, used = one_layer(self.stored), one_layer(self.used)
        return dataclasses.replace(
            self, shape=self.shape[1:], stored=stored, used=used, is_stack=False
        )

    @property
    def partial_spec(self) -> PartitionSpec:
        """The layout of a gradient that has a leading dimension of one partial sum a shard."""
        return spec_of([self.summed, *dims_of(self.used)])

    @property
    def gathering(self) -> Send:
        names = tuple(x for x in axes_in(self.stored) if x not in axes_in(self.used))
        size = shard_size(self.shape, self.used, self.axes)
        size = bytes_of(size, self.dtype) if self.largest is None else size
        return Send("all-gather", names, size, "weight", self.path)

    @property
    def hops(self) -> list[Send | None]:
        """What `scatter` and `finish` send."""
        size = shard_size(self.shape, self.used, self.axes) * self.reduce_dtype.itemsize
        first = tuple(name for name, _ in self._scatters)
        second = dims_of(self._scattered_spec)[0]
        hops = [
            ("reduce-scatter", first, size) if first else ("all-reduce", self.summed, size),
            ("all-reduce", second, size / self.axes.size(first)),
        ]
        return [Send(*x, "gradient", self.path) if self.axes.wide(x[1]) else None for x in hops]

    def gather(self, master: jax.Array) -> jax.Array:
        """stored -> used. With no constraint on the cast shard, XLA gathers in float32."""
        with jax.named_scope(f"gather[{self.path}]"):
            cast = master if master.dtype == self.dtype else master.astype(self.dtype)
            if self.largest is not None:
                cast = quantize(cast, self.largest, FORWARD)
            return self.axes.constrain(self.axes.constrain(cast, self.stored), self.used)

    def reduce(self, partial: jax.Array) -> jax.Array:
        """partial -> stored."""
        return self.finish(self.scatter(partial))

    def scatter(self, partial: jax.Array) -> jax.Array:
        """The sum's first hop, and the one that shrinks it: a reduce-scatter, if ZeRO splits it."""

        def first_hop(partials: jax.Array) -> jax.Array:
            total = partials[0].astype(self.reduce_dtype)
            for i, group in itertools.groupby(self._scatters, key=lambda scatter: scatter[1]):
                names = tuple(name for name, _ in group)
                total = jax.lax.psum_scatter(total, names, scatter_dimension=i, tiled=True)
            return (total if self._scatters else jax.lax.psum(total, self.summed))[None]

        return self._on_shards(first_hop, self.partial_spec, self._scattered_spec, partial)

    def finish(self, scattered: jax.Array) -> jax.Array:
        """The second hop: an all-reduce of each shard over the replicas that hold it."""
        spec = self._scattered_spec
        names = dims_of(spec)[0]
        if self.axes.size(names) == 1:
            return self.store(scattered[0], is_unsummed=False)
        total = self._on_shards(
            lambda x: jax.lax.psum(x[0], names), spec, one_layer(spec), scattered
        )
        return self.store(total, is_unsummed=False)

    @property
    def _scatters(self) -> list[tuple[str, int]]:
        dims = enumerate(dims_of(self.stored))
        return [(name, i) for i, names in dims for name in names if name in self.summed]

    @property
    def _scattered_spec(self) -> PartitionSpec:
        dims = list(dims_of(self.used))
        for name, i in self._scatters:
            dims[i] += (name,)
        unsummed = [name for name in self.summed if name not in axes_in(self.stored)]
        return spec_of([unsummed if self._scatters else (), *dims])

    def _on_shards(
        self,
        function: Callable[..., Any],
        before: PartitionSpec,
        after: PartitionSpec,
        x: jax.Array,
    ) -> jax.Array:
        with jax.named_scope(f"reduce[{self.path}]"):
            return jax.shard_map(function, mesh=self.axes.mesh, in_specs=before, out_specs=after)(x)

    def store(self, gradient: jax.Array, is_unsummed: bool = True) -> jax.Array:
        """A whole gradient -> stored, by whichever collective the partitioner picks."""
        with jax.named_scope(f"reduce[{self.path}]"):
            if self.axes.can_misplace_rows and is_unsummed:  # ZeRO's layout must not spread back.
                gradient = self.axes.constrain(gradient, self.used)
            return self.axes.constrain(gradient, self.stored)


def _reduce_dtype(own: Any, asked: Any) -> Any:
    if asked is None:
        return own
    # A real dtype would drop the imaginary part, and there is no narrower complex one.
    return jnp.promote_types(own, asked) if jnp.issubdtype(own, jnp.complexfloating) else asked


def weights_of(plan: Plan) -> list[Weight]:
    """A Weight for each leaf of the plan."""
    sizes = [p.layer_size * plan.compute_dtype_of(p).itemsize for p in plan.placements]
    # In a model of nothing but small matrices, those are still what ZeRO is for.
    small = min(_SMALL_BYTES, math.ceil(max(sizes, default=0) / 16))
    return [
        Weight(
            path=p.path,
            shape=p.shape,
            stored=p.stored,
            used=p.used,
            dtype=plan.compute_dtype_of(p),
            reduce_dtype=_reduce_dtype(plan.compute_dtype_of(p), plan.reduce_dtype),
            is_gathered=plan.is_fetched(p),
            is_freed=plan.is_freed(p),
            is_small=size < small,
            is_stack=p.stacked,
            fp8=p.fp8,
            axes=plan.axes,
        )
        for p, size in zip(plan.placements, sizes, strict=True)
    ]
