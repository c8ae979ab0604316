"""OLMo 2 and 3: Llama with its norms after each sublayer, and one over all the heads of q and k."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.models.families.llama import LlamaConfig, layer_types, llama_like
from jshard.models.families.llama.checkpoint import norms, read_biases
from jshard.models.families.llama.model import Attention, Block, Llama
from jshard.models.family import Settings, Tensor
from jshard.models.layers.mixers import Mixing
from jshard.models.layers.norms import unit_rms
from jshard.models.layers.projections import add
from jshard.models.layers.sequence_chunks import by_token
from jshard.nn.self_attention import repeat_to_divide


@by_token
class HeadsNorm(nnx.Module):
    def __init__(self, c: LlamaConfig, heads: int) -> None:
        self.scale, self.epsilon = nnx.Param(jnp.ones((heads, c.head_dim))), c.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = repeat_to_divide(self.scale[...], 0, x.shape[2])  # `widen` may repeat KV heads.
        return (unit_rms(x, self.epsilon, (-2, -1)) * scale).astype(x.dtype)


@by_token
class OlmoAttention(Attention):
    def __init__(self, c: LlamaConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.is_normalized = True
        self.q_norm, self.k_norm = HeadsNorm(c, c.heads), HeadsNorm(c, c.kv_heads)


@by_token
class OlmoBlock(Block):
    attention_type = OlmoAttention

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        x = add(x, self.attn_norm(self.attn(x, cos, sin, mixing)))
        return add(x, self.mlp_norm(self.mlp(x)))


class Olmo(Llama):
    block_type = OlmoBlock


def _tensors(c: LlamaConfig) -> dict[str, Tensor]:
    after = {"attn_norm": "post_attention_layernorm", "mlp_norm": "post_feedforward_layernorm"}
    queries = norms(c.heads * c.head_dim, {"attn/q_norm": "self_attn.q_norm"})
    keys = norms(c.kv_heads * c.head_dim, {"attn/k_norm": "self_attn.k_norm"})
    return norms(c.width, after) | queries | keys


def _read_third(settings: Settings) -> dict[str, Any]:
    windows = layer_types.read_windows(settings, lambda i: i % 4 == 3)
    return {
        **read_biases(settings),
        **windows,
        "local_rope_theta": settings["rope_local_base_freq"],
    }


def _write_third(c: LlamaConfig) -> dict[str, Any]:
    return {
        "attention_bias": c.qkv_bias,
        **layer_types.write_windows(c),
        **layer_types.write_ropes(c),
    }


_DEFAULTS = {"vocab_size": 50_304, "rms_norm_eps": 1e-5, "pad_token_id": 1}
OLMO2 = llama_like(
    "olmo2",
    "Olmo2ForCausalLM",
    model=Olmo,
    defaults=_DEFAULTS,
    read=read_biases,
    write=lambda c: {"attention_bias": c.qkv_bias},
    tensors=_tensors,
)
OLMO3 = llama_like(
    "olmo3",
    "Olmo3ForCausalLM",
    model=Olmo,
    defaults={**_DEFAULTS, "rope_theta": 500_000, "sliding_window": 4096},
    respell=layer_types.respell_ropes,
    read=_read_third,
    write=_write_third,
    tensors=_tensors,
)
