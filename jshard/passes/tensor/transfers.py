"""An activation's collectives over a tensor axis: the all-gather, and the sum of partial sums."""

import dataclasses
import math

import jax

from jshard.ir.program import Send, Value
from jshard.sharding.axes import Axes
from jshard.sharding.token_order import TokenOrder
from jshard.utils.partition_specs import Dims, spec_of


@dataclasses.dataclass(frozen=True)
class Transfer:
    axes: Axes
    names: tuple[str, ...]
    whole: Dims  # the layout without `names`
    dim: int | None  # which they split, if any
    bytes: int  # of the whole array, on one device
    order: TokenOrder | None  # of the whole array's tokens, if it is not the usual one

    @classmethod
    def between(
        cls, axes: Axes, array: Value, layout: Dims, names: tuple[str, ...]
    ) -> "Transfer | None":
        """None unless `names` are absent from `layout`, or split one dimension last and evenly."""
        dim = next((i for i, own in enumerate(layout) if own[-len(names) :] == names), None)
        whole = tuple(own[: -len(names)] if i == dim else own for i, own in enumerate(layout))
        is_even = all(
            size % axes.size(own) == 0 for size, own in zip(array.shape, layout, strict=True)
        )
        if not is_even or any(name in own for own in whole for name in names):
            return None
        local = [size // axes.size(own) for size, own in zip(array.shape, whole, strict=True)]
        order = None
        if dim == 1 and local[0] > 1:
            order = TokenOrder(axes.size(whole[0]), axes.size(whole[1]), axes.size(names))
        return cls(axes, names, whole, dim, math.prod(local) * array.itemsize, order)

    @property
    def devices(self) -> int:
        return self.axes.size(self.names)

    @property
    def gathering(self) -> Send:
        return Send("all-gather", self.names, self.bytes)

    @property
    def summing(self) -> Send:
        kind = "all-reduce" if self.dim is None else "reduce-scatter"
        return Send(kind, self.names, self.bytes)

    @property
    def _split(self) -> Dims:
        return tuple(own + self.names * (i == self.dim) for i, own in enumerate(self.whole))

    def gather(self, x: jax.Array) -> jax.Array:
        def on_shard(x: jax.Array) -> jax.Array:
            dim = 0 if self.order else self.dim
            assert dim is not None
            whole = jax.lax.all_gather(x, self.names, axis=dim, tiled=True, to="invarying")
            return (
                whole.reshape(len(x), self.devices * x.shape[1], *x.shape[2:])
                if self.order
                else whole
            )

        before, after = spec_of(self._split), spec_of(self.whole)
        return jax.shard_map(on_shard, mesh=self.axes.mesh, in_specs=before, out_specs=after)(x)

    def add_up(self, partials: jax.Array) -> jax.Array:
        """`partials` has a leading dimension of one partial sum for each device."""

        def on_shard(x: jax.Array) -> jax.Array:
            if self.dim is None:
                return jax.lax.psum(x[0], self.names)
            if self.order:
                x = x.reshape(self.devices, x.shape[1], x.shape[2] // self.devices, *x.shape[3:])
                return jax.lax.psum_scatter(x, self.names)
            return jax.lax.psum_scatter(x[0], self.names, scatter_dimension=self.dim, tiled=True)

        before, after = spec_of([self.names, *self.whole]), spec_of(self._split)
        mesh = self.axes.mesh
        return jax.shard_map(on_shard, mesh=mesh, in_specs=before, out_specs=after)(partials)
