"""An embedding lookup that leaves a split table where it is."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_jvp
def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """The rows of `table` at `tokens`, which must be in range.

    Where the vocabulary is split, each device looks up the rows that it has and the results are
    added; the table itself does not move.
    """
    if tokens.size == 1:  # XLA makes one lookup a slice, and for that it would gather the table.
        return embed(table, jnp.pad(tokens.ravel(), (0, 1)))[0].reshape(*tokens.shape, -1)
    return jnp.take(table, tokens, axis=0, mode="clip")


@embed.defjvp
def _embed_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # A common token's many gradients are summed in float32, where bfloat16 would stop counting.
    table, tokens = primals
    wide = tangents[0].astype(jnp.promote_types(table.dtype, jnp.float32))
    return embed(table, tokens), jnp.take(wide, tokens, axis=0, mode="clip").astype(table.dtype)
