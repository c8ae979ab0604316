"""Qwen2, which is Llama with biases on q, k and v, and Qwen3, which normalizes q and k instead."""

from typing import Any

from jshard.models.families.llama import LlamaConfig, llama_like
from jshard.models.families.llama.checkpoint import read_biases
from jshard.models.families.llama.layer_types import (
    SLIDING,
    read_switched_windows,
    write_switched_windows,
)
from jshard.models.family import Settings

_DEFAULTS = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_hidden_layers": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _read_window(settings: Settings) -> dict[str, Any]:
    return read_switched_windows(settings, lambda i: i < settings["max_window_layers"])


def _write_window(c: LlamaConfig) -> dict[str, Any]:
    settings = write_switched_windows(c)
    return {**settings, "max_window_layers": [*settings["layer_types"], SLIDING].index(SLIDING)}


def _read_qwen3(settings: Settings) -> dict[str, Any]:
    return {**_read_window(settings), **read_biases(settings), "qk_norm": True}


def _preset(model_type: str, **fields: Any) -> LlamaConfig:
    return LlamaConfig(model_type=model_type, head_dim=128, rope_theta=1e6, norm_eps=1e-6, **fields)


QWEN2 = llama_like(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults=_DEFAULTS,
    read=lambda settings: {**_read_window(settings), "qkv_bias": True},
    write=_write_window,
    presets={
        "qwen2-7b": _preset(
            "qwen2",
            vocabulary=152_064,
            width=3584,
            layers=28,
            heads=28,
            kv_heads=4,
            mlp_width=18_944,
            context=131_072,
            qkv_bias=True,
        )
    },
)
QWEN3 = llama_like(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults={**_DEFAULTS, "head_dim": 128},
    read=_read_qwen3,
    write=lambda config: {**_write_window(config), "attention_bias": config.qkv_bias},
    presets={
        "qwen3-8b": _preset(
            "qwen3",
            vocabulary=151_936,
            width=4096,
            layers=36,
            heads=32,
            kv_heads=8,
            mlp_width=12_288,
            context=40_960,
            qk_norm=True,
        )
    },
)
