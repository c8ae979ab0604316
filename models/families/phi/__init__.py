"""Phi-3 as Hugging Face stores it, with fused projections. Phi-3.5 and Phi-4 are the same."""

import math
from collections.abc import Mapping
from typing import Any

from jshard.models.families.llama import llama_like
from jshard.models.families.phi.model import LongRope, Phi, PhiConfig
from jshard.models.family import Settings, Tensor, require
from jshard.utils.errors import require_count

_ORIGINAL_CONTEXT, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"


def _respell(settings: Settings) -> Settings:
    """Llama's reader gets plain RoPE, and `_read` the rest."""
    outer = {name: settings[name] for name in ("rope_theta", _SHARE)}
    rope = outer | (settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    plain = {"rope_scaling": {"rope_theta": rope["rope_theta"]}, _SHARE: None}
    return {**settings, **plain, "rope": rope}


def _read(settings: Settings) -> dict[str, Any]:
    rope = {"rope_type": settings["rope"].get("type", "default"), **settings["rope"]}
    fields = {"window": settings.get("sliding_window"), "rotary_share": float(rope[_SHARE])}
    fields["residual_dropout"] = float(settings.get("resid_pdrop") or 0)
    if require(rope, "rope_type", "default", "longrope", "su", "yarn") == "default":
        return fields  # To Phi-3, the other three are all names of LongRoPE.
    require_count(_ORIGINAL_CONTEXT, original := settings[_ORIGINAL_CONTEXT])
    stretch = rope.get("factor") or settings["max_position_embeddings"] / original
    scale = rope.get("attention_factor")
    if scale is None:
        scale = math.sqrt(1 + math.log(max(1, stretch), original))
    short, long = (tuple(map(float, rope[f"{name}_factor"])) for name in ("short", "long"))
    return {**fields, "long_rope": LongRope(short, long, original, float(scale))}


def _write(c: PhiConfig) -> dict[str, Any]:
    settings = {
        "sliding_window": c.window,
        _SHARE: c.rotary_share,
        "resid_pdrop": c.residual_dropout,
    }
    if not (rope := c.long_rope):
        return settings
    scaling = {
        "type": "longrope",
        "short_factor": list(rope.short_factors),
        "long_factor": list(rope.long_factors),
        "attention_factor": rope.attention_factor,
    }
    return {**settings, "rope_scaling": scaling, _ORIGINAL_CONTEXT: rope.original_context}


def _fused(c: PhiConfig) -> dict[str, Tensor]:
    def parts(module: str, name: str, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        """Each weight is a run of the stored tensor's rows."""
        found, start, shape = {}, 0, (sum(sizes.values()), c.width)
        for weight, size in sizes.items():
            found[f"layers/*/{module}/{weight}/kernel"] = rows_of(name, shape, start, size)
            start += size
        return found

    def rows_of(name: str, shape: tuple[int, int], start: int, size: int) -> Tensor:
        return Tensor(f"model.layers.{{}}.{name}.weight", shape, lambda x: x[start:][:size].T)

    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    return {
        **parts("attn", "self_attn.qkv_proj", {"q": q, "k": kv, "v": kv}),
        **parts("mlp", "mlp.gate_up_proj", {"gate": c.mlp_width, "up": c.mlp_width}),
    }


PHI3 = llama_like(
    "phi3",
    "Phi3ForCausalLM",
    config=PhiConfig,
    model=Phi,
    defaults={
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32_000,
        "rope_theta": 10_000,
        _ORIGINAL_CONTEXT: 4096,
        _SHARE: 1.0,
    },
    respell=_respell,
    read=_read,
    write=_write,
    tensors=_fused,
)
