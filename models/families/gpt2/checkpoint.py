"""GPT-2 as Hugging Face stores it."""

from typing import Any

import numpy as np

from jshard.models.families.gpt2.model import GPT2Config
from jshard.models.family import Settings, Tensor, require

# Ours, then transformers' own name and the other that it accepts.
_RENAMED = {
    "width": ("n_embd", "hidden_size"),
    "layers": ("n_layer", "num_hidden_layers"),
    "heads": ("n_head", "num_attention_heads"),
    "context": ("n_positions", "max_position_embeddings"),
}
_DEFAULTS = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50_257}
_DROPOUTS = ("embd_pdrop", "resid_pdrop", "attn_pdrop")
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


def read_config(settings: Settings) -> GPT2Config:
    settings = {**_DEFAULTS, **settings}
    gelu = require(settings, "activation_function", *_TANH_GELUS, "gelu")
    require(settings, "scale_attn_weights", True)
    require(settings, "scale_attn_by_inverse_layer_idx", False)
    require(settings, "add_cross_attention", False)
    sizes = {
        x: settings[alias if alias in settings else own] for x, (own, alias) in _RENAMED.items()
    }
    embedding, residual, attention = (float(settings.get(name, 0.1)) for name in _DROPOUTS)
    return GPT2Config(
        **sizes,
        vocabulary=settings["vocab_size"],
        mlp_width=settings.get("n_inner") or 4 * sizes["width"],
        tied=bool(require(settings, "tie_word_embeddings", True, False, None)),
        norm_eps=float(settings.get("layer_norm_epsilon", 1e-5)),
        exact_gelu=gelu == "gelu",
        dropout=residual,
        embedding_dropout=None if embedding == residual else embedding,
        attention_dropout=attention,
    )


def write_config(c: GPT2Config) -> dict[str, Any]:
    return {
        **{own: getattr(c, ours) for ours, (own, _) in _RENAMED.items()},
        "vocab_size": c.vocabulary,
        "n_inner": c.mlp_width,
        "tie_word_embeddings": c.tied,
        "layer_norm_epsilon": c.norm_eps,
        "activation_function": "gelu" if c.exact_gelu else "gelu_new",
        **dict(zip(_DROPOUTS, (c.embedding_rate, c.dropout, c.attention_dropout), strict=True)),
    }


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
