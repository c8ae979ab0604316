"""DeepSeek-V3: latent attention, and many small experts under a sigmoid router with groups."""

import dataclasses
from typing import Any

from jax.sharding import PartitionSpec as P

from jshard.models.families.llama.checkpoint import (
    linear,
    norms,
    read_biases,
    stated_rope,
    write_scaling,
)
from jshard.models.families.llama.rope_scaling import Yarn, yarn_amplitude
from jshard.models.families.mixture import sigmoid
from jshard.models.families.mixture.model import MixtureBlock, MixtureOfExperts
from jshard.models.families.mixture.relatives import mixture_like, mixture_rules
from jshard.models.family import Settings, Tensor, require
from jshard.models.layers.latent_attention import LatentAttention, LatentMixer
from jshard.models.layers.mixers import Mixer
from jshard.utils.errors import require_count

_WIDTHS = {"kv_rank": "kv_lora_rank", "rotated_dim": "qk_rope_head_dim", "value_dim": "v_head_dim"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(sigmoid.SigmoidConfig):
    model_type: str = "deepseek_v3"
    q_rank: int | None  # of the queries' latent, if they have one
    kv_rank: int
    rotated_dim: int  # the last so many of `head_dim`, whose key all the heads share
    value_dim: int
    interleaved_rope: bool = True
    sharpening: float = 0.0  # mscale_all_dim: how far a stretched context sharpens the scores

    @property
    def rotary_dim(self) -> int:
        return self.rotated_dim

    def mixer_of(self, layer: int) -> Mixer:
        factor = self.rope_scaling.factor if self.rope_scaling else 1
        scale = (
            self.attention_scale
            or self.head_dim**-0.5 * yarn_amplitude(factor, self.sharpening) ** 2
        )
        return LatentMixer(self.window_of(layer), self.attention_dropout, scale, self.attention_cap)

    def mixing_flops(self, layer: int, seq: int) -> int:
        return 6 * self.heads * (self.head_dim + self.value_dim) * seq


class DeepSeekBlock(MixtureBlock):
    attention_type = LatentAttention


class DeepSeek(MixtureOfExperts):
    block_type = DeepSeekBlock


def _read(settings: Settings) -> dict[str, Any]:
    heads, rope = settings["num_attention_heads"], stated_rope(settings)
    require(settings, "num_key_value_heads", heads, None)
    for name in (*_WIDTHS.values(), "qk_nope_head_dim"):
        require_count(name, settings[name])
    is_stretched = rope.get("rope_type", rope.get("type", "default")) != "default"
    return {
        **sigmoid.read(settings),
        **read_biases(settings),
        **{ours: settings[name] for ours, name in _WIDTHS.items()},
        "head_dim": settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"],
        "q_rank": settings["q_lora_rank"],
        "interleaved_rope": bool(settings.get("rope_interleave", True)),
        "sharpening": float(rope.get("mscale_all_dim") or 0) if is_stretched else 0.0,
    }


def _write(c: DeepSeekConfig) -> dict[str, Any]:
    scaling = write_scaling(c)
    if scaling and c.sharpening:
        scaling["mscale_all_dim"] = c.sharpening
        if scaling.get("attention_factor") == 1:  # Other readers know it only by these two.
            scaling["mscale"] = c.sharpening
    return {
        **sigmoid.write(c),
        **{name: getattr(c, ours) for ours, name in _WIDTHS.items()},
        "head_dim": c.rotated_dim,
        "qk_nope_head_dim": c.head_dim - c.rotated_dim,
        "q_lora_rank": c.q_rank,
        "rope_interleave": c.interleaved_rope,
        "rope_scaling": scaling,
    }


def _tensors(c: DeepSeekConfig) -> dict[str, Tensor]:
    queries = "self_attn.q_b_proj" if c.q_rank else "self_attn.q_proj"
    expanded = c.heads * (c.head_dim - c.rotated_dim + c.value_dim)
    return {
        **sigmoid.tensors(c),
        **linear("attn/q_down", "self_attn.q_a_proj", c.width, c.q_rank or 0),
        **norms(c.q_rank or 0, {"attn/q_norm": "self_attn.q_a_layernorm"}),
        **linear("attn/q", queries, c.q_rank or c.width, c.heads * c.head_dim),
        **linear(
            "attn/kv_down", "self_attn.kv_a_proj_with_mqa", c.width, c.kv_rank + c.rotated_dim
        ),
        **norms(c.kv_rank, {"attn/kv_norm": "self_attn.kv_a_layernorm"}),
        **linear("attn/kv", "self_attn.kv_b_proj", c.kv_rank, expanded),
        **linear("attn/o", "self_attn.o_proj", c.heads * c.value_dim, c.width),
    }


def _rules(c: DeepSeekConfig) -> dict[str, P]:
    absent = ("/attn/k/", "/attn/v/", "/attn/q/bias")
    usual = {key: x for key, x in mixture_rules(c).items() if not any(y in key for y in absent)}
    return {
        "layers/*/attn/*_down/*": P(),
        "layers/*/attn/kv/kernel": P(None, "model", None),
        **usual,
    }


DEEPSEEK_V3 = mixture_like(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    config=DeepSeekConfig,
    model=DeepSeek,
    defaults={
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    read=_read,
    write=_write,
    tensors=_tensors,
    rules=_rules,
    is_carried=sigmoid.is_carried,
    presets={
        "deepseek-v3": DeepSeekConfig(
            vocabulary=129_280,
            width=7168,
            layers=61,
            heads=128,
            kv_heads=128,
            head_dim=192,
            mlp_width=18_432,
            context=163_840,
            norm_eps=1e-6,
            rope_scaling=Yarn(40.0, 4096, attention_factor=1.0),
            sharpening=1.0,
            q_rank=1536,
            kv_rank=512,
            rotated_dim=64,
            value_dim=128,
            experts=256,
            top_k=8,
            expert_width=2048,
            shared_width=2048,
            groups=8,
            top_groups=4,
            routed_scale=2.5,
            dense_layers=(0, 1, 2),
        )
    },
)
