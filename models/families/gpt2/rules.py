"""GPT-2's layout. ZeRO adds `data` to these, so the one table gives FSDP, TP or both."""

from jax.sharding import PartitionSpec as P

from jshard.models.families.gpt2.model import GPT2Config
from jshard.models.families.layout import ACTIVATION_RULES, vocabulary_rules


def rules(config: GPT2Config) -> dict[str, P]:
    return {
        **vocabulary_rules(config),
        "positions/embedding": P(),
        "layers/*/attn/o/kernel": P("model", None, None),  # heads, head_dim, width
        "layers/*/attn/o/bias": P(),
        "layers/*/attn/*/kernel": P(None, "model", None),  # q, k and v: width, heads, head_dim
        "layers/*/attn/*/bias": P("model", None),
        "layers/*/mlp/up/kernel": P(None, "model"),
        "layers/*/mlp/up/bias": P("model"),
        "layers/*/mlp/down/kernel": P("model", None),
        "layers/*/mlp/down/bias": P(),
        "**/*norm/*": P(),
        **ACTIVATION_RULES,
    }
