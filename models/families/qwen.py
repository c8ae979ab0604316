"""Qwen2, which is Llama with biases on q, k and v, and Qwen3, which normalizes q and k instead."""

from typing import Any

from jshard import ShardingError
from jshard.models.families.llama import LlamaConfig, llama_like
from jshard.models.family import Settings
from jshard.models.layers.decoder import MAX_LAYERS
from jshard.utils.errors import require_count

_FULL, _SLIDING = "full_attention", "sliding_attention"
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
    count, window = settings["num_hidden_layers"], settings["sliding_window"]
    require_count("num_hidden_layers", count)
    is_used = settings["use_sliding_window"] and window is not None and count <= MAX_LAYERS
    kinds = settings.get("layer_types")
    kinds = kinds and [_FULL if kind == "attention" else kind for kind in kinds]  # its older name
    if kinds is not None and (len(kinds) != count or set(kinds) - {_FULL, *[_SLIDING] * is_used}):
        raise ShardingError(
            f"layer_types must give each of {count} layers {_FULL} or, with use_sliding_window, "
            f"{_SLIDING}"
        )
    if not is_used:
        return {}
    kinds = kinds or [
        _FULL if i < settings["max_window_layers"] else _SLIDING for i in range(count)
    ]
    full = tuple(i for i, kind in enumerate(kinds) if kind == _FULL)
    return {"window": window, "full_layers": full} if len(full) < count else {}


def _write_window(c: LlamaConfig) -> dict[str, Any]:
    kinds = [_SLIDING if c.window_of(i) else _FULL for i in range(c.layers)]
    return {
        "use_sliding_window": c.window is not None,
        "sliding_window": c.window,
        "max_window_layers": [*kinds, _SLIDING].index(_SLIDING),
        "layer_types": kinds,
    }


def _read_qwen3(settings: Settings) -> dict[str, Any]:
    bias = bool(settings.get("attention_bias"))
    return {**_read_window(settings), "qk_norm": True, "qkv_bias": bias, "out_bias": bias}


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
