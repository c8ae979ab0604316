"""Cross-entropy that only reduces over the vocabulary, so that split logits are never gathered."""

import jax
import jax.numpy as jnp


def cross_entropy(
    logits: jax.Array, targets: jax.Array, vocabulary: int, axis: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each position's loss, and its gradient by the logits, both in float32 or wider.

    Logits past `vocabulary` are padding, and a target out there gives NaN. Inside a `shard_map`,
    `axis` is the one that splits the logits.
    """
    ids = jnp.arange(logits.shape[-1])
    wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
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
    gradient = jnp.exp(shifted - jnp.log(total)[..., None]) - is_target
    return jnp.where((targets >= 0) & (targets < vocabulary), losses, jnp.nan), gradient
