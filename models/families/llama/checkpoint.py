"""Llama and its relatives as Hugging Face stores them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jshard.models.families.llama.model import LlamaConfig
from jshard.models.families.llama.rope_scaling import RopeScaling, Yarn, yarn_amplitude
from jshard.models.family import BOOLEANS, Settings, Tensor, require
from jshard.utils.errors import ShardingError, require_count

_RENAMED = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
    "tied": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
LAYER = "model.layers.{}"
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def with_defaults(settings: Settings) -> Settings:
    return {**_DEFAULTS, **settings}


def read_shared(settings: Settings, *, may_rotate_part: bool = False) -> dict[str, Any]:
    """The fields that every relative spells alike."""
    settings = dict(with_defaults(settings))
    require(settings, "per_layer_config", None, {})
    settings["tie_word_embeddings"] = bool(require(settings, "tie_word_embeddings", *BOOLEANS))
    require(settings, "hidden_act", "silu", "swish")
    rope = _read_rope(settings)
    if not may_rotate_part:
        require(rope, "partial_rotary_factor", 1.0, None)
    fields = {ours: settings[theirs] for ours, theirs in _RENAMED.items()}
    pad = settings.get("pad_token_id")
    return {
        **fields,
        "norm_eps": float(fields["norm_eps"]),
        "attention_dropout": float(settings.get("attention_dropout") or 0),
        "kv_heads": settings.get("num_key_value_heads") or fields["heads"],
        "head_dim": settings.get("head_dim") or fields["width"] // fields["heads"],
        "rope_theta": float(rope["rope_theta"]),
        "rotary_share": float(rope["partial_rotary_factor"] or 1),
        "rope_scaling": _read_scaling(rope, fields["context"]),
        # Early Llamas have -1, which PyTorch counts from the end.
        "pad_token": pad + fields["vocabulary"] if pad is not None and pad < 0 else pad,
    }


def stated_rope(settings: Settings) -> Settings:
    return settings.get("rope_scaling") or settings.get("rope_parameters") or {}


def _read_rope(settings: Settings) -> Settings:
    """RoPE's fields from all the places where they may stand, ranked as transformers 5 does."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    inner = stated_rope(settings)
    if any(isinstance(value, dict) for value in inner.values()):
        raise ShardingError(f"{name} is given by layer type, and jshard supports only one for all")
    rope = {
        "rope_theta": settings.get("rope_theta", 10_000),
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        _ORIGINAL_CONTEXT: settings["max_position_embeddings"],
        **inner,
    }
    if _ORIGINAL_CONTEXT in settings:  # The one field whose outer value wins.
        rope[_ORIGINAL_CONTEXT] = settings[_ORIGINAL_CONTEXT]
    return rope


def _read_scaling(rope: Settings, context: int) -> RopeScaling | Yarn | None:
    named = {"rope_type": rope.get("type", "default"), **rope}
    kind = require(named, "rope_type", "default", "llama3", "linear", "yarn")
    if kind == "default":
        return None
    if kind == "linear":
        return RopeScaling(rope["factor"], is_linear=True)
    require_count(_ORIGINAL_CONTEXT, rope[_ORIGINAL_CONTEXT])
    if kind == "yarn":
        return _read_yarn(rope, context)
    bounds = rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"]
    if not 0 < bounds[1] <= bounds[2]:
        raise ShardingError("low_freq_factor must be positive, and at most high_freq_factor")
    return RopeScaling(*bounds, rope[_ORIGINAL_CONTEXT])


def _read_yarn(rope: Settings, context: int) -> Yarn:
    original, amplitude = rope[_ORIGINAL_CONTEXT], rope.get("attention_factor")
    factor = float(context / original if rope["factor"] is None else rope["factor"])
    if amplitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_amplitude(factor, rope[x]) for x in ("mscale", "mscale_all_dim"))
        amplitude = above / below
    betas = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    if not (min(betas) > 0 and rope["rope_theta"] > 1):
        raise ShardingError("YaRN needs a positive beta_fast and beta_slow, and rope_theta over 1")
    truncate = bool(rope.get("truncate", True))
    return Yarn(factor, original, *betas, truncate, None if amplitude is None else float(amplitude))


