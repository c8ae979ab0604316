"""Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jshard
from jshard.models.families.llama.rope_scaling import RopeScaling, Yarn
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder, Reading
from jshard.models.layers.linear import dense
from jshard.models.layers.mixers import Mixer, Mixing, SoftmaxAttention
from jshard.models.layers.projections import add, narrow, widen
from jshard.models.layers.sequence_chunks import by_token, in_chunks
from jshard.utils.errors import require_count, require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    model_type: str = "llama"
    kv_heads: int
    head_dim: int
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | Yarn | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # how many tokens one sees, itself included
    full_layers: tuple[int, ...] = ()  # those that see past the window
    pad_token: int | None = None  # whose lookups, as in transformers, give the table no gradient
    rotary_share: float = 1.0  # of each head's dimensions
    local_rope_theta: float | None = None  # if layers with a window have their own, unstretched
    unrotated_layers: tuple[int, ...] = ()  # those with no rotary positions
    attention_scale: float | None = None  # of the scores, if not head_dim ** -0.5
    attention_cap: float | None = None  # their soft cap

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("kv_heads", self.kv_heads)
        require_count("head_dim", self.head_dim)
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise jshard.ShardingError(
                f"kv_heads={self.kv_heads} must divide heads={self.heads}, and "
                f"head_dim={self.head_dim} must be even."
            )
        if self.window is not None:
            require_count("window", self.window)
        if not self.rope_theta > 0 or (self.rope_scaling and not self.rope_scaling.factor > 0):
            raise jshard.ShardingError("rope_theta, and a RoPE scaling's factor, must be positive.")
        for name in ("local_rope_theta", "attention_scale", "attention_cap"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise jshard.ShardingError(
                f"partial_rotary_factor={self.rotary_share} must leave an even number of the "
                f"head's {self.head_dim} dimensions."
            )

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share)

    def extended_to(self, context: int) -> "LlamaConfig":
        factor, scaling = context / self.context, self.rope_scaling
        if isinstance(scaling, Yarn):
            scaling = scaling.extended(self.context, context)
        elif scaling:
            scaling = dataclasses.replace(scaling, factor=scaling.factor * factor)
        return dataclasses.replace(
            self, context=context, rope_scaling=scaling or Yarn(factor, self.context)
        )

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_layers else self.window

    def mixer_of(self, layer: int) -> Mixer:
        window = self.window_of(layer)
        rotation = 1 if window and self.local_rope_theta else 0
        return SoftmaxAttention(
            window,
            self.attention_dropout,
            self.attention_scale,
            self.attention_cap,
            rotation=None if layer in self.unrotated_layers else rotation,
        )

    def mixing_flops(self, layer: int, seq: int) -> int:
        return 12 * self.heads * self.head_dim * min(seq, self.window_of(layer) or seq)

    @property
    def local_rope(self) -> "LlamaConfig":
        """With the positions of the layers that have a window."""
        assert self.local_rope_theta
        return dataclasses.replace(self, rope_theta=self.local_rope_theta, rope_scaling=None)


def rope_frequencies(config: LlamaConfig) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.rotary_dim, 2) / config.rotary_dim)
    if scaling := config.rope_scaling:
        frequencies = scaling.stretched(frequencies, config.rope_theta)
    return frequencies.astype(np.float32)


def rotation_of(config: LlamaConfig, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines for `rotate`."""
    angles = positions[..., None, None] * rope_frequencies(config)
    if config.rope_scaling and (amplitude := config.rope_scaling.amplitude) != 1:
        return amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, cos: Any, sin: Any) -> jax.Array:
    """Turn each pair (i, i + head_dim / 2) of `[batch, seq, heads, head_dim]` by its angle."""
    if cos is None:
        return x
    if (part := 2 * cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :part], cos, sin), x[..., part:]], axis=-1)
    # A flip fuses into one elementwise kernel each way, which a split and a concatenation do not.
    pairs = x.reshape(*x.shape[:-1], 2, -1).astype(jnp.promote_types(x.dtype, jnp.float32))
    turned = pairs * cos[..., None, :] + jnp.flip(pairs, -2) * jnp.stack([-sin, sin], axis=-2)
    return turned.astype(x.dtype).reshape(x.shape)


