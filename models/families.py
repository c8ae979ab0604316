"""The known families, and their presets."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax.sharding import PartitionSpec

from jshard import ShardingError
from jshard.models.decoder import Config, Decoder
from jshard.models.family import Family
from jshard.models.gpt2 import GPT2
from jshard.models.llama import LLAMA

FAMILIES = {family.model_type: family for family in (LLAMA, GPT2)}
PRESETS: Mapping[str, Config] = types.MappingProxyType(
    {name: config for family in FAMILIES.values() for name, config in family.presets.items()}
)


def create(preset: str | Config, *, seed: int = 0, scan: bool = False, **changes: Any) -> Decoder:
    """A model with random weights, the same ones scanned or not and on any mesh.

    `changes` replace fields of the preset's config, as in `create("llama2-7b", layers=8)`. To make
    a large model in its shards, give `init_state` a function that calls this.
    """
    config = _config_of(preset)
    fields = [field.name for field in dataclasses.fields(config)]
    if unknown := sorted(changes.keys() - set(fields)):
        raise ShardingError(f"{unknown[0]!r} is not one of this model's {', '.join(fields)}.")
    config = dataclasses.replace(config, **changes)
    return family_of(config).model(config, nnx.Rngs(seed), scan=scan)


def rules(model: str | Config | Decoder) -> dict[str, PartitionSpec]:
    """A fresh copy of the rule table for a model or a preset."""
    config = _config_of(model)
    return family_of(config).rules(config)


def family_of(config: Config) -> Family:
    return next(family for family in FAMILIES.values() if isinstance(config, family.config))


def _config_of(model: str | Config | Decoder) -> Config:
    if isinstance(model, Decoder):
        return model.config
    if isinstance(model, Config):
        return model
    if not isinstance(model, str) or model not in PRESETS:
        name = repr(model) if isinstance(model, str) else f"A {type(model).__name__}"
        raise ShardingError(
            f"{name} is neither a model of jshard's nor one of the presets {', '.join(PRESETS)}. "
            "For a checkpoint, call jshard.models.load."
        )
    return PRESETS[model]
