"""Llama's layout, and the policy of a family that is Llama with a few differences."""

import types
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import PartitionSpec as P

from jshard.models.families.layout import ACTIVATION_RULES, check_model_axis, vocabulary_rules
from jshard.models.families.llama import checkpoint
from jshard.models.families.llama.model import Llama, LlamaConfig
from jshard.models.family import Family, Settings, Tensor
from jshard.models.policy import Policy

_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


def llama_like(
    model_type: str,
    architecture: str,
    *,
    defaults: Settings = _NOTHING,
    read: Callable[[Settings], Mapping[str, Any]] = lambda _: {},
    write: Callable[[Any], Settings] = lambda _: {},
    tensors: Callable[[Any], Mapping[str, Tensor]] = lambda _: {},
    presets: Mapping[str, LlamaConfig] = _NOTHING,
    respell: Callable[[Settings], Settings] = dict,
    config: type[LlamaConfig] = LlamaConfig,
    model: type[Llama] = Llama,
) -> Policy:
    """Each argument holds only what differs from Llama.

    Args:
      model_type, architecture: its name in config.json, and its class in transformers.
      defaults: what transformers assumes for fields that a config.json leaves out.
      read: from a config.json to fields of the LlamaConfig.
      write: from a LlamaConfig back to those fields of config.json.
      tensors: by path, the weights that are stored otherwise.
      presets: configs that `create` is to know by name.
      respell: from a config.json to one that spells the shared fields as Llama does.
      config, model: subclasses, if there are further fields or the mathematics differs.
    """

    def read_config(given: Settings) -> LlamaConfig:
        settings = respell({**defaults, **given})
        return config(**{**checkpoint.read_shared(settings), **read(settings)})

    family = Family(
        model=model,
        config=config,
        architecture=architecture,
        read_config=read_config,
        write_config=lambda config: {**checkpoint.write_shared(config), **write(config)},
        tensors=lambda config: {**checkpoint.tensors(config), **tensors(config)},
        prefix="model.",
        ignored=(".rotary_emb.inv_freq",),
        presets=presets,
    )
    return Policy(model_type=model_type, rules=rules, checks=(check_model_axis,), family=family)


def rules(config: LlamaConfig) -> dict[str, P]:
    biases = [
        (config.qkv_bias, ("attn/q", "attn/k", "attn/v"), P("model", None)),
        (config.out_bias, ("attn/o",), P()),
        (config.mlp_bias, ("mlp/gate", "mlp/up"), P("model")),
        (config.mlp_bias, ("mlp/down",), P()),
    ]
    return {
        **vocabulary_rules(config),
        "layers/*/attn/q/kernel": P(None, "model", None),  # width, heads, head_dim
        "layers/*/attn/k/kernel": P(None, "model", None),
        "layers/*/attn/v/kernel": P(None, "model", None),
        "layers/*/attn/o/kernel": P("model", None, None),  # heads, head_dim, width
        "layers/*/mlp/gate/kernel": P(None, "model"),
        "layers/*/mlp/up/kernel": P(None, "model"),
        "layers/*/mlp/down/kernel": P("model", None),
        **{f"layers/*/{x}/bias": spec for has, names, spec in biases if has for x in names},
        "**/*norm/scale": P(),
        **ACTIVATION_RULES,
    }
