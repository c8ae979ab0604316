"""Phi-3 to 4: Llama with fused tensors, that may rotate only a part of each head, by LongRoPE."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jshard
from jshard.models.families.llama import llama_like
from jshard.models.families.llama.model import Block, Llama, LlamaConfig
from jshard.models.family import Settings, Tensor, require
from jshard.models.layers.config import Config
from jshard.models.layers.linear import drop
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.projections import add
from jshard.models.layers.sequence_chunks import by_token
from jshard.utils.errors import require_count

_ORIGINAL_CONTEXT, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"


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
    long_rope: LongRope | None = None
    residual_dropout: float = 0.0  # of each addition to the residual stream

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_scaling:
            raise jshard.ShardingError("Phi-3 has no rope_scaling but long_rope.")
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

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, ...]:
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


def _respell(settings: Settings) -> Settings:
    """Llama's reader gets plain RoPE, and `_read` the rest."""
    outer = {name: settings[name] for name in ("rope_theta", _SHARE)}
    rope = outer | (settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    plain = {"rope_scaling": {"rope_theta": rope["rope_theta"]}, _SHARE: None}
    return {**settings, **plain, "rope": rope}


def _read(settings: Settings) -> dict[str, Any]:
    rope = {"rope_type": settings["rope"].get("type", "default"), **settings["rope"]}
    fields = {"window": settings.get("sliding_window"), "rotary_share": float(rope[_SHARE])}
    fields["residual_dropout"] = float(settings.get("resid_pdrop") or 0)
    if require(rope, "rope_type", "default", "longrope", "su", "yarn") == "default":
        return fields  # To Phi-3, the other three are all names of LongRoPE.
    require_count(_ORIGINAL_CONTEXT, original := settings[_ORIGINAL_CONTEXT])
    stretch = rope.get("factor") or settings["max_position_embeddings"] / original
    scale = rope.get("attention_factor")
    if scale is None:
        scale = math.sqrt(1 + math.log(max(1, stretch), original))
    short, long = (tuple(map(float, rope[f"{name}_factor"])) for name in ("short", "long"))
    return {**fields, "long_rope": LongRope(short, long, original, float(scale))}


def _write(c: PhiConfig) -> dict[str, Any]:
    settings = {
        "sliding_window": c.window,
        "resid_pdrop": c.residual_dropout,
    }
    if not (rope := c.long_rope):
        return settings
    scaling = {
        "type": "longrope",
        "short_factor": list(rope.short_factors),
        "long_factor": list(rope.long_factors),
        "attention_factor": rope.attention_factor,
    }
    return {**settings, "rope_scaling": scaling, _ORIGINAL_CONTEXT: rope.original_context}


def _fused(c: PhiConfig) -> dict[str, Tensor]:
    def parts(module: str, name: str, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        """Each weight is a run of the stored tensor's rows."""
        found, start, shape = {}, 0, (sum(sizes.values()), c.width)
        for weight, size in sizes.items():
            found[f"layers/*/{module}/{weight}/kernel"] = rows_of(name, shape, start, size)
            start += size
        return found

    def rows_of(name: str, shape: tuple[int, int], start: int, size: int) -> Tensor:
        return Tensor(f"model.layers.{{}}.{name}.weight", shape, lambda x: x[start:][:size].T)

    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    return {
        **parts("attn", "self_attn.qkv_proj", {"q": q, "k": kv, "v": kv}),
        **parts("mlp", "mlp.gate_up_proj", {"gate": c.mlp_width, "up": c.mlp_width}),
    }


PHI3 = llama_like(
    "phi3",
    "Phi3ForCausalLM",
    config=PhiConfig,
    model=Phi,
    defaults={
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32_000,
        "rope_theta": 10_000,
        _ORIGINAL_CONTEXT: 4096,
        _SHARE: 1.0,
    },
    respell=_respell,
    read=_read,
    write=_write,
    tensors=_fused,
)