def write_scaling(c: LlamaConfig) -> dict[str, Any] | None:
    scaling: dict[str, Any] | None = None
    if isinstance(c.rope_scaling, Yarn):
        fields = {k: x for k, x in vars(c.rope_scaling).items() if x != getattr(Yarn, k, ())}
        scaling = {"rope_type": "yarn", _ORIGINAL_CONTEXT: fields.pop("original_context"), **fields}
    elif c.rope_scaling and c.rope_scaling.is_linear:
        scaling = {"rope_type": "linear", "factor": c.rope_scaling.factor}
    elif c.rope_scaling:
        scaling = {
            "rope_type": "llama3",
            "factor": c.rope_scaling.factor,
            "low_freq_factor": c.rope_scaling.low_freq_factor,
            "high_freq_factor": c.rope_scaling.high_freq_factor,
            _ORIGINAL_CONTEXT: c.rope_scaling.original_context,
        }
    return scaling


def write_shared(c: LlamaConfig) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too."""
    return {
        **{theirs: getattr(c, ours) for ours, theirs in _RENAMED.items()},
        "hidden_act": "silu",
        "attention_dropout": c.attention_dropout,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_dim,
        "rope_theta": c.rope_theta,
        "rope_scaling": write_scaling(c),
        "pad_token_id": c.pad_token,
    }


def linear(path: str, name: str, inputs: int, outputs: int) -> dict[str, Tensor]:
    """A layer's projection and its bias. `path` and `name` are within the layer."""
    return {
        f"layers/*/{path}/kernel": Tensor(
            f"{LAYER}.{name}.weight", (outputs, inputs), np.transpose
        ),
        f"layers/*/{path}/bias": Tensor(f"{LAYER}.{name}.bias", (outputs,)),
    }


def norms(width: int, names: Mapping[str, str]) -> dict[str, Tensor]:
    """`names` has the checkpoint's for each path within a layer."""
    return {
        f"layers/*/{path}/scale": Tensor(f"{LAYER}.{x}.weight", (width,))
        for path, x in names.items()
    }


def mlp(path: str, name: str, width: int, wide: int) -> dict[str, Tensor]:
    return {
        **linear(f"{path}/gate", f"{name}.gate_proj", width, wide),
        **linear(f"{path}/up", f"{name}.up_proj", width, wide),
        **linear(f"{path}/down", f"{name}.down_proj", wide, width),
    }


def tensors(c: LlamaConfig) -> dict[str, Tensor]:
    """A model uses only the rows for the weights that it has."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    return {
        "embed/embedding": Tensor("model.embed_tokens.weight", (c.vocabulary, c.width)),
        **norms(c.width, {"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}),
        **linear("attn/q", "self_attn.q_proj", c.width, queries),
        **linear("attn/k", "self_attn.k_proj", c.width, keys),
        **linear("attn/v", "self_attn.v_proj", c.width, keys),
        **linear("attn/o", "self_attn.o_proj", queries, c.width),
        **norms(c.head_dim, {"attn/q_norm": "self_attn.q_norm", "attn/k_norm": "self_attn.k_norm"}),
        **mlp("mlp", "mlp", c.width, c.mlp_width),
        "norm/scale": Tensor("model.norm.weight", (c.width,)),
        "lm_head/kernel": Tensor("lm_head.weight", (c.vocabulary, c.width), np.transpose),
    }


def read_biases(settings: Settings, *, mlp: bool = False) -> dict[str, Any]:
    """`mlp` is whether the family reads mlp_bias."""
    attention = bool(settings.get("attention_bias"))
    in_mlp = mlp and bool(settings.get("mlp_bias"))
    return {"qkv_bias": attention, "out_bias": attention, "mlp_bias": in_mlp}


def write_biases(c: LlamaConfig) -> dict[str, Any]:
    return {"attention_bias": c.qkv_bias, "mlp_bias": c.mlp_bias}
