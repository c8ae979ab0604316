"""Mistral: Llama with attention over a sliding window."""

from typing import Any

from jshard.models.families.llama import LlamaConfig, llama_like
from jshard.models.family import Settings, require


def _read(settings: Settings) -> dict[str, Any]:
    require(settings, "layer_types", None)  # transformers takes such a config for Ministral's.
    return {"window": settings["sliding_window"]}


MISTRAL = llama_like(
    "mistral",
    "MistralForCausalLM",
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    read=_read,
    write=lambda config: {"sliding_window": config.window},
    presets={
        "mistral-7b": LlamaConfig(
            model_type="mistral",
            vocabulary=32_000,
            width=4096,
            layers=32,
            heads=32,
            kv_heads=8,
            head_dim=128,
            mlp_width=14_336,
            context=32_768,
            window=4096,
        )
    },
)
