"""Llama's layout. ZeRO adds `data` to these, so the one table gives FSDP, TP or both."""

from jax.sharding import PartitionSpec as P

from jshard.models.families.layout import ACTIVATION_RULES, vocabulary_rules
from jshard.models.families.llama.model import LlamaConfig


def rules(config: LlamaConfig) -> dict[str, P]:
    biases = [
        (config.qkv_bias, ("attn/q", "attn/k", "attn/v"), P("model", None)),
        (config.out_bias, ("attn/o",), P()),
        (config.mlp_bias, ("mlp/gate", "mlp/up"), P("model")),
        (config.mlp_bias, ("mlp/down",), P()),
    ]
    return {
        **vocabulary_rules(config),
        "layers/*/attn/q/kernel": P(None, "model", None),  # width, heads, head_dim
        "layers/*/attn/k/kernel": P(None, "model", None),
        "layers/*/attn/v/kernel": P(None, "model", None),
        "layers/*/attn/o/kernel": P("model", None, None),  # heads, head_dim, width
        "layers/*/mlp/gate/kernel": P(None, "model"),
        "layers/*/mlp/up/kernel": P(None, "model"),
        "layers/*/mlp/down/kernel": P("model", None),
        **{f"layers/*/{x}/bias": spec for has, names, spec in biases if has for x in names},
        "**/*norm/scale": P(),
        **ACTIVATION_RULES,
    }
