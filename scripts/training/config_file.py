"""Flags in a TOML file: `--config`, and the copy that is saved with a run."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from jshard import ShardingError
from jshard.models import PRESETS
from jshard.scripts.empty_paths import require_named
from jshard.trainer.record import FILE as RECORD_FILE
from jshard.utils.defaults import is_given
from jshard.utils.errors import nearest
from jshard.utils.files.disk import explained
from jshard.utils.files.settings import read_settings_text
from jshard.utils.toml_text import parse_toml

VERSION = 1
MAX_CHARACTERS = 2**22
_HEADING = "# jshard train writes this file anew at each start.\n"
_FLAG_NAMES = {"settings": "set"}
_PATHS = ("data", "validation_data")
_NAMES_OR_PATHS = (
    "model",
    "adapter",
    "tokenizer",
    "chat_template",
    "compile_cache",
    "auto_hardware",
)


def _use_as_defaults(context: typer.Context, path: Path | None) -> Path | None:
    if path is None:
        return None
    if path == Path():
        raise ShardingError("--config names no file. Give it a path, or leave it out.")
    try:
        text = read_settings_text(path, MAX_CHARACTERS)
        saved = parse_toml(text)
        if text.startswith(_HEADING) and (path.parent / RECORD_FILE).exists():
            saved = _where_it_lies(saved, _absolute(path.parent))
        context.default_map = _defaults(saved, context)
    except (OSError, ValueError) as error:
        raise ShardingError(
            f"Cannot read the config file {path}: {error}\nIt is UTF-8 TOML, with a line for each "
            'flag: model = "gpt2"'
        ) from error
    return path


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        is_eager=True,
        callback=_use_as_defaults,
        help="A TOML file of flags. Those on the command line win.",
    ),
]


def _where_it_lies(saved: dict[str, Any], folder: str) -> dict[str, Any]:
    """A run's folder may have been moved or copied, with any files of the user's that are in it."""
    before = saved.get("out")

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        is_inside = isinstance(value, str) and Path(value).is_relative_to(str(before))
        return str(folder / Path(value).relative_to(str(before))) if is_inside else value

    is_same = not isinstance(before, str) or os.path.realpath(before) == os.path.realpath(folder)
    return saved if is_same else {key: moved(value) for key, value in saved.items()}


def _defaults(saved: dict[str, Any], context: typer.Context) -> dict[str, Any]:
    if (version := saved.pop("version", VERSION)) != VERSION:
        raise ShardingError(f"it has version {version!r}, and jshard reads {VERSION}")
    options: dict[str, Any] = {
        spelling: option
        for option in context.command.params
        for spelling in (*option.opts, *option.secondary_opts)
        if spelling.startswith("--") and spelling != "--config"
    }
    defaults: dict[str, Any] = {}
    for key, value in saved.items():
        spelling = f"--{key.replace('_', '-')}"
        if spelling not in options:
            known = (name.removeprefix("--") for name in options)
            raise ShardingError(f"{key!r} is not a flag. The nearest are {nearest(key, known)}")
        option = options[spelling]
        if option.name in defaults:
            raise ShardingError(f"{key!r} sets a flag that is already set")
        typed = _as_typed(key, value, option, context)
        if spelling in option.secondary_opts:
            typed = not option.process_value(context, typed)
        defaults[str(option.name)] = typed
    return defaults


def _as_typed(key: str, value: Any, option: Any, context: typer.Context) -> Any:
    """The value as it would be typed, so that 1.5 is no more a whole number here than there."""
    if isinstance(value, dict) and key in ("mesh", "set"):
        value = [f"{name}={x}" for name, x in value.items()]
        value = ",".join(value) if key == "mesh" else value
    values = value if option.multiple and isinstance(value, list) else [value]
    if not all(isinstance(x, str | int | float) for x in values):
        raise ShardingError(f"{key} must be a string, a number, true or false")
    typed = list(map(str, values)) if option.multiple else str(value)
    try:
        require_named(option, typed, option.process_value(context, typed))
    except typer.BadParameter as error:
        raise ShardingError(f"{key}: {error.message}") from error
    return typed


def flags_as_table(*groups: Any) -> dict[str, Any]:
    """Dataclasses of flags as --config takes them, with paths that work from any folder."""
    table = {}
    for name, value in (item for group in groups for item in dataclasses.asdict(group).items()):
        if not is_given(value) or value == []:  # Saved, a default would tie --auto's hands.
            continue
        if name in _PATHS:
            value = list(map(_absolute, value))
        elif isinstance(value, Path) or (name in _NAMES_OR_PATHS and _is_path(value)):
            value = _absolute(value)
        table[_FLAG_NAMES.get(name, name).replace("_", "-")] = value
    return table


def format_config(table: Mapping[str, Any]) -> str:
    import tomlkit

    return _HEADING + tomlkit.dumps({"version": VERSION, **table})


def saved_config_path(out: Path) -> Path:
    """A config.toml that the user wrote is never replaced."""
    path = out / "config.toml"
    with explained(f"read {path}"):
        is_free = not path.exists() or path.read_bytes().startswith(_HEADING.encode())
    return path if is_free else out / "config.saved.toml"


def _is_path(value: str) -> bool:
    return value not in (*PRESETS, "bytes", "off", "plain") and os.path.exists(value)


def _absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))
