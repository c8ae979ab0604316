"""The Llama family and its presets."""

import dataclasses

from jshard.models.family import Family
from jshard.models.llama.checkpoint import read_config, tensors
from jshard.models.llama.model import Llama, LlamaConfig, RopeScaling
from jshard.models.llama.rules import rules

_LLAMA3_8B = LlamaConfig(
    vocabulary=128_256,
    width=4096,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    mlp_width=14_336,
    context=8192,
    rope_theta=500_000.0,
)

LLAMA = Family(
    model_type="llama",
    config=LlamaConfig,
    model=Llama,
    presets={
        "llama-tiny": LlamaConfig(
            vocabulary=256,
            width=128,
            layers=2,
            heads=8,
            kv_heads=2,
            head_dim=16,
            mlp_width=384,
            context=512,
        ),
        "llama3.2-1b": dataclasses.replace(
            _LLAMA3_8B,
            width=2048,
            layers=16,
            head_dim=64,
            mlp_width=8192,
            context=131_072,
            tied=True,
            rope_scaling=RopeScaling(32.0),
        ),
        "llama2-7b": dataclasses.replace(
            _LLAMA3_8B,
            vocabulary=32_000,
            kv_heads=32,
            mlp_width=11_008,
            context=4096,
            rope_theta=10_000.0,
        ),
        "llama3-8b": _LLAMA3_8B,
        "llama3-70b": dataclasses.replace(
            _LLAMA3_8B, width=8192, layers=80, heads=64, mlp_width=28_672
        ),
    },
    rules=rules,
    read_config=read_config,
    tensors=tensors,
    prefix="model.",
    ignored=(".rotary_emb.inv_freq",),
)
