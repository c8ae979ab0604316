"""Qwen3-MoE: Qwen3 with many small experts, in all its layers or in some."""

from typing import Any

from jshard import ShardingError
from jshard.models.families.mixture.model import MixtureConfig
from jshard.models.families.mixture.relatives import (
    mixture_like,
    read_routing,
    tensors,
    write_routing,
)
from jshard.models.family import BOOLEANS, Settings, require
from jshard.models.layers.decoder import MAX_LAYERS
from jshard.utils.errors import require_count


def _read(settings: Settings) -> dict[str, Any]:
    count, step = settings["num_hidden_layers"], settings.get("decoder_sparse_step", 1)
    require_count("num_hidden_layers", count)
    require_count("decoder_sparse_step", step)
    require_count("moe_intermediate_size", settings["moe_intermediate_size"])
    named = settings.get("mlp_only_layers") or ()
    dense = tuple(i for i in range(min(count, MAX_LAYERS)) if i in named or (i + 1) % step)
    if len(dense) == count:
        raise ShardingError("mlp_only_layers and decoder_sparse_step leave no layer with experts")
    bias = bool(settings.get("attention_bias"))
    return {
        **read_routing(settings, usual_experts=128),
        "expert_width": settings["moe_intermediate_size"],
        "normalize": bool(require(settings, "norm_topk_prob", *BOOLEANS)),
        "dense_layers": dense,
        "window": settings["sliding_window"] if settings.get("use_sliding_window") else None,
        "qk_norm": True,
        "qkv_bias": bias,
        "out_bias": bias,
    }


def _write(c: MixtureConfig) -> dict[str, Any]:
    return {
        **write_routing(c),
        "moe_intermediate_size": c.expert_width,
        "norm_topk_prob": c.normalize,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(c.dense_layers),
        "use_sliding_window": c.window is not None,
        "sliding_window": c.window,
        "attention_bias": c.qkv_bias,
    }


QWEN3_MOE = mixture_like(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
    },
    read=_read,
    write=_write,
    tensors=lambda config: tensors(config, "mlp", ("gate_proj", "up_proj", "down_proj")),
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
