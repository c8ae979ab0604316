"""GLM-4.5: DeepSeek-V3's experts, with grouped-query attention that rotates half of each head."""

from typing import Any

from jshard.models.families.mixture import sigmoid
from jshard.models.families.mixture.relatives import mixture_like
from jshard.models.family import Settings


def _read(settings: Settings) -> dict[str, Any]:
    bias, qk_norm = (bool(settings.get(name)) for name in ("attention_bias", "use_qk_norm"))
    return {**sigmoid.read(settings), "qkv_bias": bias, "qk_norm": qk_norm}


GLM4_MOE = mixture_like(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    config=sigmoid.SigmoidConfig,
    defaults={
        "vocab_size": 151_552,
        "intermediate_size": 10_944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 8,
        "n_routed_experts": 128,
        "routed_scaling_factor": 1.0,
        **dict.fromkeys(["n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"], 1),
    },
    read=_read,
    write=lambda c: {**sigmoid.write(c), "use_qk_norm": c.qk_norm},
    tensors=sigmoid.tensors,
    is_carried=sigmoid.is_carried,
)
