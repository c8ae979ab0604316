"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import Any

from jshard.models.families.mixture.model import MixtureConfig
from jshard.models.families.mixture.relatives import (
    mixture_like,
    read_routing,
    tensors,
    write_routing,
)
from jshard.models.family import Settings, require


def _read(settings: Settings) -> dict[str, Any]:
    require(settings, "router_jitter_noise", 0.0)
    require(settings, "layer_types", None)
    return {
        **read_routing(settings, usual_experts=8),
        "expert_width": settings["intermediate_size"],
        "window": settings.get("sliding_window"),
    }


def _preset(width: int, expert_width: int, **fields: Any) -> MixtureConfig:
    widths = {"width": width, "mlp_width": expert_width, "expert_width": expert_width}
    shared = {"model_type": "mixtral", "experts": 8, "top_k": 2, "rope_theta": 1e6}
    return MixtureConfig(**{"balancing": 0.02, **shared, **widths, **fields})


MIXTRAL = mixture_like(
    "mixtral",
    "MixtralForCausalLM",
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    },
    read=_read,
    write=lambda c: {
        **write_routing(c),
        "intermediate_size": c.expert_width,
        "sliding_window": c.window,
    },
    tensors=lambda config: tensors(config, "block_sparse_moe", ("w1", "w3", "w2")),
    presets={
        "mixtral-tiny": _preset(
            128, 128, vocabulary=256, layers=2, heads=8, kv_heads=2, head_dim=16, context=512
        ),
        "mixtral-8x7b": _preset(
            4096,
            14_336,
            vocabulary=32_000,
            layers=32,
            heads=32,
            kv_heads=8,
            head_dim=128,
            context=32_768,
        ),
    },
)
