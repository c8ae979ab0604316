"""Gemma 2 and 3: Llama with a norm on both sides of each sublayer, and a scaled embedding."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jshard.models.families.llama.checkpoint import norms, read_biases
from jshard.models.families.llama.layer_types import write_windows
from jshard.models.families.llama.model import Attention, Block, Llama, LlamaConfig, SwiGLU
from jshard.models.family import Settings, Tensor, require
from jshard.models.layers.mixers import Mixer, Mixing
from jshard.models.layers.norms import OffsetNorm
from jshard.models.layers.projections import add
from jshard.models.layers.sequence_chunks import by_token
from jshard.utils.errors import require_positive

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaConfig(LlamaConfig):
    model_type: str = "gemma3_text"
    local_rope_theta: float | None = 10_000.0
    query_scalar: float = 256.0  # Attention's scores are divided by its root, not by head_dim's.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("query_pre_attn_scalar", self.query_scalar)

    def mixer_of(self, layer: int) -> Mixer:
        usual: Any = super().mixer_of(layer)
        return dataclasses.replace(usual, scale=self.attention_scale or self.query_scalar**-0.5)


@by_token
class GemmaAttention(Attention):
    norm_type = OffsetNorm


@by_token
class GeGLU(SwiGLU):
    activation = staticmethod(jax.nn.gelu)


@by_token
class GemmaBlock(Block):
    norm_type, attention_type, mlp_type = OffsetNorm, GemmaAttention, GeGLU

    def __init__(self, c: GemmaConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.attn_out_norm = OffsetNorm(c.width, epsilon=c.norm_eps, rngs=rngs)
        self.mlp_out_norm = OffsetNorm(c.width, epsilon=c.norm_eps, rngs=rngs)

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        x = add(x, self.attn_out_norm(self.attn(self.attn_norm(x), cos, sin, mixing)))
        return add(x, self.mlp_out_norm(self.mlp(self.mlp_norm(x))))


class Gemma(Llama):
    block_type = GemmaBlock

    def start(self, tokens: jax.Array) -> jax.Array:
        return super().start(tokens) * self.config.width**0.5


def respell_activation(settings: Settings) -> Settings:
    require(settings, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    return {**settings, "hidden_act": "silu"}  # Gemma does not read it.


def read_gemma(settings: Settings) -> dict[str, Any]:
    require(settings, "use_bidirectional_attention", False, None)
    return {**read_biases(settings), "query_scalar": float(settings["query_pre_attn_scalar"])}


def write_gemma(c: GemmaConfig) -> dict[str, Any]:
    return {
        **write_windows(c),
        "hidden_act": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": round(c.query_scalar),
        "attention_bias": c.qkv_bias,
    }


def gemma_norms(c: LlamaConfig) -> dict[str, Tensor]:
    names = {"attn_out": "post_attention", "mlp": "pre_feedforward", "mlp_out": "post_feedforward"}
    return norms(c.width, {f"{ours}_norm": f"{theirs}_layernorm" for ours, theirs in names.items()})
