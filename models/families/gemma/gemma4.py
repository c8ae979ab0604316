"""Gemma 4 as Hugging Face stores it, and its layout."""

import dataclasses
import re
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec as P

from jshard.models.families.gemma import model as gemma
from jshard.models.families.gemma.gemma4_model import Gemma4, Gemma4Config
from jshard.models.families.llama import checkpoint, layer_types, llama_like
from jshard.models.families.llama.checkpoint import LAYER, linear, norms
from jshard.models.families.llama.relatives import llama_rules
from jshard.models.families.mixture.relatives import expert_rules, fused_experts
from jshard.models.family import Settings, Tensor, require
from jshard.utils.errors import ShardingError, require_count, require_positive

_RENAMED = {
    "keys_are_values": "attention_k_eq_v",
    "borrowing": "num_kv_shared_layers",
    "doubles_mlp": "use_double_wide_mlp",
    "input_width": "hidden_size_per_layer_input",
    "input_vocabulary": "vocab_size_per_layer_input",
}
_OF_EXPERTS = {
    "experts": "num_experts",
    "top_k": "top_k_experts",
    "expert_width": "moe_intermediate_size",
}
_SHARE = "partial_rotary_factor"


def _respell(settings: Settings) -> Settings:
    """Llama's reader gets no field by layer, and a "proportional" RoPE as a linear one."""
    require(settings, "rope_scaling", None)
    settings = layer_types.respell_ropes(gemma.respell_activation(settings))
    rope = settings["rope_scaling"]
    is_proportional = require(rope, "rope_type", "default", "proportional") == "proportional"
    plain = {"rope_theta": rope.get("rope_theta", settings["rope_theta"])}
    if is_proportional and rope.get("factor", 1) != 1:
        plain |= {"rope_type": "linear", "factor": rope["factor"]}
    return {
        **settings,
        "rope_scaling": plain,
        "turning_share": rope.get(_SHARE, 1.0) if is_proportional else 1.0,
        "by_layer": settings.get("per_layer_config"),
        "per_layer_config": None,
    }


def _read_full_heads(settings: Settings, full: tuple[int, ...]) -> dict[str, Any]:
    usual = {name: settings[name] for name in ("head_dim", "num_key_value_heads")}
    if settings["by_layer"] is None:
        own = {**usual, "head_dim": settings.get("global_head_dim", 512)}
        if settings["attention_k_eq_v"] and (heads := settings.get("num_global_key_value_heads")):
            own["num_key_value_heads"] = heads
    else:
        given = {int(layer): fields for layer, fields in settings["by_layer"].items()}
        own, layers = usual | given.get(full[-1], {}), layer_types.every_layer(settings)
        is_even = all(usual | given.get(i, {}) == (own if i in full else usual) for i in layers)
        if own.keys() != usual.keys() or not is_even:
            raise ShardingError(
                "per_layer_config may give only one head_dim and num_key_value_heads, to all the "
                "layers with full attention"
            )
    return {"full_head_dim": own["head_dim"], "full_kv_heads": own["num_key_value_heads"]}


def _read(settings: Settings) -> dict[str, Any]:
    require(settings, "use_bidirectional_attention", None, "vision")
    require_count("sliding_window", settings["sliding_window"])
    stated = layer_types.read_full_layers(settings, lambda i: i % 6 == 5)
    full = tuple(sorted({*stated, settings["num_hidden_layers"] - 1}))  # as transformers makes it
    has_experts, cap = settings.get("enable_moe_block"), settings.get("final_logit_softcapping")
    for name in _OF_EXPERTS.values() if has_experts else ():
        require_count(name, settings[name])
    return {
        **checkpoint.read_biases(settings),
        **_read_full_heads(settings, full),
        **{ours: settings[x] or 0 for ours, x in _RENAMED.items()},
        **{ours: settings[x] if has_experts else 0 for ours, x in _OF_EXPERTS.items()},
        "window": settings["sliding_window"],
        "full_layers": full,
        "local_rope_theta": settings["rope_local_base_freq"],
        "turning_share": require_positive(_SHARE, settings["turning_share"]),
        "logit_cap": None if cap is None else require_positive("final_logit_softcapping", cap),
    }


