"""Ministral 3: Mistral whose queries grow with their position."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jshard.models.families.llama import LlamaConfig, llama_like
from jshard.models.families.llama.checkpoint import stated_rope, write_scaling
from jshard.models.families.llama.model import Attention, Block, Llama, rotate
from jshard.models.family import Settings, require
from jshard.models.layers.sequence_chunks import by_token


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ministral3Config(LlamaConfig):
    query_growth: float = 0.0  # Llama 4's: queries grow with the log of the periods behind them.
    query_period: int = 16_384


@by_token
class GrowingAttention(Attention):
    def attend(self, qkv: list[jax.Array], cos: Any, sin: Any, mixing: Any) -> jax.Array:
        q, k, v = qkv
        return mixing(rotate(q, cos[0], sin[0]), rotate(k, cos[1], sin[1]), v)


@by_token
class Ministral3Block(Block):
    attention_type = GrowingAttention


class Ministral3(Llama):
    block_type = Ministral3Block

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The queries', which scales them too, and then the keys'."""
        periods = positions[..., None, None] // self.config.query_period
        growth = 1 + self.config.query_growth * jnp.log1p(periods)
        return tuple(jnp.stack([growth * x, x]) for x in super().rotation(positions))


def _read(settings: Settings) -> dict[str, Any]:
    require(settings, "layer_types", None)
    rope = stated_rope(settings)
    period = rope.get("original_max_position_embeddings", settings["max_position_embeddings"])
    return {
        "window": settings.get("sliding_window"),
        "query_growth": rope["llama_4_scaling_beta"],
        "query_period": period,
    }


def _write(c: Ministral3Config) -> dict[str, Any]:
    own = {
        "llama_4_scaling_beta": c.query_growth,
        "original_max_position_embeddings": c.query_period,
    }
    rope = {"rope_type": "default", "rope_theta": c.rope_theta, **own, **(write_scaling(c) or {})}
    return {"sliding_window": c.window, "rope_parameters": rope, "rope_scaling": ...}


MINISTRAL3 = llama_like(
    "ministral3",
    "Ministral3ForCausalLM",
    config=Ministral3Config,
    model=Ministral3,
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "attention_factor": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    read=_read,
    write=_write,
)
