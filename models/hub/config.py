"""A checkpoint's config.json."""

import dataclasses
from typing import Any

from jshard import ShardingError
from jshard.models.decoder import Config
from jshard.models.families import find_family
from jshard.models.family import Settings, require
from jshard.utils import hub_files as files

# What a new config.json must not inherit: other spellings of its fields, and code to run.
_SUPERSEDED = (
    "rope_parameters",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "transformers_weights",
    "auto_map",
    "_name_or_path",
)
_DROPOUTS = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop")


def read_config(source: files.Source) -> Config:
    settings = files.read_json(files.require_file(source, "config.json"))
    try:
        return _parse(settings)
    except KeyError as error:
        raise ShardingError(f"Cannot load {source}: config.json lacks {error}.") from error
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ShardingError(f"Cannot load {source}: in config.json, {error}") from error


def dropouts_of(source: files.Source) -> dict[str, Any]:
    """The rates that transformers would train with, and jshard does not."""
    settings = files.read_json(files.require_file(source, "config.json"))
    default = 0.1 if settings.get("model_type") == "gpt2" else 0
    rates = {x: settings.get(x, default if x.endswith("pdrop") else 0) for x in _DROPOUTS}
    return {name: rate for name, rate in rates.items() if rate}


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
        # A checkpoint's dropout is not read, so it is handed on as it was.
        **{k: x for k, x in written.items() if x or k not in _DROPOUTS or not inherited},
        "model_type": config.model_type,
        "architectures": [family.architecture],
    }
    found = vars(_parse(settings))
    if lost := [name for name, x in vars(config).items() if found[name] != x and name != "dropout"]:
        raise ShardingError(
            f"A {config.model_type} checkpoint cannot say {lost[0]}={getattr(config, lost[0])!r}. "
            "Create the model with a model_type that can."
        )
    return settings