@by_token
class Attention(nnx.Module):
    norm_type: ClassVar[Any] = nnx.RMSNorm

    def __init__(self, c: LlamaConfig, rngs: nnx.Rngs) -> None:
        self.q = dense(c.width, (c.heads, c.head_dim), rngs, bias=c.qkv_bias)
        self.k = dense(c.width, (c.kv_heads, c.head_dim), rngs, bias=c.qkv_bias)
        self.v = dense(c.width, (c.kv_heads, c.head_dim), rngs, bias=c.qkv_bias)
        scale = (2 * c.layers) ** -0.5
        self.o = dense((c.heads, c.head_dim), c.width, rngs, bias=c.out_bias, scale=scale)
        self.is_normalized = c.qk_norm
        if c.qk_norm:
            self.q_norm = self.norm_type(c.head_dim, epsilon=c.norm_eps, rngs=rngs)
            self.k_norm = self.norm_type(c.head_dim, epsilon=c.norm_eps, rngs=rngs)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        return narrow(self.attend(widen(x, self.q, self.k, self.v), cos, sin, mixing), self.o)

    def attend(self, qkv: list[jax.Array], cos: Any, sin: Any, mixing: Any) -> jax.Array:
        q, k, v = qkv
        if self.is_normalized:
            q, k = self.q_norm(q), self.k_norm(k)
        return mixing(rotate(q, cos, sin), rotate(k, cos, sin), v)


@by_token
class SwiGLU(nnx.Module):
    activation: ClassVar[Any] = staticmethod(jax.nn.silu)

    def __init__(self, c: LlamaConfig, rngs: nnx.Rngs) -> None:
        self.hidden_width = c.mlp_width
        self.gate = dense(c.width, c.mlp_width, rngs, bias=c.mlp_bias)
        self.up = dense(c.width, c.mlp_width, rngs, bias=c.mlp_bias)
        self.down = dense(c.mlp_width, c.width, rngs, bias=c.mlp_bias, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        return in_chunks(self, x, self.hidden_width)

    def at_once(self, x: jax.Array) -> jax.Array:
        gate, up = widen(x, self.gate, self.up)
        return narrow(jshard.constrain(self.activation(gate) * up, "mlp"), self.down)


@by_token
class Block(nnx.Module):
    norm_type: ClassVar[Any] = nnx.RMSNorm
    attention_type: ClassVar[Any] = Attention
    mlp_type: ClassVar[Any] = SwiGLU

    def __init__(
        self, c: LlamaConfig, rngs: nnx.Rngs, attention_type: Any = None, mlp_type: Any = None
    ) -> None:
        self.attn_norm = self.norm_type(c.width, epsilon=c.norm_eps, rngs=rngs)
        self.attn = (attention_type or self.attention_type)(c, rngs)
        self.mlp_norm = self.norm_type(c.width, epsilon=c.norm_eps, rngs=rngs)
        self.mlp = (mlp_type or self.mlp_type)(c, rngs)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        x = self.attended(x, cos, sin, mixing)
        return add(x, self.mlp(self.mlp_norm(x)))

    def attended(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        return add(x, self.attn(self.attn_norm(x), cos, sin, mixing))


def own_rotation(mixing: Mixing, tables: Sequence[jax.Array]) -> tuple[Any, Any]:
    i = mixing.mixer.rotation
    return (None, None) if i is None else (tables[2 * i], tables[2 * i + 1])


class Llama(Decoder):
    block_type: ClassVar[Any] = Block

    def __init__(self, config: LlamaConfig, rngs: nnx.Rngs, *, scan: bool = False) -> None:
        super().__init__(config, self.block_type, rngs, scan)
        self.norm = self.block_type.norm_type(config.width, epsilon=config.norm_eps, rngs=rngs)

    def features(self, tokens: jax.Array, key: jax.Array | None, reading: Reading) -> jax.Array:
        def run(block: Block, x: Any, mixing: Mixing, *tables: jax.Array) -> Any:
            return block(x, *own_rotation(mixing, tables), mixing)

        tables = self.rotation(reading.positions_of(tokens))
        return self.finish(self.run_blocks(run, self.start(tokens), reading, tables))

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The cosines and the sines of each rotation that a mixer may name."""
        c = self.config
        local = rotation_of(c.local_rope, positions) if c.local_rope_theta else ()
        return *rotation_of(c, positions), *local

    def finish(self, x: Any) -> jax.Array:
        """What the head reads."""
        return jshard.constrain(self.norm(x), "residual")

    def start(self, tokens: jax.Array) -> Any:
        """What the first layer reads."""
        x = jshard.constrain(self.embed_tokens(tokens), "residual")
        if self.config.pad_token is None:
            return x
        return jnp.where(tokens[..., None] == self.config.pad_token, jax.lax.stop_gradient(x), x)
