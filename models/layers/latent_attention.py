"""Multi-head latent attention (arXiv 2405.04434): keys and values made from one narrow vector."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard.models.layers.linear import dense, weight_of
from jshard.models.layers.mixers import Cache, Mixing, SoftmaxAttention, TokenCache
from jshard.models.layers.projections import narrow, widen
from jshard.models.layers.sequence_chunks import by_token

_NORM_EPS = 1e-6  # transformers', whatever the config says


@dataclasses.dataclass(frozen=True)
class LatentMixer(SoftmaxAttention):
    """Its arrays are q, k, v and what those two came from: the latent, with the rotated key.

    Only that is cached. A step moves `expansion`, the latent's matrix, onto its query and result.
    """

    def __call__(
        self, *arrays: jax.Array, documents: jax.Array | None, key: jax.Array | None, **weights: Any
    ) -> jax.Array:
        return super().__call__(*arrays[:3], documents=documents, key=key)

    def prefill(
        self, *arrays: jax.Array, lengths: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        out = self(*arrays, documents=None, key=None)
        return out, TokenCache.of(arrays[3:], lengths, self.window)

    def step(
        self, cache: Any, *arrays: jax.Array, positions: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        (q, _, v, latent), expansion = arrays, weights["expansion"]
        rank, unrotated = len(expansion), expansion.shape[2] - v.shape[3]
        to_keys, to_values = jnp.split(expansion.astype(q.dtype), [unrotated], -1)
        absorbed = jnp.einsum("bshd,rhd->bshr", q[..., :unrotated], to_keys)
        q = jnp.concatenate([absorbed, q[..., unrotated:]], -1)
        cache = cache.with_token([latent], positions)
        [latents] = cache.arrays
        mixed = self.attend_once(q, latents, latents, cache.seen_from(positions))
        return jnp.einsum("bshr,rhd->bshd", mixed[..., :rank], to_values), cache


@by_token
class LatentAttention(nnx.Module):
    def __init__(self, c: Any, rngs: nnx.Rngs) -> None:
        self.rank, self.unrotated = c.kv_rank, c.head_dim - c.rotary_dim
        self.is_interleaved = c.interleaved_rope
        if c.q_rank:
            self.q_down = dense(c.width, c.q_rank, rngs, bias=c.qkv_bias)
            self.q_norm = nnx.RMSNorm(c.q_rank, epsilon=_NORM_EPS, rngs=rngs)
        self.q = dense(c.q_rank or c.width, (c.heads, c.head_dim), rngs)
        self.kv_down = dense(c.width, c.kv_rank + c.rotary_dim, rngs, bias=c.qkv_bias)
        self.kv_norm = nnx.RMSNorm(c.kv_rank, epsilon=_NORM_EPS, rngs=rngs)
        self.kv = dense(c.kv_rank, (c.heads, self.unrotated + c.value_dim), rngs)
        scale = (2 * c.layers) ** -0.5
        self.o = dense((c.heads, c.value_dim), c.width, rngs, bias=c.out_bias, scale=scale)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        # Under tensor parallelism each device narrows its own tokens, so only latents are gathered.
        x = jshard.constrain(x, "residual")
        [q] = widen(self.q_norm(self.q_down(x)) if hasattr(self, "q_down") else x, self.q)
        latent, shared = jnp.split(jshard.constrain(self.kv_down(x), "residual"), [self.rank], -1)
        latent = self.kv_norm(latent)
        k, v = jnp.split(widen(latent, self.kv)[0], [self.unrotated], -1)
        shared = self._rotated(jshard.constrain(shared, "hidden")[:, :, None], cos, sin)
        q = jnp.concatenate(
            [q[..., : self.unrotated], self._rotated(q[..., self.unrotated :], cos, sin)], -1
        )
        k = jnp.concatenate([k, jnp.repeat(shared, k.shape[2], 2)], -1)
        cached = jnp.concatenate([latent[:, :, None], shared], -1)
        return narrow(mixing(q, k, v, cached, expansion=weight_of(self.kv)), self.o)

    def _rotated(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        """Its pairs are neighbours, or one from each half."""
        dim, shape = (-1, (-1, 2)) if self.is_interleaved else (-2, (2, -1))
        pairs = x.reshape(*x.shape[:-1], *shape).astype(jnp.promote_types(x.dtype, jnp.float32))
        turned = pairs * jnp.expand_dims(cos, dim) + jnp.flip(pairs, dim) * jnp.stack(
            [-sin, sin], dim
        )
        return turned.astype(x.dtype).reshape(x.shape)
