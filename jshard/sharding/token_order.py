"""The order in which a collective lays tokens out.

An all-gather by sequence delivers `[device, batch, seq / devices]`, and a reduce-scatter wants the
same. With several examples on a device, XLA transposes the whole residual stream on each side.
A matmul treats every token alike, so it can work in that order, and then only its other side,
which tensor parallelism has made narrow, is rearranged, inside the kernel next to it.
"""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class TokenOrder:
    batch_shards: int
    sequence_shards: int  # of the gathered array
    devices: int  # that the collective joins

    def to_travel(self, x: jax.Array, dim: int = 0) -> jax.Array:
        """`dim` is the batch, and the sequence follows it."""
        examples = x.shape[dim] // self.batch_shards
        return self._swap(x, dim, examples, self.devices)

    def from_travel(self, x: jax.Array, dim: int = 0) -> jax.Array:
        examples = x.shape[dim] // self.batch_shards
        return self._swap(x, dim, self.devices, examples)

    def _swap(self, x: jax.Array, dim: int, outer: int, inner: int) -> jax.Array:
        """A device's `[batch, seq]`, from `[outer, inner, rest]` to `[inner, outer, rest]`."""
        before, (batch, length), after = x.shape[:dim], x.shape[dim : dim + 2], x.shape[dim + 2 :]
        shards = self.batch_shards, self.sequence_shards
        local = batch // shards[0], length // shards[1]
        y = x.reshape(*before, shards[0], local[0], shards[1], local[1], *after)
        y = y.swapaxes(dim + 1, dim + 2).reshape(*before, *shards, outer, inner, -1, *after)
        y = y.swapaxes(dim + 2, dim + 3).reshape(*before, *shards, *local, *after)
        return y.swapaxes(dim + 1, dim + 2).reshape(x.shape)
