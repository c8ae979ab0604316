"""Gemma 3: Llama with a norm on both sides of each sublayer, and local and global attention."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard.models.families.llama.model import (
    Attention,
    Block,
    Llama,
    LlamaConfig,
    SwiGLU,
    rotation_of,
)
from jshard.models.layers.mixers import Mixing, SoftmaxAttention
from jshard.models.layers.projections import add
from jshard.models.layers.sequence_chunks import by_token


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaConfig(LlamaConfig):
    model_type: str = "gemma3_text"
    local_rope_theta: float = 10_000.0  # of the layers that have a window, which are not scaled
    query_scalar: float = 256.0  # Attention's scores are divided by its root, not by head_dim's.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.local_rope_theta > 0 and self.query_scalar > 0):
            raise jshard.ShardingError(
                "The local layers' rope_theta, and query_pre_attn_scalar, must be positive."
            )


@by_token
class OffsetNorm(nnx.Module):
    """RMSNorm whose scale is stored less 1."""

    def __init__(self, width: int, *, epsilon: float, rngs: nnx.Rngs) -> None:
        self.scale, self.epsilon = nnx.Param(jnp.zeros(width)), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.epsilon)
        return (wide * (1 + self.scale[...].astype(wide.dtype))).astype(x.dtype)


@by_token
class GemmaAttention(Attention):
    norm_type = OffsetNorm

    def __init__(self, c: GemmaConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.query_scale = (c.head_dim / c.query_scalar) ** 0.5

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        """`cos` and `sin` hold the global layers' rotation, and then the local ones'."""
        assert isinstance(mixing.mixer, SoftmaxAttention)
        kind = 0 if mixing.mixer.window is None else 1

        def scaled(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return mixing(q * self.query_scale, k, v)

        return super().__call__(x, cos[kind], sin[kind], mixing._replace(run=scaled))


@by_token
class GeGLU(SwiGLU):
    activation = staticmethod(jax.nn.gelu)


@by_token
class GemmaBlock(Block):
    norm_type, attention_type, mlp_type = OffsetNorm, GemmaAttention, GeGLU

    def __init__(self, c: GemmaConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.attn_out_norm = OffsetNorm(c.width, epsilon=c.norm_eps, rngs=rngs)
        self.mlp_out_norm = OffsetNorm(c.width, epsilon=c.norm_eps, rngs=rngs)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        x = add(x, self.attn_out_norm(self.attn(self.attn_norm(x), cos, sin, mixing)))
        return add(x, self.mlp_out_norm(self.mlp(self.mlp_norm(x))))


class Gemma(Llama):
    block_type = GemmaBlock

    def start(self, tokens: jax.Array) -> jax.Array:
        return super().start(tokens) * self.config.width**0.5

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        c = self.config
        local = dataclasses.replace(c, rope_theta=c.local_rope_theta, rope_scaling=None)
        cos, sin = zip(rotation_of(c, positions), rotation_of(local, positions), strict=True)
        return jnp.stack(cos), jnp.stack(sin)
