"""Llama and its relatives as Hugging Face stores them."""

import math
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
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


def read_shared(settings: Settings) -> dict[str, Any]:
    """The fields that every relative spells alike."""
    settings = {**_DEFAULTS, **settings}
    settings["tie_word_embeddings"] = bool(require(settings, "tie_word_embeddings", *BOOLEANS))
    require(settings, "hidden_act", "silu", "swish")
    rope = _read_rope(settings)
    fields = {ours: settings[theirs] for ours, theirs in _RENAMED.items()}
    pad = settings.get("pad_token_id")
    return {
        **fields,
        "norm_eps": float(fields["norm_eps"]),
        "attention_dropout": float(settings.get("attention_dropout") or 0),
        "kv_heads": settings.get("num_key_value_heads") or fields["heads"],
        "head_dim": settings.get("head_dim") or fields["width"] // fields["heads"],
        "rope_theta": float(rope["rope_theta"]),
        "rope_scaling": _read_scaling(rope, fields["context"]),
        # Early Llamas have -1, which PyTorch counts from the end.
        "pad_token": pad + fields["vocabulary"] if pad is not None and pad < 0 else pad,
    }


def _read_rope(settings: Settings) -> Settings:
    """RoPE's fields from all the places where they may stand, ranked as transformers 5 does."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    inner = settings.get(name) or {}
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
    require(rope, "partial_rotary_factor", 1.0, None)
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


def write_shared(c: LlamaConfig) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too."""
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
    return {
        **{theirs: getattr(c, ours) for ours, theirs in _RENAMED.items()},
        "hidden_act": "silu",
        "attention_dropout": c.attention_dropout,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_dim,
        "rope_theta": c.rope_theta,
        "rope_scaling": scaling,
        "pad_token_id": c.pad_token,
    }


def tensors(c: LlamaConfig) -> dict[str, Tensor]:
    """A model uses only the rows for the weights that it has."""

    def linear(path: str, name: str, inputs: int, *outputs: int) -> dict[str, Tensor]:
        size = math.prod(outputs)
        return {
            f"{path}/kernel": Tensor(f"{name}.weight", (size, inputs), np.transpose),
            f"{path}/bias": Tensor(f"{name}.bias", (size,)),
        }

    layer = "model.layers.{}"
    attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    return {
        "embed/embedding": Tensor("model.embed_tokens.weight", (c.vocabulary, c.width)),
        "layers/*/attn_norm/scale": Tensor(f"{layer}.input_layernorm.weight", (c.width,)),
        **linear("layers/*/attn/q", f"{attn}.q_proj", c.width, c.heads, c.head_dim),
        **linear("layers/*/attn/k", f"{attn}.k_proj", c.width, c.kv_heads, c.head_dim),
        **linear("layers/*/attn/v", f"{attn}.v_proj", c.width, c.kv_heads, c.head_dim),
        **linear("layers/*/attn/o", f"{attn}.o_proj", c.heads * c.head_dim, c.width),
        "layers/*/attn/q_norm/scale": Tensor(f"{attn}.q_norm.weight", (c.head_dim,)),
        "layers/*/attn/k_norm/scale": Tensor(f"{attn}.k_norm.weight", (c.head_dim,)),
        "layers/*/mlp_norm/scale": Tensor(f"{layer}.post_attention_layernorm.weight", (c.width,)),
        **linear("layers/*/mlp/gate", f"{mlp}.gate_proj", c.width, c.mlp_width),
        **linear("layers/*/mlp/up", f"{mlp}.up_proj", c.width, c.mlp_width),
        **linear("layers/*/mlp/down", f"{mlp}.down_proj", c.mlp_width, c.width),
        "norm/scale": Tensor("model.norm.weight", (c.width,)),
        **linear("lm_head", "lm_head", c.width, c.vocabulary),
    }
