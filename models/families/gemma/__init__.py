"""Gemma 3's text models as Hugging Face stores them."""

from typing import Any

from jshard import ShardingError
from jshard.models.families.gemma.model import Gemma, GemmaConfig
from jshard.models.families.llama import llama_like
from jshard.models.family import Settings, Tensor, require
from jshard.models.layers.decoder import MAX_LAYERS
from jshard.utils.errors import require_count

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _respell(settings: Settings) -> Settings:
    """The global layers' RoPE goes where Llama's is, and the local ones' in its older field."""
    by_type = settings.get("rope_parameters") or {}
    if by_type.keys() - {_FULL, _SLIDING}:
        raise ShardingError(f"rope_parameters must have only {_FULL} and {_SLIDING}")
    local = by_type.get(_SLIDING) or {}
    require({"rope_type": local.get("type", "default"), **local}, "rope_type", "default")
    require(local, "partial_rotary_factor", 1.0, None)
    return {
        **settings,
        "hidden_act": "silu",  # Gemma does not read it.
        "rope_scaling": {**(by_type.get(_FULL) or {}), **(settings.get("rope_scaling") or {})},
        "rope_parameters": None,
        "rope_local_base_freq": local.get("rope_theta", settings["rope_local_base_freq"]),
    }


def _read(settings: Settings) -> dict[str, Any]:
    require(settings, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    require(settings, "use_bidirectional_attention", False, None)
    require(settings, "attn_logit_softcapping", None)
    require(settings, "final_logit_softcapping", None)
    count, kinds = settings["num_hidden_layers"], settings.get("layer_types")
    require_count("num_hidden_layers", count)
    if kinds is None:
        require_count("sliding_window_pattern", period := settings["sliding_window_pattern"])
        kinds = [_SLIDING if (i + 1) % period else _FULL for i in range(min(count, MAX_LAYERS))]
    elif len(kinds) != count or set(kinds) - {_FULL, _SLIDING}:
        raise ShardingError(f"layer_types must give each of {count} layers {_FULL} or {_SLIDING}")
    if _SLIDING in kinds:
        require_count("sliding_window", settings["sliding_window"])
    bias = bool(settings.get("attention_bias"))
    return {
        "window": settings["sliding_window"],
        "full_layers": tuple(i for i, kind in enumerate(kinds) if kind == _FULL),
        "local_rope_theta": float(settings["rope_local_base_freq"]),
        "query_scalar": float(settings["query_pre_attn_scalar"]),
        "qk_norm": True,
        "qkv_bias": bias,
        "out_bias": bias,
    }


def _write(c: GemmaConfig) -> dict[str, Any]:
    return {
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window": c.window,
        "layer_types": [_SLIDING if c.window_of(i) else _FULL for i in range(c.layers)],
        "rope_local_base_freq": c.local_rope_theta,
        "query_pre_attn_scalar": round(c.query_scalar),
        "attention_bias": c.qkv_bias,
    }


def _norms(c: GemmaConfig) -> dict[str, Tensor]:
    names = {"attn_out": "post_attention", "mlp": "pre_feedforward", "mlp_out": "post_feedforward"}
    return {
        f"layers/*/{ours}_norm/scale": Tensor(
            f"model.layers.{{}}.{theirs}_layernorm.weight", (c.width,)
        )
        for ours, theirs in names.items()
    }


GEMMA3 = llama_like(
    "gemma3_text",
    "Gemma3ForCausalLM",
    config=GemmaConfig,
    model=Gemma,
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    respell=_respell,
    read=_read,
    write=_write,
    tensors=_norms,
)
