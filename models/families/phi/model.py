"""Phi-3: Llama that may rotate only a part of each head, and may stretch that by LongRoPE."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jshard
from jshard.models.families.llama.model import Block, Llama, LlamaConfig
from jshard.models.layers.decoder import Config
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.projections import add, drop
from jshard.models.layers.sequence_chunks import by_token


@dataclasses.dataclass(frozen=True)
class LongRope:
    """Each rotation is slowed by its own factor: the long one, in a batch past the context."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int
    attention_factor: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhiConfig(LlamaConfig):
    model_type: str = "phi3"
    rotary_share: float = 1.0  # of each head's dimensions
    long_rope: LongRope | None = None
    residual_dropout: float = 0.0  # of each addition to the residual stream

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_scaling:
            raise jshard.ShardingError("Phi-3 has no rope_scaling but long_rope.")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise jshard.ShardingError(
                f"partial_rotary_factor={self.rotary_share} must leave an even number of the "
                f"head's {self.head_dim} dimensions."
            )
        rope = self.long_rope
        for factors in (rope.short_factors, rope.long_factors) if rope else ():
            if len(factors) != self.rotary_dim // 2 or not all(x > 0 for x in factors):
                raise jshard.ShardingError(
                    f"short_factor and long_factor must each be {self.rotary_dim // 2} positive "
                    "numbers."
                )

    def extended_to(self, context: int) -> LlamaConfig:
        raise jshard.ShardingError(
            "Phi-3's context is stretched by LongRoPE's searched factors. jshard cannot extend it."
        )

    @property
    def drops_in_layers(self) -> bool:
        return bool(self.dropouts)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share)

    @property
    def reads_every_token(self) -> bool:
        return self.long_rope is not None

    def stages_of_generation(self, length: int, count: int) -> list[tuple[Config, int]]:
        if not (rope := self.long_rope):
            return [(self, count)]
        short = min(max(0, rope.original_context + 1 - length), count)
        stages = (rope.short_factors, short), (rope.long_factors, count - short)
        fixed = ((dataclasses.replace(rope, short_factors=x, long_factors=x), n) for x, n in stages)
        return [(dataclasses.replace(self, long_rope=each), n) for each, n in fixed if n]


@by_token
class PhiBlock(Block):
    def __init__(self, c: PhiConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.dropout = c.residual_dropout

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        # Attention's dropout folds small numbers into the same key.
        key = None if mixing.key is None else jax.random.fold_in(mixing.key, 2**31)
        update, key = drop(self.attn(self.attn_norm(x), cos, sin, mixing), key, self.dropout)
        x = add(x, update)
        return add(x, drop(self.mlp(self.mlp_norm(x)), key, self.dropout)[0])


class Phi(Llama):
    block_type = PhiBlock

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        c, rope = self.config, self.config.long_rope
        frequencies = c.rope_theta ** -(np.arange(0, c.rotary_dim, 2) / c.rotary_dim)
        chosen, scale = jnp.asarray(frequencies, jnp.float32), 1.0
        if rope:
            short, long = (
                np.float32(frequencies / x) for x in (rope.short_factors, rope.long_factors)
            )
            chosen = jnp.where(positions.max() < rope.original_context, short, long)
            scale = rope.attention_factor
        angles = positions[..., None, None] * chosen
        return scale * jnp.cos(angles), scale * jnp.sin(angles)
