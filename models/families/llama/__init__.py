"""The Llama family and its presets."""

import dataclasses
import functools

from jshard.models.families.llama.checkpoint import read_biases, write_biases
from jshard.models.families.llama.model import LlamaConfig
from jshard.models.families.llama.relatives import llama_like
from jshard.models.families.llama.rope_scaling import RopeScaling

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


LLAMA = llama_like(
    "llama",
    "LlamaForCausalLM",
    read=functools.partial(read_biases, mlp=True),
    write=write_biases,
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
        "llama3.1-405b": dataclasses.replace(
            _LLAMA3_8B,
            width=16_384,
            layers=126,
            heads=128,
            mlp_width=53_248,
            context=131_072,
            rope_scaling=RopeScaling(8.0),
        ),
    },
)