def _write(c: Gemma4Config) -> dict[str, Any]:
    ropes = layer_types.write_ropes(c)
    full = ropes["rope_parameters"][layer_types.FULL]
    if full["rope_type"] in ("default", "linear"):
        full |= {"rope_type": "proportional", _SHARE: c.turning_share}
    heads = {"head_dim": c.full_head_dim, "num_key_value_heads": c.full_kv_heads}
    return {
        **layer_types.write_windows(c),
        **ropes,
        **dict.fromkeys(["rope_theta", "rope_scaling", "hidden_act"], ...),
        **{x: getattr(c, ours) for ours, x in _RENAMED.items()},
        **{x: getattr(c, ours) or None for ours, x in _OF_EXPERTS.items()},
        "attention_k_eq_v": bool(c.keys_are_values),
        "use_double_wide_mlp": bool(c.doubles_mlp),
        "per_layer_config": {str(i): heads for i in range(c.layers) if not c.window_of(i)},
        "enable_moe_block": bool(c.experts),
        "attention_bias": c.qkv_bias,
        "final_logit_softcapping": c.logit_cap,
    }


def _of_layer(c: Gemma4Config, layer: int) -> dict[str, Tensor]:
    """Those whose shapes or places differ between layers."""
    own: Any = c.options_of(layer)
    shapes = {
        "head_dim": own["head_dim"],
        "kv_heads": own["kv_heads"] or 1,
        "mlp_width": own["mlp_width"],
    }
    table = checkpoint.tensors(dataclasses.replace(c, **shapes))
    found = {path: x for path, x in table.items() if "/attn/" in path or "/mlp/" in path}
    columns, every = (
        slice(layer * c.input_width, (layer + 1) * c.input_width),
        c.layers * c.input_width,
    )
    found["layers/*/input/embed/embedding"] = Tensor(
        "model.embed_tokens_per_layer.weight", (c.input_vocabulary, every), lambda x: x[:, columns]
    )
    found["layers/*/input/projection/kernel"] = Tensor(
        "model.per_layer_model_projection.weight", (every, c.width), lambda x: x[columns].T
    )
    return {path.replace("*", str(layer)): x for path, x in found.items()}


def _tensors(c: Gemma4Config) -> dict[str, Tensor]:
    further_norms = {
        "mixture/in_norm": "pre_feedforward_layernorm_2",
        "mixture/out_norm": "post_feedforward_layernorm_2",
        "mixture/beside_norm": "post_feedforward_layernorm_1",
        "input/norm": "post_per_layer_input_norm",
    }
    return {
        **gemma.gemma_norms(c),
        **norms(c.width, further_norms),
        **{path: x for layer in range(c.layers) for path, x in _of_layer(c, layer).items()},
        **linear("input/gate", "per_layer_input_gate", c.width, c.input_width),
        **linear("input/down", "per_layer_projection", c.input_width, c.width),
        **{f"layers/*/mixture/{path}": x for path, x in fused_experts(c, LAYER).items()},
        "layers/*/mixture/router/kernel": Tensor(
            f"{LAYER}.router.proj.weight", (c.experts, c.width), np.transpose
        ),
        "layers/*/mixture/router_scale": Tensor(f"{LAYER}.router.scale", (c.width,)),
        "layers/*/mixture/expert_scale": Tensor(f"{LAYER}.router.per_expert_scale", (c.experts,)),
        "layers/*/output_scale": Tensor(f"{LAYER}.layer_scalar", (1,)),
        "input_norm/scale": Tensor("model.per_layer_projection_norm.weight", (c.input_width,)),
    }


def _is_carried(c: Gemma4Config, name: str) -> bool:
    """A borrowing layer's own keys and values may be stored, though nothing reads them."""
    found = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
    return found is not None and c.lenders <= int(found[1]) < c.layers


def _rules(c: Gemma4Config) -> dict[str, P]:
    table = llama_rules(c) | {"**/*_scale": P()}
    if c.input_width:
        table |= {
            "layers/*/input/embed/embedding": P("model", None),
            "layers/*/input/*/kernel": P(),
        }
    return table | (expert_rules("layers/*/mixture") if c.experts else {})


GEMMA4 = llama_like(
    "gemma4_text",
    "Gemma4ForCausalLM",
    config=Gemma4Config,
    model=Gemma4,
    defaults={
        **gemma.DEFAULTS,
        **dict.fromkeys(_RENAMED.values(), 0),
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "rope_theta": 10_000,
        "rope_parameters": {
            layer_types.FULL: {"rope_type": "proportional", _SHARE: 0.25, "rope_theta": 1e6}
        },
    },
    respell=_respell,
    read=_read,
    write=_write,
    tensors=_tensors,
    rules=_rules,
    is_carried=_is_carried,
)
