"""Models of the known families, and their rule tables."""

import dataclasses
from typing import Any

from flax import nnx
from jax.sharding import PartitionSpec

from jshard import ShardingError
from jshard.models.layers.config import Config
from jshard.models.layers.decoder import Decoder, Origin
from jshard.models.lora import rules_beside
from jshard.models.nested import find_parts
from jshard.models.policy import Policy, replace_modules, table_for
from jshard.models.registry import PRESETS, config_of, find_family, find_policy


def create(preset: str | Config, *, seed: int = 0, scan: bool = False, **changes: Any) -> Decoder:
    """A model with random weights, the same ones scanned or not and on any mesh.

    `changes` replace fields of the preset's config, as in `create("llama2-7b", layers=8)`. To make
    a large model in its shards, give `init_state` a function that calls this.
    """
    config = _preset(preset.config if isinstance(preset, Decoder) else preset)
    fields = [field.name for field in dataclasses.fields(config)]
    if unknown := sorted(changes.keys() - set(fields)):
        raise ShardingError(f"{unknown[0]!r} is not one of this model's {', '.join(fields)}.")
    config = dataclasses.replace(config, **changes)
    model = find_family(config).model(config, nnx.Rngs(seed), scan=scan)
    model.origin = Origin(seed=seed)
    return replace_modules(model, find_policy(config).replacements)


def rules(model: Any) -> dict[str, PartitionSpec]:
    """A fresh copy of the rule table for a preset, or for any model that has a policy.

    For any other tree, or a function that builds one, it has the rules of each such model inside
    it, under that model's path.
    """
    table: dict[str, PartitionSpec] = {}
    for part in find_parts(_preset(model) if isinstance(model, str) else model):
        own = part.prefixed(rules_by(part.policy, part.model, config_of(part.model)))
        table |= {key: spec for key, spec in own.items() if key not in table}
    return table


def rules_by(policy: Policy, model: Any, config: Any) -> dict[str, PartitionSpec]:
    table = table_for(policy.rules, config)
    return {**rules_beside(model, table), **table} if isinstance(model, Decoder) else table


def _preset(preset: str | Config) -> Config:
    if isinstance(preset, Config):
        return preset
    if not isinstance(preset, str) or preset not in PRESETS:
        name = repr(preset) if isinstance(preset, str) else f"A {type(preset).__name__}"
        raise ShardingError(
            f"{name} is neither a model of jshard's nor one of the presets {', '.join(PRESETS)}. "
            "For a checkpoint, call jshard.models.load."
        )
    return PRESETS[preset]
