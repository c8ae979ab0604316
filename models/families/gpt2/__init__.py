"""The GPT-2 family and its presets."""

from jshard.models.families.gpt2.checkpoint import read_config, tensors, write_config
from jshard.models.families.gpt2.model import GPT2 as Model
from jshard.models.families.gpt2.model import GPT2Config
from jshard.models.families.gpt2.rules import rules
from jshard.models.families.layout import check_model_axis
from jshard.models.family import Family
from jshard.models.policy import Policy


def _size(width: int, layers: int, heads: int, vocabulary: int = 50_257) -> GPT2Config:
    return GPT2Config(
        vocabulary=vocabulary,
        width=width,
        layers=layers,
        heads=heads,
        mlp_width=4 * width,
        context=1024,
    )


_FAMILY = Family(
    model=Model,
    config=GPT2Config,
    architecture="GPT2LMHeadModel",
    presets={
        "gpt2-tiny": _size(128, 2, 8, vocabulary=256),
        "gpt2": _size(768, 12, 12),
        "gpt2-medium": _size(1024, 24, 16),
        "gpt2-large": _size(1280, 36, 20),
        "gpt2-xl": _size(1600, 48, 25),
    },
    read_config=read_config,
    write_config=write_config,
    tensors=tensors,
    prefix="transformer.",
    ignored=(".attn.bias", ".attn.masked_bias"),
)
GPT2 = Policy(model_type="gpt2", rules=rules, checks=(check_model_axis,), family=_FAMILY)
