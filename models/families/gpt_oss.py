"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

from jshard.models.families.llama.checkpoint import LAYER, linear, read_biases, write_scaling
from jshard.models.families.llama.layer_types import read_windows, write_windows
from jshard.models.families.llama.model import Attention
from jshard.models.families.llama.rope_scaling import Yarn
from jshard.models.families.mixture import model as mixture
from jshard.models.families.mixture import relatives
from jshard.models.family import Settings, Tensor
from jshard.models.layers.linear import zeros_unless_configured
from jshard.utils.errors import require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOssConfig(mixture.MixtureConfig):
    model_type: str = "gpt_oss"
    expert_bias: bool = True
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0


class SinkAttention(Attention):
    def __init__(self, c: GptOssConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.sinks = nnx.Param(zeros_unless_configured(c.heads, rngs))

    def attend(self, qkv: list[jax.Array], cos: Any, sin: Any, mixing: Any) -> jax.Array:
        return super().attend(qkv, cos, sin, functools.partial(mixing, sinks=self.sinks[...]))


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    alpha: float
    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


class ClampedExperts(mixture.Experts):
    def __init__(self, c: GptOssConfig, rngs: nnx.Rngs) -> None:
        super().__init__(c, rngs)
        self.gating = ClampedSwiGLU(c.swiglu_alpha, c.swiglu_limit)

    def __call__(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, **options: Any
    ) -> jax.Array:
        return super().__call__(x, chosen, weights, gating=self.gating, **options)


class GptOssMixture(mixture.Mixture):
    experts_type = ClampedExperts


class GptOssBlock(mixture.MixtureBlock):
    attention_type, mlp_type = SinkAttention, GptOssMixture


class GptOss(mixture.MixtureOfExperts):
    block_type = GptOssBlock


def _read(settings: Settings) -> dict[str, Any]:
    return {
        **relatives.read_routing(settings, usual_experts=128),
        **read_biases(settings),
        **read_windows(settings, lambda i: i % 2),
        **{
            name: require_positive(name, settings[name])
            for name in ("swiglu_alpha", "swiglu_limit")
        },
        "expert_width": settings["intermediate_size"],
    }


def _write(c: GptOssConfig) -> dict[str, Any]:
    return {
        **relatives.write_routing(c),
        **write_windows(c),
        "intermediate_size": c.expert_width,
        "attention_bias": c.qkv_bias,
        "swiglu_alpha": c.swiglu_alpha,
        "swiglu_limit": c.swiglu_limit,
        "rope_scaling": write_scaling(c) or {"rope_type": "default"},  # None would mean YaRN.
    }


def _tensors(c: GptOssConfig) -> dict[str, Tensor]:
    """The columns of gate and up alternate."""
    name, path, both = f"{LAYER}.mlp.experts", "layers/*/mlp/experts", 2 * c.expert_width
    found = {
        **linear("mlp/router", "mlp.router", c.width, c.experts),
        "layers/*/attn/sinks": Tensor(f"{LAYER}.self_attn.sinks", (c.heads,)),
        f"{path}/down/kernel": Tensor(f"{name}.down_proj", (c.experts, c.expert_width, c.width)),
        f"{path}/down/bias": Tensor(f"{name}.down_proj_bias", (c.experts, c.width)),
    }
    for matrix, own in (("gate", lambda x: x[..., ::2]), ("up", lambda x: x[..., 1::2])):
        found[f"{path}/{matrix}/kernel"] = Tensor(
            f"{name}.gate_up_proj", (c.experts, c.width, both), own
        )
        found[f"{path}/{matrix}/bias"] = Tensor(f"{name}.gate_up_proj_bias", (c.experts, both), own)
    return found


GPT_OSS = relatives.mixture_like(
    "gpt_oss",
    "GptOssForCausalLM",
    config=GptOssConfig,
    model=GptOss,
    defaults={
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    read=_read,
    write=_write,
    tensors=_tensors,
    rules=lambda c: {"layers/*/attn/sinks": P("model"), **relatives.mixture_rules(c)},
    presets={
        "gpt-oss-20b": GptOssConfig(
            vocabulary=201_088,
            width=2880,
            layers=24,
            heads=64,
            kv_heads=8,
            head_dim=64,
            mlp_width=2880,
            context=131_072,
            rope_theta=150_000.0,
            rope_scaling=Yarn(32.0, 4096, truncate=False),
            qkv_bias=True,
            out_bias=True,
            window=128,
            full_layers=tuple(range(1, 24, 2)),
            experts=32,
            top_k=4,
            expert_width=2880,
            balancing=0.001,
        )
    },
)
