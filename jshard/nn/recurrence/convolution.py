"""The short causal convolution that comes before linear attention."""

import jax
import jax.numpy as jnp

from jshard.utils.current_mesh import on_auto_axes
from jshard.utils.errors import ShardingError


@on_auto_axes
def short_convolution(
    x: jax.Array, taps: jax.Array, *, documents: jax.Array | None = None
) -> jax.Array:
    """Each channel as a weighted sum of its last few values. The last tap weights the token's own.

    On the `context` axis, a device gets only those few tokens from its neighbour.

    Args:
      x: `[batch, seq, *channels]`, or without `batch` for one example.
      taps: `[count, *channels]`.
      documents: integers of shape `[batch, seq]`. Nothing is read across a change of number.
    """
    x, taps = jnp.asarray(x), jnp.asarray(taps)
    dim = x.ndim - taps.ndim  # of the sequence
    if dim not in (0, 1) or x.shape[dim + 1 :] != taps.shape[1:] or 0 in (*x.shape, *taps.shape):
        raise ShardingError(
            f"short_convolution got x {x.shape} and taps {taps.shape}. They must be "
            "[batch, seq, *channels] and [count, *channels], and not empty."
        )
    check_documents(documents, x.shape[: dim + 1])
    wide, is_within = jnp.result_type(x, taps, jnp.float32), jnp.ones(x.shape[: dim + 1], bool)
    total = x.astype(wide) * taps[-1]
    for lag in range(1, min(len(taps), x.shape[dim])):
        earlier = delayed(x, lag, dim).astype(wide)
        if documents is not None:
            is_within &= delayed(jnp.asarray(documents), lag, dim) == documents
            earlier = jnp.where(jnp.expand_dims(is_within, range(dim + 1, x.ndim)), earlier, 0)
        total += earlier * taps[-1 - lag]
    return total.astype(x.dtype)


def delayed(x: jax.Array, lag: int, dim: int = 1) -> jax.Array:
    widths = [(lag, -lag, 0) if i == dim else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)


def check_documents(documents: jax.Array | None, tokens: tuple[int, ...]) -> None:
    if documents is not None and jnp.shape(documents) != tokens:
        raise ShardingError(
            f"documents must number the tokens {tokens}, but has {jnp.shape(documents)}."
        )
