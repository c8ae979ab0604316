"""A checkpoint's config.json."""

import dataclasses
from typing import Any

from jshard import ShardingError
from jshard.models.creation import find_family
from jshard.models.family import Settings, require
from jshard.models.layers.decoder import Config
from jshard.utils.files import hub as files

# What a new config.json must not inherit: other spellings of its fields, and code to run.
_SUPERSEDED = (
    "rope_parameters",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "transformers_weights",
    "auto_map",
    "_name_or_path",
)


def read_config(source: files.Source) -> Config:
    settings = files.read_json(files.require_file(source, "config.json"))
    try:
        return _parse(settings)
    except KeyError as error:
        raise ShardingError(f"Cannot load {source}: config.json lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ShardingError(f"Cannot load {source}: in config.json, {error}") from error


def _parse(settings: Settings) -> Config:
    require(settings, "quantization_config", None)
    require(settings, "per_layer_config", None, {})
    require(settings, "is_causal", True)
    model_type = str(settings["model_type"])
    try:
        family = find_family(model_type)
    except ShardingError as error:
        raise ShardingError(f"model_type is {model_type!r}. {error}") from error
    return dataclasses.replace(family.read_config(settings), model_type=model_type)


def settings_for(config: Config, inherited: Settings) -> dict[str, Any]:
    """A config.json that reads back as `config`, with the fields of `inherited` that it lacks."""
    family = find_family(config)
    written = family.write_config(config)
    settings = {
        # Left out, these would be the family's usual tokens, which a new model never learned.
        **({} if inherited else {"bos_token_id": None, "eos_token_id": None}),
        **{name: value for name, value in inherited.items() if name not in _SUPERSEDED},
        **written,
        "model_type": config.model_type,
        "architectures": [family.architecture],
    }
    found = vars(_parse(settings))
    if lost := [
        name for name, x in vars(config).items() if found[name] != x and name != "embedding_dropout"
    ]:
        raise ShardingError(
            f"A {config.model_type} checkpoint cannot say {lost[0]}={getattr(config, lost[0])!r}. "
            "Create the model with a model_type that can."
        )
    return settings


def context_overrides(config: Config, base: Config) -> dict[str, Any]:
    """The fields of config.json, if any, that give `base` the positions of `config`."""
    here, there = (find_family(x).write_config(x) for x in (config, base))
    names = [x for x in here if "rope" in x or x == "max_position_embeddings"]
    return {x: here[x] for x in names} if any(here[x] != there[x] for x in names) else {}


def with_overrides(config: Config, overrides: Settings) -> Config:
    """`config` with the positions that `context_overrides` gave."""
    try:
        found = _parse(settings_for(config, {}) | dict(overrides))
    except (KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ShardingError(f"Cannot apply {overrides} to the model's config: {error}") from error
    names = [name for name in vars(found) if "rope" in name or name == "context"]
    return dataclasses.replace(config, **{name: getattr(found, name) for name in names})
