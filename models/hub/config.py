"""A checkpoint's config.json."""

import dataclasses
from typing import Any

from jshard import ShardingError
from jshard.models.family import Settings, require
from jshard.models.hub import multimodal
from jshard.models.hub.quantized import read_quantization
from jshard.models.layers.config import Config
from jshard.models.registry import find_family, known_families, known_policy
from jshard.utils.errors import require_positive
from jshard.utils.files import hub as files

# What a new config.json must not inherit: other spellings of its fields, and code to run.
_SUPERSEDED = (
    "rope_parameters",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "transformers_weights",
    "auto_map",
    "quantization_config",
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


def read_initializer_range(source: files.Source) -> float:
    """The standard deviation of a new model's matrices."""
    settings = files.read_json(files.require_file(source, "config.json"))
    found = multimodal.text_settings(settings).get("initializer_range")
    return require_positive("initializer_range in config.json", 0.02 if found is None else found)


def _parse(settings: Settings) -> Config:
    read_quantization(settings)
    settings = multimodal.text_settings(settings)
    require(settings, "is_causal", True)
    model_type = str(settings["model_type"])
    if known_policy(model_type) is None:
        known = ", ".join(sorted([*known_families(), *multimodal.TEXT_TYPES]))
        raise ShardingError(
            f"model_type is {model_type!r}, and jshard knows {known}. To add a family, describe "
            "how it differs from Llama with jshard.models.llama_like, and give that to "
            "jshard.models.register, as docs/new-family.md shows."
        )
    return dataclasses.replace(find_family(model_type).read_config(settings), model_type=model_type)


def is_part_of(config: Config, settings: Settings) -> bool:
    """Whether `config` is of the family of a multimodal checkpoint's text model."""
    is_whole = multimodal.is_multimodal(settings)
    return is_whole and multimodal.text_settings(settings)["model_type"] == config.model_type


def settings_for(config: Config, inherited: Settings) -> dict[str, Any]:
    """A config.json that reads back as `config`, with the fields of `inherited` that it lacks."""
    family, text = find_family(config), multimodal.text_settings(inherited)
    settings = {
        # Left out, these would be the family's usual tokens, which a new model never learned.
        **({} if inherited else {"bos_token_id": None, "eos_token_id": None}),
        **_inheritable(text),
        **family.write_config(config),
        "model_type": config.model_type,
        "architectures": [family.architecture],
    }
    found, stated = _stated(_parse(settings)), _stated(config)
    if lost := [name for name, x in stated.items() if found[name] != x]:
        raise ShardingError(
            f"A {config.model_type} checkpoint cannot say {lost[0]}={getattr(config, lost[0])!r}. "
            "Create the model with a model_type that can."
        )
    if is_part_of(config, inherited):
        return multimodal.with_text_settings(_inheritable(inherited), settings)
    return settings


def _inheritable(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _SUPERSEDED}


def _stated(config: Config) -> dict[str, Any]:
    """Its fields. A preset that was cut may name layers that it no longer has."""
    fields = {name: x for name, x in vars(config).items() if name != "embedding_dropout"}
    for name in (name for name in fields if name.endswith("_layers")):
        fields[name] = [layer for layer in fields[name] if layer < config.layers]
    return fields


def context_overrides(config: Config, base: Config) -> dict[str, Any]:
    """The fields of config.json, if any, that give `base` the positions of `config`."""
    here, there = (find_family(x).write_config(x) for x in (config, base))
    names = [x for x in here if "rope" in x or x == "max_position_embeddings"]
    return {x: here[x] for x in names} if any(here[x] != there.get(x) for x in names) else {}


def with_overrides(config: Config, overrides: Settings) -> Config:
    """`config` with the positions that `context_overrides` gave."""
    try:
        found = _parse(settings_for(config, {}) | dict(overrides))
    except (KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ShardingError(f"Cannot apply {overrides} to the model's config: {error}") from error
    names = [name for name in vars(found) if "rope" in name or name == "context"]
    return dataclasses.replace(config, **{name: getattr(found, name) for name in names})
