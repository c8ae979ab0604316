"""Qwen2-MoE and Qwen3-MoE: many small experts, in all layers or in some."""

from typing import Any

from jshard import ShardingError
from jshard.models.families.llama import layer_types
from jshard.models.families.llama.checkpoint import read_biases
from jshard.models.families.mixture.model import MixtureConfig
from jshard.models.families.mixture.relatives import (
    mixture_like,
    read_routing,
    tensors,
    write_routing,
)
from jshard.models.family import BOOLEANS, Settings, require
from jshard.utils.errors import require_count

DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
}


def read_experts(settings: Settings, usual_experts: int) -> dict[str, Any]:
    require_count("moe_intermediate_size", settings["moe_intermediate_size"])
    layers, named = layer_types.every_layer(settings), settings.get("mlp_only_layers") or ()
    is_sparse = layer_types.every_nth(settings, "decoder_sparse_step")
    dense = tuple(i for i in layers if not is_sparse(i) or i in named)
    if len(dense) == len(layers):
        raise ShardingError("mlp_only_layers and decoder_sparse_step leave no layer with experts")
    return {
        **read_routing(settings, usual_experts),
        "expert_width": settings["moe_intermediate_size"],
        "normalize": bool(require(settings, "norm_topk_prob", *BOOLEANS)),
        "dense_layers": dense,
    }


def read_shared_expert(settings: Settings) -> dict[str, Any]:
    require_count(
        "shared_expert_intermediate_size", width := settings["shared_expert_intermediate_size"]
    )
    return {"shared_width": width, "shared_gate": True}


def write_experts(c: MixtureConfig) -> dict[str, Any]:
    return {
        **write_routing(c),
        **({"shared_expert_intermediate_size": c.shared_width} if c.shared_width else {}),
        "moe_intermediate_size": c.expert_width,
        "norm_topk_prob": c.normalize,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(c.dense_layers),
    }


def _read_second(settings: Settings) -> dict[str, Any]:
    def is_full(layer: int) -> bool:
        return layer % 2 == 1 or layer >= settings["max_window_layers"]

    return {
        **read_experts(settings, usual_experts=60),
        **read_shared_expert(settings),
        **layer_types.read_switched_windows(settings, is_full),
        "qkv_bias": bool(settings.get("qkv_bias", True)),
    }


def _read_third(settings: Settings) -> dict[str, Any]:
    return {
        **read_experts(settings, usual_experts=128),
        **read_biases(settings),
        "window": settings["sliding_window"] if settings["use_sliding_window"] else None,
        "qk_norm": True,
    }


def _write_third(c: MixtureConfig) -> dict[str, Any]:
    window = {"use_sliding_window": c.window is not None, "sliding_window": c.window}
    return {**write_experts(c), **window, "attention_bias": c.qkv_bias}


QWEN2_MOE = mixture_like(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    defaults={
        **DEFAULTS,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_window_layers": 28,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_experts_per_tok": 4,
    },
    read=_read_second,
    write=lambda c: {
        **write_experts(c),
        **layer_types.write_switched_windows(c),
        "qkv_bias": c.qkv_bias,
    },
    tensors=tensors,
)
QWEN3_MOE = mixture_like(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        **DEFAULTS,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
    },
    read=_read_third,
    write=_write_third,
    tensors=tensors,
    presets={
        "qwen3-30b-a3b": MixtureConfig(
            model_type="qwen3_moe",
            vocabulary=151_936,
            width=2048,
            layers=48,
            heads=32,
            kv_heads=4,
            head_dim=128,
            mlp_width=6144,
            context=40_960,
            norm_eps=1e-6,
            rope_theta=1e6,
            qk_norm=True,
            experts=128,
            top_k=8,
            expert_width=768,
            balancing=0.001,
        )
    },
)
