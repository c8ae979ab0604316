"""The router: which experts each token goes to, and the losses that keep it in order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Routing(NamedTuple):
    """What a router did, as sums over each example's tokens.

    The methods add up every leading dimension. So to cover several layers, as transformers does,
    stack their routings: `jax.tree.map(lambda *xs: jnp.stack(xs, 1), *routings)`.
    """

    choices: jax.Array  # [batch, experts]: how many tokens chose each expert
    probabilities: jax.Array  # [batch, experts]
    log_z_squared: jax.Array  # [batch]: the square of the log-sum-exp of each token's logits
    tokens: jax.Array  # [batch]

    def balancing_loss(self) -> jax.Array:
        """The Switch Transformer's, which is `top_k` when the routing is even."""
        shares, means = (self._mean(x) for x in (self.choices, self.probabilities))
        return len(shares) * jnp.sum(shares * means)

    def z_loss(self) -> jax.Array:
        """ST-MoE's, which keeps the router's logits small."""
        return self._mean(self.log_z_squared)

    def _mean(self, x: jax.Array) -> jax.Array:
        return x.sum(tuple(range(self.tokens.ndim))) / jnp.maximum(self.tokens.sum(), 1)


def route(
    x: jax.Array, router: jax.Array, mask: jax.Array, top_k: int, normalize: bool
) -> tuple[jax.Array, jax.Array, Routing]:
    """Each token's experts and their weights, `[batch, seq, top_k]`, in float32 or wider.

    A token outside `mask` gets the number after the last expert's, which stands for none.
    """
    wide, count = jnp.result_type(x, router, jnp.float32), router.shape[1]
    logits = jnp.matmul(x.astype(wide), router.astype(wide), precision="highest")
    probabilities = jax.nn.softmax(logits)
    chosen = _largest(jax.lax.stop_gradient(logits), top_k)
    # Unlike a lookup's, this gradient is no scatter, and its layout follows the tokens'.
    is_chosen = chosen[..., None] == jnp.arange(count)
    weights = jnp.where(is_chosen, probabilities[..., None, :], 0).sum(-1)
    if normalize:
        weights /= weights.sum(-1, keepdims=True)
    routing = Routing(
        choices=(is_chosen.any(-2) & mask[..., None]).sum(1, dtype=wide),
        probabilities=jnp.where(mask[..., None], probabilities, 0).sum(1),
        log_z_squared=jnp.where(mask, jax.nn.logsumexp(logits, -1) ** 2, 0).sum(1),
        tokens=mask.sum(1, dtype=wide),
    )
    return jnp.where(mask[..., None], chosen, count), weights, routing


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """The first among equals, on every backend. XLA would gather the batch for `lax.top_k`."""
    numbers = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return jax.lax.sort((-logits, numbers), num_keys=1)[1][..., :count]


def within_capacity(chosen: jax.Array, count: int, limit: int) -> jax.Array:
    """`chosen`, where each expert takes only the first `limit` tokens of each example."""
    is_chosen = chosen[..., None] == jnp.arange(count)
    so_far = jnp.cumsum(is_chosen.any(-2), axis=1, dtype=jnp.int32)
    return jnp.where((is_chosen & (so_far[..., None, :] <= limit)).any(-1), chosen, count)
