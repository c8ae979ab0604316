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
    rules: Callable[[Any], Mapping[str, P]] | None = None,
    is_carried: Callable[[Any, str], bool] | None = None,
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
      rules: from the config to the whole rule table, if there are further weights.
      is_carried: whether a stored tensor, by its name, is one that only an export needs.
    """

    def read_config(given: Settings) -> LlamaConfig:
        settings = respell(checkpoint.with_defaults({**defaults, **given}))
        is_partial = "partial_rotary_factor" in defaults
        shared = checkpoint.read_shared(settings, may_rotate_part=is_partial)
        return config(**{**shared, **read(settings)})

    def write_config(config: LlamaConfig) -> Settings:
        """A field that `write` gives as `...` is left out."""
        settings = {**checkpoint.write_shared(config), **write(config)}
        if "partial_rotary_factor" in defaults:
            settings["partial_rotary_factor"] = config.rotary_share
        return {name: value for name, value in settings.items() if value is not ...}

    family = Family(
        model=model,
        config=config,
        architecture=architecture,
        read_config=read_config,
        write_config=write_config,
        tensors=lambda config: {**checkpoint.tensors(config), **tensors(config)},
        prefix="model.",
        ignored=(".rotary_emb.inv_freq",),
        presets=presets,
        is_carried=is_carried,
    )
    table = rules or llama_rules
    return Policy(model_type=model_type, rules=table, checks=(check_model_axis,), family=family)


def llama_rules(config: LlamaConfig) -> dict[str, P]:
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
