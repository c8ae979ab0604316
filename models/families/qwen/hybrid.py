"""Qwen3-Next and Qwen3.5 as Hugging Face stores them, and their layout."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import PartitionSpec as P

from jshard.models.families.llama import layer_types
from jshard.models.families.llama.checkpoint import LAYER, linear, norms, read_biases
from jshard.models.families.mixture import relatives
from jshard.models.families.qwen import moe
from jshard.models.families.qwen.hybrid_model import Hybrid, HybridConfig
from jshard.models.family import Settings, Tensor
from jshard.models.layers.delta_net import DeltaShape
from jshard.models.policy import Policy
from jshard.utils.errors import require_count

_LINEAR = "linear_attention"
_DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_DEFAULTS = {
    **moe.DEFAULTS,
    **_DELTA,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}


def _read(read_mlp: Callable[[Settings], dict[str, Any]], settings: Settings) -> dict[str, Any]:
    for name in _DELTA:
        require_count(name, settings[name])
    is_full = layer_types.every_nth(settings, "full_attention_interval")
    return {
        **read_mlp(settings),
        **read_biases(settings),
        "full_layers": layer_types.read_full_layers(settings, is_full, _LINEAR),
        "delta": DeltaShape(*(settings[name] for name in _DELTA)),
    }


def _read_next(settings: Settings) -> dict[str, Any]:
    return moe.read_experts(settings, usual_experts=512) | moe.read_shared_expert(settings)


def _read_mixture(settings: Settings) -> dict[str, Any]:
    """transformers reads none of these three fields for Qwen3.5."""
    fixed = {**settings, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}
    return moe.read_experts(fixed, usual_experts=256) | moe.read_shared_expert(settings)


def _write(c: HybridConfig) -> dict[str, Any]:
    return {
        **(moe.write_experts(c) if c.experts else {}),
        **dict(zip(_DELTA, vars(c.delta).values(), strict=True)),
        "layer_types": [
            layer_types.FULL if i in c.full_layers else _LINEAR for i in range(c.layers)
        ],
        "attention_bias": c.qkv_bias,
    }


def _runs(
    name: str, rest: tuple[int, ...], groups: int, sizes: Mapping[str, int]
) -> dict[str, Tensor]:
    """Weights that are runs of a tensor's rows. The runs repeat for each of `groups` of heads."""
    shape, found = (sum(sizes.values()), *rest), {}

    def take(start: int, stop: int, x: Any) -> Any:
        own = x.reshape(groups, len(x) // groups, -1)[:, start // groups : stop // groups]
        return own.transpose(2, 0, 1)

    ends = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    for path, run in zip(sizes, ends, strict=True):
        found[f"layers/*/{path}"] = Tensor(f"{LAYER}.{name}", shape, functools.partial(take, *run))
    return found


def _tensors(c: HybridConfig, *, is_fused: bool) -> dict[str, Tensor]:
    d, queries = c.delta, c.heads * c.head_dim
    keys, values = d.key_heads * d.key_dim, d.value_heads * d.value_dim
    qkv = {"delta/q/kernel": keys, "delta/k/kernel": keys, "delta/v/kernel": values}
    taps = {"delta/q_taps": keys, "delta/k_taps": keys, "delta/v_taps": values}
    found = {
        **relatives.tensors(c),
        **_runs(
            "self_attn.q_proj.weight",
            (c.width,),
            c.heads,
            {"attn/q/kernel": queries, "attn/gate/kernel": queries},
        ),
        **_runs(
            "self_attn.q_proj.bias",
            (),
            c.heads,
            {"attn/q/bias": queries, "attn/gate/bias": queries},
        ),
        **_runs("linear_attn.conv1d.weight", (1, d.taps), 1, taps),
        **norms(d.value_dim, {"delta/norm": "linear_attn.norm"}),
        **linear("delta/o", "linear_attn.out_proj", values, c.width),
        "layers/*/delta/log_rate": Tensor(f"{LAYER}.linear_attn.A_log", (d.value_heads,)),
        "layers/*/delta/step_bias": Tensor(f"{LAYER}.linear_attn.dt_bias", (d.value_heads,)),
    }
    if is_fused:
        gates = {"delta/beta/kernel": d.value_heads, "delta/decay/kernel": d.value_heads}
        qkvz = qkv | {"delta/gate/kernel": values}
        found |= _runs("linear_attn.in_proj_qkvz.weight", (c.width,), d.key_heads, qkvz)
        return found | _runs("linear_attn.in_proj_ba.weight", (c.width,), d.key_heads, gates)
    return {
        **found,
        **_runs("linear_attn.in_proj_qkv.weight", (c.width,), 1, qkv),
        **linear("delta/gate", "linear_attn.in_proj_z", c.width, values),
        **linear("delta/beta", "linear_attn.in_proj_b", c.width, d.value_heads),
        **linear("delta/decay", "linear_attn.in_proj_a", c.width, d.value_heads),
    }


def _rules(c: HybridConfig) -> dict[str, P]:
    by_head = P(None, "model", None)
    return {
        "layers/*/attn/gate/kernel": by_head,
        **({"layers/*/attn/gate/bias": P("model", None)} if c.qkv_bias else {}),
        **{f"layers/*/delta/{x}/kernel": by_head for x in ("q", "k", "v", "gate")},
        **{f"layers/*/delta/{x}/kernel": P(None, "model") for x in ("decay", "beta")},
        **{f"layers/*/delta/{x}": P("model") for x in ("log_rate", "step_bias")},
        "layers/*/delta/*_taps": by_head,
        "layers/*/delta/o/kernel": P("model", None, None),
        **relatives.mixture_rules(c),
    }


def _hybrid(
    model_type: str, architecture: str, read_mlp: Any, defaults: Settings, **more: Any
) -> Policy:
    return relatives.mixture_like(
        model_type,
        architecture,
        config=HybridConfig,
        model=Hybrid,
        defaults={**_DEFAULTS, **defaults},
        read=functools.partial(_read, read_mlp),
        write=_write,
        tensors=functools.partial(_tensors, is_fused=model_type == "qwen3_next"),
        rules=_rules,
        is_carried=lambda _, name: name.startswith(("model.mtp.", "model.visual.")),
        **more,
    )


QWEN3_NEXT = _hybrid(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    _read_next,
    {"intermediate_size": 5632, "num_hidden_layers": 48, "num_experts_per_tok": 10},
    presets={
        "qwen3-next-80b-a3b": HybridConfig(
            model_type="qwen3_next",
            vocabulary=151_936,
            width=2048,
            layers=48,
            heads=16,
            kv_heads=2,
            head_dim=256,
            mlp_width=5120,
            context=262_144,
            norm_eps=1e-6,
            rope_theta=1e7,
            rotary_share=0.25,
            full_layers=tuple(range(3, 48, 4)),
            delta=DeltaShape(*_DELTA.values()),
            experts=512,
            top_k=10,
            expert_width=512,
            shared_width=512,
            shared_gate=True,
            balancing=0.001,
        )
    },
)
QWEN3_5 = _hybrid(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    lambda _: {"experts": 0, "top_k": 0, "expert_width": 0},
    {
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
)
QWEN3_5_MOE = _hybrid(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    _read_mixture,
    {"vocab_size": 248_320, "num_hidden_layers": 40, "num_experts_per_tok": 8},
)
