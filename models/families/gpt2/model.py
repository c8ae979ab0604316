"""GPT-2: learned positions, LayerNorm, multi-head attention and a GELU MLP."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard.models.layers.decoder import Config, Decoder, Reading
from jshard.models.layers.linear import dense, normal, weight_of
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.projections import add, drop, narrow, widen
from jshard.models.layers.sequence_chunks import by_token
from jshard.nn.embedding import embed

Carry = tuple[jax.Array, jax.Array | None]  # the residual stream, and dropout's key


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    model_type: str = "gpt2"
    tied: bool = True
    exact_gelu: bool = False
    dropout: float = 0.0  # of the embeddings, and of each addition to the residual stream
    embedding_dropout: float | None = None  # if theirs is another

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise jshard.ShardingError(f"heads={self.heads} must divide width={self.width}.")

    def check_length(self, length: int) -> None:
        if length > self.context:
            raise jshard.ShardingError(
                f"A sequence of {length} tokens is longer than this model's {self.context} "
                f"positions. Use at most {self.context}."
            )

    @property
    def embedding_rate(self) -> float:
        return self.dropout if self.embedding_dropout is None else self.embedding_dropout

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@by_token
class LayerNorm(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.epsilon = c.norm_eps
        self.scale = nnx.Param(nnx.initializers.ones(rngs.params(), (c.width,), jnp.float32))
        self.bias = nnx.Param(nnx.initializers.zeros(rngs.params(), (c.width,), jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x, self.scale[...])
        wide = x.astype(jnp.promote_types(dtype, jnp.float32))
        mean = wide.mean(-1, keepdims=True)
        if x.dtype.itemsize < 4:  # One pass over x, whose own rounding exceeds the cancellation.
            variance = jnp.maximum(0, jnp.square(wide).mean(-1, keepdims=True) - jnp.square(mean))
        else:
            variance = jnp.square(wide - mean).mean(-1, keepdims=True)
        normalized = (wide - mean) * jax.lax.rsqrt(variance + self.epsilon)
        return (normalized * self.scale[...] + self.bias[...]).astype(dtype)


@by_token
class Attention(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        heads = (c.heads, c.head_dim)
        self.q = dense(c.width, heads, rngs, bias=True)
        self.k = dense(c.width, heads, rngs, bias=True)
        self.v = dense(c.width, heads, rngs, bias=True)
        self.o = dense(heads, c.width, rngs, bias=True, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array, mixing: Mixing) -> jax.Array:
        return narrow(mixing(*widen(x, self.q, self.k, self.v)), self.o)


@by_token
class MLP(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.exact_gelu = c.exact_gelu
        self.up = dense(c.width, c.mlp_width, rngs, bias=True)
        self.down = dense(c.mlp_width, c.width, rngs, bias=True, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        # Left alone, XLA would keep the tanh too, though it is cheaper to compute than to read.
        x = jax.checkpoint(lambda x: jax.nn.gelu(x, not self.exact_gelu))(*widen(x, self.up))
        return narrow(jshard.constrain(x, "mlp"), self.down)


@by_token
class Block(nnx.Module):
    def __init__(self, c: GPT2Config, rngs: nnx.Rngs) -> None:
        self.dropout = c.dropout
        self.attn_norm = LayerNorm(c, rngs)
        self.attn = Attention(c, rngs)
        self.mlp_norm = LayerNorm(c, rngs)
        self.mlp = MLP(c, rngs)

    def __call__(self, x: jax.Array, key: jax.Array | None, mixing: Mixing) -> Carry:
        update, key = drop(self.attn(self.attn_norm(x), mixing), key, self.dropout)
        x = add(x, update)
        update, key = drop(self.mlp(self.mlp_norm(x)), key, self.dropout)
        return add(x, update), key


class GPT2(Decoder):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs, *, scan: bool = False) -> None:
        super().__init__(config, Block, rngs, scan)
        self.positions = nnx.Embed(config.context, config.width, embedding_init=normal(), rngs=rngs)
        self.norm = LayerNorm(config, rngs)

    def features(self, tokens: jax.Array, key: jax.Array | None, reading: Reading) -> jax.Array:
        self.config.check_length(tokens.shape[1])
        starts = jnp.zeros_like(tokens)
        if reading.documents is not None and reading.positions is None:
            starts = jnp.maximum(reading.documents, 0)
        # A lookup, not a slice: for a sum over rows, XLA would transpose the whole residual stream.
        table = weight_of(self.positions)
        x = self.embed_tokens(tokens) + embed(table, reading.positions_of(tokens) - starts)
        if reading.positions is not None and not reading.caches:
            is_known = (reading.positions >= 0) & (reading.positions < self.config.context)
            x = jnp.where(is_known[..., None], x, jnp.nan)
        x, key = drop(jshard.constrain(x, "residual"), key, self.config.embedding_rate)
        carry = x, key if self.config.dropout else None
        x, _ = self.run_blocks(lambda block, x, mixing: block(*x, mixing), carry, reading, ())
        return jshard.constrain(self.norm(x), "residual")
