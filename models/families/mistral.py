"""Mistral and Ministral: Llama with a sliding window, in all layers or in some."""

from typing import Any

from jshard.models.families.llama import LlamaConfig, llama_like
from jshard.models.families.llama.layer_types import read_windows, write_windows
from jshard.models.family import Settings

_DEFAULTS = {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}


def _read(settings: Settings) -> dict[str, Any]:
    return read_windows(settings, lambda _: settings["sliding_window"] is None)


def _write(c: LlamaConfig) -> dict[str, Any]:
    """transformers takes any Mistral with layer_types for a Ministral."""
    return (write_windows(c) if c.full_layers else {}) | {"sliding_window": c.window}


MISTRAL = llama_like(
    "mistral",
    "MistralForCausalLM",
    defaults=_DEFAULTS,
    read=_read,
    write=_write,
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
MINISTRAL = llama_like(
    "ministral", "MinistralForCausalLM", defaults=_DEFAULTS, read=_read, write=_write
)
