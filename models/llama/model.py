"""Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jshard
from jshard.errors import require_count
from jshard.models.decoder import Attend, Config, Decoder, Reading
from jshard.models.projections import add, dense, narrow, widen


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's: slow rotations are stretched by `factor`, and fast ones are left alone."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    kv_heads: int
    head_dim: int
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("kv_heads", self.kv_heads)
        require_count("head_dim", self.head_dim)
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise jshard.ShardingError(
                f"kv_heads={self.kv_heads} must divide heads={self.heads}, and "
                f"head_dim={self.head_dim} must be even."
            )


def rope_frequencies(config: LlamaConfig) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = frequencies * scaling.original_context / (2 * math.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequencies *= kept + (1 - kept) / scaling.factor
    return frequencies.astype(np.float32)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turn each pair (i, i + head_dim / 2) of `[batch, seq, heads, head_dim]` by its angle."""
    # A flip fuses into one elementwise kernel each way, which a split and a concatenation do not.
    pairs = x.reshape(*x.shape[:-1], 2, -1).astype(jnp.promote_types(x.dtype, jnp.float32))
    turned = pairs * cos[..., None, :] + jnp.flip(pairs, -2) * jnp.stack([-sin, sin], axis=-2)
    return turned.astype(x.dtype).reshape(x.shape)


class Attention(nnx.Module):
    def __init__(self, c: LlamaConfig, rngs: nnx.Rngs) -> None:
        self.q = dense(c.width, (c.heads, c.head_dim), rngs)
        self.k = dense(c.width, (c.kv_heads, c.head_dim), rngs)
        self.v = dense(c.width, (c.kv_heads, c.head_dim), rngs)
        self.o = dense((c.heads, c.head_dim), c.width, rngs, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, attend: Attend) -> jax.Array:
        q, k, v = widen(x, self.q, self.k, self.v)
        return narrow(attend(rotate(q, cos, sin), rotate(k, cos, sin), v), self.o)


class SwiGLU(nnx.Module):
    def __init__(self, c: LlamaConfig, rngs: nnx.Rngs) -> None:
        self.gate = dense(c.width, c.mlp_width, rngs)
        self.up = dense(c.width, c.mlp_width, rngs)
        self.down = dense(c.mlp_width, c.width, rngs, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = widen(x, self.gate, self.up)
        return narrow(jshard.constrain(jax.nn.silu(gate) * up, "mlp"), self.down)


class Block(nnx.Module):
    def __init__(self, c: LlamaConfig, rngs: nnx.Rngs) -> None:
        self.attn_norm = nnx.RMSNorm(c.width, epsilon=c.norm_eps, rngs=rngs)
        self.attn = Attention(c, rngs)
        self.mlp_norm = nnx.RMSNorm(c.width, epsilon=c.norm_eps, rngs=rngs)
        self.mlp = SwiGLU(c, rngs)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, attend: Attend) -> jax.Array:
        x = add(x, self.attn(self.attn_norm(x), cos, sin, attend))
        return add(x, self.mlp(self.mlp_norm(x)))


class Llama(Decoder):
    def __init__(self, config: LlamaConfig, rngs: nnx.Rngs, *, scan: bool = False) -> None:
        super().__init__(config, Block, rngs, scan)
        self.norm = nnx.RMSNorm(config.width, epsilon=config.norm_eps, rngs=rngs)

    def features(self, tokens: jax.Array, key: jax.Array | None, reading: Reading) -> jax.Array:
        angles = reading.positions_of(tokens)[..., None, None] * rope_frequencies(self.config)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        x = jshard.constrain(self.embed_tokens(tokens), "residual")
        x = self.run_blocks(lambda block, x, attend: block(x, cos, sin, attend), x, reading)
        return jshard.constrain(self.norm(x), "residual")
