"""Cross-entropy that only reduces over the vocabulary, so that split logits are never gathered."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Losses(NamedTuple):
    """In float32 or wider."""

    each: jax.Array  # position's loss, with its z-loss
    z: jax.Array  # that term alone
    gradient: jax.Array  # by the logits
    is_best: jax.Array  # whether the target is the first of the largest logits


def capped(x: jax.Array, soft_cap: float | None) -> jax.Array:
    return soft_cap * jnp.tanh(x / soft_cap) if soft_cap else x


def cross_entropy(
    logits: jax.Array,
    targets: jax.Array,
    vocabulary: int,
    axis: str | None = None,
    *,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
) -> Losses:
    """Each position's loss, and its gradient.

    Logits past `vocabulary` are padding, and a target out there gives NaN. Inside a `shard_map`,
    `axis` is the one that splits the logits.
    """
    ids = jnp.arange(logits.shape[-1])
    wide = real = capped(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), soft_cap)
    if axis:
        ids += jax.lax.axis_index(axis) * len(ids)
    if axis or vocabulary < len(ids):
        wide += jnp.where(ids < vocabulary, 0, -jnp.inf)  # A mask would be kept at full size.
    is_target = ids == targets[..., None]
    largest = jax.lax.stop_gradient(wide.max(axis=-1))
    largest = jax.lax.pmax(largest, axis) if axis else largest
    shifted = wide - largest[..., None]
    sums = jnp.exp(shifted).sum(axis=-1), jnp.where(is_target, wide, 0).sum(axis=-1)
    total, target_logit = jax.lax.psum(sums, axis) if axis else sums
    losses = jnp.log(total) + (largest - target_logit)
    # A second exponential is cheaper than keeping the first, which XLA would do in float32.
    gradient = jnp.exp(shifted - jnp.log(total)[..., None])
    z = jnp.zeros_like(losses)
    if z_loss:
        log_z = jnp.log(total) + largest
        z, gradient = z_loss * log_z**2, gradient * (1 + 2 * z_loss * log_z[..., None])
    gradient -= is_target
    if soft_cap:
        gradient *= 1 - (real / soft_cap) ** 2
    is_known = (targets >= 0) & (targets < vocabulary)
    best = jnp.where(wide == largest[..., None], ids, vocabulary).min(axis=-1)
    best = jax.lax.pmin(best, axis) if axis else best
    return Losses(jnp.where(is_known, losses + z, jnp.nan), z, gradient, best == targets)
