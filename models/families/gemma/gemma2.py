"""Gemma 2, which caps attention's scores and the logits."""

from typing import Any

from jshard.models.families.gemma import model as gemma
from jshard.models.families.llama import layer_types, llama_like
from jshard.models.family import Settings
from jshard.utils.errors import require_positive

_CAPS = {"attention_cap": "attn_logit_softcapping", "logit_cap": "final_logit_softcapping"}


def _read(settings: Settings) -> dict[str, Any]:
    caps = {ours: x for ours, x in _CAPS.items() if settings[x] is not None}
    return {
        **gemma.read_gemma(settings),
        **layer_types.read_windows(settings, lambda i: i % 2),
        **{ours: require_positive(x, settings[x]) for ours, x in caps.items()},
        "local_rope_theta": None,
    }


GEMMA2 = llama_like(
    "gemma2",
    "Gemma2ForCausalLM",
    config=gemma.GemmaConfig,
    model=gemma.Gemma,
    defaults={
        **gemma.DEFAULTS,
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    respell=gemma.respell_activation,
    read=_read,
    write=lambda c: gemma.write_gemma(c) | {x: getattr(c, ours) for ours, x in _CAPS.items()},
    tensors=gemma.gemma_norms,
)
