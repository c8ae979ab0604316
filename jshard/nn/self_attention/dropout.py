"""Causal attention with dropout on its weights, which JAX's fused kernel does not offer."""

import jax
import jax.numpy as jnp

from jshard.nn.self_attention.kernels import attention_weights

_QUERIES = 256  # at a time, so that memory is linear in the length


def dropped_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    key: jax.Array,
    rate: float,
    documents: jax.Array | None = None,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """The arguments are those of `jshard.nn.attention`."""
    length, wide = q.shape[1], jnp.promote_types(q.dtype, jnp.float32)
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scale, size = scale or q.shape[-1] ** -0.5, min(_QUERIES, length)
    sinks = None if sinks is None else sinks[:, None, None]

    @jax.checkpoint
    def attend(start: jax.Array) -> jax.Array:
        own = jnp.minimum(start + jnp.arange(size), length - 1)
        age = own[:, None] - jnp.arange(length)
        is_seen = (age >= 0) & (age < (window or length))
        if documents is not None:
            is_seen &= documents[:, None, own, None] == documents[:, None, None, :]
        scores = jnp.einsum("bqhd,bkhd->bhqk", q[:, own], k, preferred_element_type=wide)
        weights = attention_weights(scores * scale, is_seen, soft_cap, sinks)
        is_dropped = jax.random.bernoulli(jax.random.fold_in(key, start), rate, weights.shape)
        weights = jnp.where(is_dropped, 0, weights / (1 - rate)).astype(v.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    blocks = jax.lax.map(attend, jnp.arange(0, length, size))
    return jax.lax.collapse(blocks.swapaxes(0, 1), 1, 3)[:, :length]
