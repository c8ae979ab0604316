"""From logits to the next token."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jshard import ShardingError
from jshard.models.generation.settings import Penalties
from jshard.utils.errors import require_count

NOT_FINITE = -1  # in place of a token


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """A filter that is off is None. The numbers can change with no new compilation."""

    temperature: float | None = None  # None is greedy.
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    penalties: Penalties | None = None

    def pick(self, logits: jax.Array, made: jax.Array, numbers: jax.Array) -> jax.Array:
        """Each row's next token. Its draw depends on its text's number, and how many that has."""
        logits = logits.astype(jnp.float32)
        is_finite = jnp.isfinite(logits.max(axis=-1))
        if self.temperature is None:
            return jnp.where(is_finite, logits.argmax(axis=-1), NOT_FINITE)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(self.seed), made)
        keys = jax.vmap(jax.random.fold_in)(keys, numbers)
        scaled = (logits - logits.max(axis=-1, keepdims=True)) / self.temperature
        return jnp.where(is_finite, jax.vmap(self._draw)(keys, scaled), NOT_FINITE)

    def _draw(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        if self.top_k is not None or self.top_p is not None:
            ranked = jnp.sort(logits, descending=True)
            is_kept = jnp.arange(len(logits)) < (len(logits) if self.top_k is None else self.top_k)
            if self.top_p is not None:
                shares = jax.nn.softmax(ranked, where=is_kept)
                is_kept &= jnp.cumsum(shares) - shares < self.top_p
            logits = jnp.where(logits >= ranked.min(where=is_kept, initial=0), logits, -jnp.inf)
        return jax.random.categorical(key, logits)


def make_sampling(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int,
    penalties: Penalties | None = None,
) -> Sampling:
    """A filter with no temperature samples at 1, and a temperature of 0 is greedy."""
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ShardingError(f"temperature={temperature} must be 0, for greedy, or above.")
    if top_k is not None:
        require_count("top_k", top_k)
    if top_p is not None and not 0 < top_p <= 1:
        raise ShardingError(f"top_p={top_p} must be above 0 and at most 1.")
    if not isinstance(seed, int) or not 0 <= seed < 2**31:
        raise ShardingError(f"seed={seed!r} must be a whole number from 0 to {2**31 - 1}.")
    if temperature is None:
        temperature = 0 if top_k is None and top_p is None else 1
    if temperature < 1e-30:  # which float32 would divide by as zero
        return Sampling(penalties=penalties)
    top_p = None if top_p in (None, 1) else max(float(top_p), 1e-30)
    return Sampling(float(temperature), top_k and min(top_k, 2**31 - 1), top_p, seed, penalties)
