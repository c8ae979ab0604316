"""Gemma 3, whose layers with a window have rotary positions of their own."""

from typing import Any

from jshard.models.families.gemma import model as gemma
from jshard.models.families.llama import layer_types, llama_like
from jshard.models.family import Settings, require
from jshard.utils.errors import require_count


def _read(settings: Settings) -> dict[str, Any]:
    require(settings, "attn_logit_softcapping", None)
    require(settings, "final_logit_softcapping", None)
    is_full = layer_types.every_nth(settings, "sliding_window_pattern")
    full = layer_types.read_full_layers(settings, is_full)
    if len(full) < settings["num_hidden_layers"]:
        require_count("sliding_window", settings["sliding_window"])
    return {
        **gemma.read_gemma(settings),
        "window": settings["sliding_window"],
        "full_layers": full,
        "local_rope_theta": settings["rope_local_base_freq"],
        "qk_norm": True,
    }


GEMMA3 = llama_like(
    "gemma3_text",
    "Gemma3ForCausalLM",
    config=gemma.GemmaConfig,
    model=gemma.Gemma,
    defaults={
        **gemma.DEFAULTS,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000,
        "sliding_window_pattern": 6,
    },
    respell=lambda settings: layer_types.respell_ropes(gemma.respell_activation(settings)),
    read=_read,
    write=lambda c: {
        **gemma.write_gemma(c),
        "sliding_window": c.window,
        "rope_local_base_freq": c.local_rope_theta,
    },
    tensors=gemma.gemma_norms,
)
