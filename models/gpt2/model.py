"""GPT-2: learned positions, LayerNorm, multi-head attention and a GELU MLP."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard import ops
from jshard.models.decoder import Config, Decoder, add, dense, normal, normalize

Carry = tuple[jax.Array, jax.Array | None]  # the residual stream, and dropout's key


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    tied: bool = True
    exact_gelu: bool = False
    dropout: float = 0.0  # of the embeddings, and of each addition to the residual stream

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise jshard.ShardingError(f"heads={self.heads} must divide width={self.width}.")
        if not 0 <= self.dropout < 1:
            raise jshard.ShardingError(f"dropout={self.dropout} must be at least 0 and below 1.")

    def check_length(self, length: int) -> None:
        if length > self.context:
            raise jshard.ShardingError(
                f"A sequence of {length} tokens is longer than this model's {self.context} "
                f"positions. Use at most {self.context}."
            )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


def layer_norm(c: GPT2Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(c.width, epsilon=c.norm_eps, use_fast_variance=False, rngs=rngs)


def drop(x: jax.Array, key: jax.Array | None, rate: float) -> Carry:
    if key is None or rate == 0:
        return x, key
    key, now = jax.random.split(key)
    return jnp.where(jax.random.bernoulli(now, rate, x.shape), 0, x / (1 - rate)), key


class Attention(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        heads = (c.heads, c.head_dim)
        self.q = dense(c.width, heads, rngs, bias=True)
        self.k = dense(c.width, heads, rngs, bias=True)
        self.v = dense(c.width, heads, rngs, bias=True)
        self.o = dense(heads, c.width, rngs, bias=True, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.o(ops.causal_attention(self.q(x), self.k(x), self.v(x)))


class MLP(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.exact_gelu = c.exact_gelu
        self.up = dense(c.width, c.mlp_width, rngs, bias=True)
        self.down = dense(c.mlp_width, c.width, rngs, bias=True, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.nn.gelu(self.up(x), approximate=not self.exact_gelu)
        return self.down(jshard.constrain(x, "mlp"))


class Block(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.dropout = c.dropout
        self.attn_norm = layer_norm(c, rngs)
        self.attn = Attention(c, rngs)
        self.mlp_norm = layer_norm(c, rngs)
        self.mlp = MLP(c, rngs)

    def __call__(self, x: jax.Array, key: jax.Array | None) -> Carry:
        update, key = drop(self.attn(normalize(self.attn_norm, x)), key, self.dropout)
        x = add(x, update)
        update, key = drop(self.mlp(normalize(self.mlp_norm, x)), key, self.dropout)
        return add(x, update), key


class GPT2(Decoder):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs, *, scan: bool = False) -> None:
        super().__init__(config, Block, rngs, scan)
        self.positions = nnx.Embed(config.context, config.width, embedding_init=normal(), rngs=rngs)
        self.norm = layer_norm(config, rngs)

    def features(self, tokens: jax.Array, key: jax.Array | None) -> jax.Array:
        length = tokens.shape[1]
        self.config.check_length(length)
        x = self.embed_tokens(tokens) + self.positions.embedding[:length]
        key = key if self.config.dropout else None
        carry = drop(jshard.constrain(x, "residual"), key, self.config.dropout)
        x, _ = jshard.run_layers(
            lambda block, carry: block(*carry), self.layers, carry, independent_rows=key is None
        )
        return normalize(self.norm, x)
