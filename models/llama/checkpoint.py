"""Llama as Hugging Face stores it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jshard.models.family import Tensor, require
from jshard.models.llama.model import LlamaConfig, RopeScaling


def read_config(settings: Mapping[str, Any]) -> LlamaConfig:
    require(settings, "hidden_act", "silu", "swish")
    require(settings, "attention_bias", False)
    require(settings, "mlp_bias", False)
    # transformers 5 holds in rope_parameters what 4 had in rope_theta and rope_scaling.
    rope = {**settings, **(settings.get("rope_scaling") or settings.get("rope_parameters") or {})}
    require(rope, "partial_rotary_factor", 1.0, None)
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    return LlamaConfig(
        vocabulary=settings["vocab_size"],
        width=width,
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or width // heads,
        mlp_width=settings["intermediate_size"],
        context=settings.get("max_position_embeddings", 2048),
        tied=settings.get("tie_word_embeddings", False),
        norm_eps=float(settings.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope.get("rope_theta", 10_000)),
        rope_scaling=_read_scaling(rope),
    )


def _read_scaling(rope: Mapping[str, Any]) -> RopeScaling | None:
    kind = require(
        {"rope_type": rope.get("type", "default"), **rope}, "rope_type", "default", "llama3"
    )
    if kind == "default":
        return None
    return RopeScaling(
        rope["factor"],
        rope["low_freq_factor"],
        rope["high_freq_factor"],
        rope["original_max_position_embeddings"],
    )


def tensors(c: LlamaConfig) -> dict[str, Tensor]:
    def linear(name: str, inputs: int, *outputs: int) -> Tensor:
        return Tensor(f"{name}.weight", (math.prod(outputs), inputs), np.transpose)

    attn, mlp = "model.layers.{}.self_attn", "model.layers.{}.mlp"
    return {
        "embed/embedding": Tensor("model.embed_tokens.weight", (c.vocabulary, c.width)),
        "layers/*/attn_norm/scale": Tensor("model.layers.{}.input_layernorm.weight", (c.width,)),
        "layers/*/attn/q/kernel": linear(f"{attn}.q_proj", c.width, c.heads, c.head_dim),
        "layers/*/attn/k/kernel": linear(f"{attn}.k_proj", c.width, c.kv_heads, c.head_dim),
        "layers/*/attn/v/kernel": linear(f"{attn}.v_proj", c.width, c.kv_heads, c.head_dim),
        "layers/*/attn/o/kernel": linear(f"{attn}.o_proj", c.heads * c.head_dim, c.width),
        "layers/*/mlp_norm/scale": Tensor(
            "model.layers.{}.post_attention_layernorm.weight", (c.width,)
        ),
        "layers/*/mlp/gate/kernel": linear(f"{mlp}.gate_proj", c.width, c.mlp_width),
        "layers/*/mlp/up/kernel": linear(f"{mlp}.up_proj", c.width, c.mlp_width),
        "layers/*/mlp/down/kernel": linear(f"{mlp}.down_proj", c.mlp_width, c.width),
        "norm/scale": Tensor("model.norm.weight", (c.width,)),
        "lm_head/kernel": linear("lm_head", c.width, c.vocabulary),
    }
