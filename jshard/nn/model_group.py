"""The devices of one model axis, and the collectives between them.

Between two collectives an array has a dimension with one entry for each device, just ahead of its
features. A matmul batched over that dimension is local. It stays outside the `shard_map`, where
ZeRO can hide a gather behind it and split its gradient's sum, and FP8 can quantize it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jshard.nn.logits import Losses, cross_entropy
from jshard.sharding.axes import Axes
from jshard.sharding.token_order import TokenOrder
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import dims_of, spec_of


@dataclasses.dataclass(frozen=True)
class Group:
    axes: Axes
    axis: str

    @classmethod
    def of(cls, axes: Axes) -> "Group | None":
        """None if there is nothing to split over."""
        return cls(axes, axes.tensor_group) if axes.tensor_group else None

    @property
    def size(self) -> int:
        return self.axes.size([self.axis])

    def token_order(self, tokens: tuple[int, ...], sequence_parallel: bool) -> TokenOrder | None:
        """That in which `[batch, seq, ...]` travels, or None if it is the usual one."""
        if not sequence_parallel or len(tokens) < 2 or tokens[1] % self.size:
            return None
        shards = [self.axes.size(names) for names in dims_of(self.spec(tokens, None), 2)]
        return TokenOrder(shards[0], shards[1], self.size) if tokens[0] > shards[0] else None

    def spread(self, x: jax.Array, *, sequence_parallel: bool, as_sent: bool = False) -> jax.Array:
        """`[batch, seq, width]`, whole or split by sequence -> `[batch, seq, device, width]`.

        Going back, the copies' gradients are all-reduced, or reduce-scattered. With `as_sent`, the
        tokens stay in `token_order`.
        """

        def copy(x: jax.Array) -> jax.Array:
            if as_sent:
                whole = jax.lax.all_gather(x, self.axis)
                return whole.reshape(len(x), -1, *x.shape[2:-1], 1, x.shape[-1])
            if sequence_parallel:
                return jax.lax.all_gather(x, self.axis, axis=1, tiled=True)[..., None, :]
            return jax.lax.pcast(x, self.axis, to="varying")[..., None, :]

        before = self._stream(x.shape, sequence_parallel)
        return self._on_shards(copy, before, self.spec(x.shape[:-1], x.ndim - 1))(x)

    def add_up(
        self, partials: jax.Array, *, sequence_parallel: bool, as_sent: bool = False
    ) -> jax.Array:
        """`[batch, seq, device, width]` -> `[batch, seq, width]`, whole or split by sequence.

        Going back, the gradient is copied, or all-gathered. With `as_sent`, the tokens of
        `partials` are in `token_order`.
        """

        def total(x: jax.Array) -> jax.Array:
            if as_sent:
                parts = x.reshape(self.size, len(x), -1, *x.shape[2:-2], x.shape[-1])
                return jax.lax.psum_scatter(parts, self.axis)
            if sequence_parallel:
                return jax.lax.psum_scatter(
                    x.squeeze(-2), self.axis, scatter_dimension=1, tiled=True
                )
            return jax.lax.psum(x.squeeze(-2), self.axis)

        after = self._stream((*partials.shape[:-2], partials.shape[-1]), sequence_parallel)
        before = self.spec(partials.shape[:-2], partials.ndim - 2)
        return self._on_shards(total, before, after)(partials)

    def cross_entropy(
        self, logits: jax.Array, targets: jax.Array, vocabulary: int, **terms: Any
    ) -> Losses:
        """Logits split by vocabulary -> whole losses, and their gradients split as the logits."""
        self.require_even("the logits", logits.shape, -1)
        split, whole = self.spec(targets.shape, targets.ndim), self.spec(targets.shape, None)
        return self._on_shards(
            lambda x, y: cross_entropy(x, y, vocabulary, self.axis, **terms),
            (split, whole),
            Losses(whole, whole, split, whole),  # type: ignore[arg-type]
        )(logits, targets)

    def parts(self, name: str, x: jax.Array, dim: int) -> jax.Array:
        """`x`, split along `dim`, with a dimension of devices ahead of what is left of that."""
        self.require_even(name, x.shape, dim)
        return x.reshape(*x.shape[:dim], self.size, -1, *x.shape[dim + 1 :])

    def constrain(self, x: jax.Array, dim: int) -> jax.Array:
        """An activation stays split along `dim`, so that the compiler has nothing to decide."""
        return self.axes.constrain(x, self.spec(x.shape[:dim], dim))

    def spec(self, tokens: tuple[int, ...], dim: int | None) -> PartitionSpec:
        """`tokens`, as `[batch, seq]`, over their axes if those divide; `dim` over the group."""
        axes = self.axes
        dims = [axes.batch_for(tokens[0])]
        if len(tokens) > 1:
            divides = tokens[1] % (axes.sequence_shards * self.size) == 0
            dims.append(axes.sequence if divides else ())
        if dim is not None:
            dims += [()] * (dim + 1 - len(dims))
            dims[dim] += (self.axis,)
        return spec_of(dims)

    def require_even(self, name: str, shape: tuple[int, ...], dim: int) -> None:
        if spare := shape[dim] % self.size:
            raise ShardingError(
                f"Cannot split {name}, of shape {shape}, over {self.axes.describe([self.axis])}: "
                f"{shape[dim]} % {self.size} = {spare}. Pad that dimension, or change the mesh."
            )

    def _stream(self, shape: tuple[int, ...], sequence_parallel: bool) -> PartitionSpec:
        if not sequence_parallel:
            return self.spec(shape[:-1], None)
        if len(shape) < 3:
            raise ShardingError(f"sequence_parallel needs [batch, seq, width], and not {shape}.")
        self.require_even("the sequence", shape, 1)
        return self.spec(shape[:-1], 1)

    def _on_shards(self, function: Callable[..., Any], before: Any, after: Any) -> Any:
        return jax.shard_map(function, mesh=self.axes.mesh, in_specs=before, out_specs=after)
