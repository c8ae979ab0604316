"""GPT-2 as Hugging Face stores it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jshard.models.family import Tensor, require
from jshard.models.gpt2.model import GPT2Config


def read_config(settings: Mapping[str, Any]) -> GPT2Config:
    gelu = require(settings, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu")
    require(settings, "scale_attn_weights", True)
    require(settings, "scale_attn_by_inverse_layer_idx", False)
    require(settings, "add_cross_attention", False)
    return GPT2Config(
        vocabulary=settings["vocab_size"],
        width=settings["n_embd"],
        layers=settings["n_layer"],
        heads=settings["n_head"],
        mlp_width=settings.get("n_inner") or 4 * settings["n_embd"],
        context=settings["n_positions"],
        tied=settings.get("tie_word_embeddings", True),
        norm_eps=float(settings.get("layer_norm_epsilon", 1e-5)),
        exact_gelu=gelu == "gelu",
    )


def tensors(c: GPT2Config) -> dict[str, Tensor]:
    layer = "transformer.h.{}"

    def norm(path: str, name: str) -> dict[str, Tensor]:
        return {
            f"{path}/scale": Tensor(f"{name}.weight", (c.width,)),
            f"{path}/bias": Tensor(f"{name}.bias", (c.width,)),
        }

    def linear(
        path: str, name: str, inputs: int, outputs: int, part: int = 0, parts: int = 1
    ) -> dict[str, Tensor]:
        def take(fused: np.ndarray) -> np.ndarray:
            return np.split(fused, parts, axis=-1)[part]

        return {
            f"layers/*/{path}/kernel": Tensor(
                f"{layer}.{name}.weight", (inputs, outputs * parts), take
            ),
            f"layers/*/{path}/bias": Tensor(f"{layer}.{name}.bias", (outputs * parts,), take),
        }

    return {
        "embed/embedding": Tensor("transformer.wte.weight", (c.vocabulary, c.width)),
        "positions/embedding": Tensor("transformer.wpe.weight", (c.context, c.width)),
        **norm("layers/*/attn_norm", f"{layer}.ln_1"),
        **linear("attn/q", "attn.c_attn", c.width, c.width, part=0, parts=3),
        **linear("attn/k", "attn.c_attn", c.width, c.width, part=1, parts=3),
        **linear("attn/v", "attn.c_attn", c.width, c.width, part=2, parts=3),
        **linear("attn/o", "attn.c_proj", c.width, c.width),
        **norm("layers/*/mlp_norm", f"{layer}.ln_2"),
        **linear("mlp/up", "mlp.c_fc", c.width, c.mlp_width),
        **linear("mlp/down", "mlp.c_proj", c.mlp_width, c.width),
        **norm("norm", "transformer.ln_f"),
        "lm_head/kernel": Tensor("lm_head.weight", (c.vocabulary, c.width), np.transpose),
    }
