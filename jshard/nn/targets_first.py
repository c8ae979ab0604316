"""Each device's positions with its targets first, so that a head can stop when those run out."""

import dataclasses
import math

import jax
import jax.numpy as jnp

# Each chunk reads and writes the head's gradient, which a matmul of this many tokens just hides.
_LEAST_TOKENS, _MOST_CHUNKS = 2048, 16


@dataclasses.dataclass(frozen=True)
class TargetsFirst:
    """A device holds one of `shards` parts of the batch, and one of `pieces` of each sequence."""

    shards: int
    pieces: int
    chunks: int
    order: jax.Array  # shards, pieces, positions

    @classmethod
    def of(cls, weights: jax.Array, shards: int, pieces: int, chunks: int) -> "TargetsFirst":
        chunks = max(chunks, min(_MOST_CHUNKS, weights.size // shards // _LEAST_TOKENS))
        order = jnp.argsort(_by_device(weights == 0, shards, pieces), stable=True)
        return cls(shards, pieces, min(chunks, order.shape[-1]), order)

    def split(self, array: jax.Array) -> jax.Array:
        """From `[batch, seq, ...]` to `[chunks, shards, positions, ...]`."""
        own, rest = _by_device(array, self.shards, self.pieces), array.shape[2:]
        spare = -own.shape[2] % self.chunks
        own = jnp.pad(
            _permuted(own, self.order), [(0, 0), (0, 0), (0, spare), *[(0, 0)] * len(rest)]
        )
        own = jnp.moveaxis(own.reshape(self.shards, self.pieces, self.chunks, -1, *rest), 2, 0)
        return own.reshape(self.chunks, self.shards, -1, *rest)

    def joined(self, chunks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """The way back, for one number at each position."""
        own = jnp.moveaxis(chunks.reshape(self.chunks, self.shards, self.pieces, -1), 0, 2)
        own = jax.lax.collapse(own, 2)[..., : self.order.shape[-1]]
        own = _permuted(own, jnp.argsort(self.order))
        rows = math.prod(shape) // shape[-1] // self.shards
        return own.reshape(self.shards, self.pieces, rows, -1).swapaxes(1, 2).reshape(shape)


def _by_device(array: jax.Array, shards: int, pieces: int) -> jax.Array:
    rest = array.shape[2:]
    parts = array.reshape(shards, len(array) // shards, pieces, -1, *rest).swapaxes(1, 2)
    return parts.reshape(shards, pieces, -1, *rest)


def _permuted(own: jax.Array, order: jax.Array) -> jax.Array:
    def permute(x: jax.Array, order: jax.Array) -> jax.Array:
        return x.at[order].get(unique_indices=True, mode="promise_in_bounds")

    return jax.vmap(jax.vmap(permute))(own, order)
