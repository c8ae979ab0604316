"""Several texts in one row, which begin with the same tokens and hold those only once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.nn.token_gather import take_tokens


class Branches(NamedTuple):
    """Whatever treats each token alone runs on the row. Only a mixer sees the texts whole."""

    places: jax.Array  # `[batch, texts, length]`: where each text's tokens are in its row
    first: jax.Array  # `[batch, seq]`: where each token first is among those, flattened
    is_text: jax.Array  # `[batch, seq]`: whether it is in any

    @classmethod
    def of(cls, places: jax.Array, seq: int) -> "Branches":
        """In `places`, -1 pads a text on the right."""
        flat, count = jax.lax.collapse(places, 1), places[0].size

        def first(own: jax.Array) -> jax.Array:
            return jnp.full(seq, count).at[own].min(jnp.arange(count), mode="drop")

        found = jax.vmap(first)(jnp.where(flat < 0, seq, flat))
        # Padding reads different tokens, so that its gradients do not all queue for one.
        filler = jnp.arange(places.shape[2]) % seq
        return cls(jnp.where(places < 0, filler, places), found % count, found < count)

    @property
    def positions(self) -> jax.Array:
        return self.first % self.places.shape[2]

    def previous(self, x: jax.Array) -> jax.Array:
        """For each token, `x` at the one before it in its text."""
        return _in_row(x[:, None], _in_row(self.places, jnp.maximum(self.first - 1, 0)))

    def mix(self, mixer: Callable[..., jax.Array], *arrays: jax.Array, **options: Any) -> jax.Array:
        texts = [jax.lax.collapse(take_tokens(x[:, None], self.places), 0, 2) for x in arrays]
        # Padding comes after all that it could harm.
        mixed = mixer(*texts, **options | {"documents": None})
        return _in_row(mixed.reshape(*self.places.shape, *mixed.shape[2:]), self.first)


def by_text(x: jax.Array, places: jax.Array) -> jax.Array:
    """From a number for each token of a row to `[batch, texts, length]`, with 0 for padding."""
    return jnp.where(places < 0, 0, take_tokens(x[:, None], jnp.maximum(places, 0)))


def _in_row(texts: jax.Array, places: jax.Array) -> jax.Array:
    return take_tokens(texts, places[:, None])[:, 0]
