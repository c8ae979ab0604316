"""Gemma 3: Llama with a norm on both sides of each sublayer, and local and global attention."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jshard
from jshard import ShardingError
from jshard.models.families.llama import llama_like
from jshard.models.families.llama.model import (
    Attention,
    Block,
    Llama,
    LlamaConfig,
    SwiGLU,
    rotation_of,
)
from jshard.models.family import Settings, Tensor, require
from jshard.models.layers.decoder import MAX_LAYERS
from jshard.models.layers.mixers import Mixing, SoftmaxAttention
from jshard.models.layers.projections import add
from jshard.models.layers.sequence_chunks import by_token
from jshard.utils.errors import require_count

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaConfig(LlamaConfig):
    model_type: str = "gemma3_text"
    local_rope_theta: float = 10_000.0  # of the layers that have a window, which are not scaled
    query_scalar: float = 256.0  # Attention's scores are divided by its root, not by head_dim's.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.local_rope_theta > 0 and self.query_scalar > 0):
            raise jshard.ShardingError(
                "The local layers' rope_theta, and query_pre_attn_scalar, must be positive."
            )


@by_token
class OffsetNorm(nnx.Module):
    """RMSNorm whose scale is stored less 1."""

    def __init__(self, width: int, *, epsilon: float, rngs: nnx.Rngs) -> None:
        self.scale, self.epsilon = nnx.Param(jnp.zeros(width)), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.epsilon)
        return (wide * (1 + self.scale[...].astype(wide.dtype))).astype(x.dtype)


@by_token
class GemmaAttention(Attention):
    norm_type = OffsetNorm

    def __init__(self, c: GemmaConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.query_scale = (c.head_dim / c.query_scalar) ** 0.5

    def __call__(self, x: jax.Array, cos: jax.Array, sin: jax.Array, mixing: Mixing) -> jax.Array:
        """`cos` and `sin` hold the global layers' rotation, and then the local ones'."""
        assert isinstance(mixing.mixer, SoftmaxAttention)
        kind = 0 if mixing.mixer.window is None else 1

        def scaled(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return mixing(q * self.query_scale, k, v)

        return super().__call__(x, cos[kind], sin[kind], mixing._replace(run=scaled))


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

    def rotation(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        c = self.config
        local = dataclasses.replace(c, rope_theta=c.local_rope_theta, rope_scaling=None)
        cos, sin = zip(rotation_of(c, positions), rotation_of(local, positions), strict=True)
        return jnp.stack(cos), jnp.stack(sin)


def _respell(settings: Settings) -> Settings:
    """The global layers' RoPE goes where Llama's is, and the local ones' in its older field."""
    by_type = settings.get("rope_parameters") or {}
    if by_type.keys() - {_FULL, _SLIDING}:
        raise ShardingError(f"rope_parameters must have only {_FULL} and {_SLIDING}")
    local = by_type.get(_SLIDING) or {}
    require({"rope_type": local.get("type", "default"), **local}, "rope_type", "default")
    require(local, "partial_rotary_factor", 1.0, None)
    return {
        **settings,
        "hidden_act": "silu",  # Gemma does not read it.
        "rope_scaling": {**(by_type.get(_FULL) or {}), **(settings.get("rope_scaling") or {})},
        "rope_parameters": None,
        "rope_local_base_freq": local.get("rope_theta", settings["rope_local_base_freq"]),
    }


def _read(settings: Settings) -> dict[str, Any]:
    require(settings, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    require(settings, "use_bidirectional_attention", False, None)
    require(settings, "attn_logit_softcapping", None)
    require(settings, "final_logit_softcapping", None)
    count, kinds = settings["num_hidden_layers"], settings.get("layer_types")
    require_count("num_hidden_layers", count)
    if kinds is None:
        require_count("sliding_window_pattern", period := settings["sliding_window_pattern"])
        kinds = [_SLIDING if (i + 1) % period else _FULL for i in range(min(count, MAX_LAYERS))]
    elif len(kinds) != count or set(kinds) - {_FULL, _SLIDING}:
        raise ShardingError(f"layer_types must give each of {count} layers {_FULL} or {_SLIDING}")
    if _SLIDING in kinds:
        require_count("sliding_window", settings["sliding_window"])
    bias = bool(settings.get("attention_bias"))
    return {
        "window": settings["sliding_window"],
        "full_layers": tuple(i for i, kind in enumerate(kinds) if kind == _FULL),
        "local_rope_theta": float(settings["rope_local_base_freq"]),
        "query_scalar": float(settings["query_pre_attn_scalar"]),
        "qk_norm": True,
        "qkv_bias": bias,
        "out_bias": bias,
    }


def _write(c: GemmaConfig) -> dict[str, Any]:
    return {
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window": c.window,
        "layer_types": [_SLIDING if c.window_of(i) else _FULL for i in range(c.layers)],
        "rope_local_base_freq": c.local_rope_theta,
        "query_pre_attn_scalar": round(c.query_scalar),
        "attention_bias": c.qkv_bias,
    }


def _norms(c: GemmaConfig) -> dict[str, Tensor]:
    names = {"attn_out": "post_attention", "mlp": "pre_feedforward", "mlp_out": "post_feedforward"}
    return {
        f"layers/*/{ours}_norm/scale": Tensor(
            f"model.layers.{{}}.{theirs}_layernorm.weight", (c.width,)
        )
        for ours, theirs in names.items()
    }


GEMMA3 = llama_like(
    "gemma3_text",
    "Gemma3ForCausalLM",
    config=GemmaConfig,
    model=Gemma,
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    respell=_respell,
    read=_read,
    write=_write,
    tensors=_norms,
)
