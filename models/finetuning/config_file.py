"""Flags in a TOML file: `--config`, and the copy that is saved with a run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from upath import UPath

from jshard import ShardingError
from jshard.models.finetuning.parsing import as_defaults, as_keywords
from jshard.models.registry import PRESETS
from jshard.trainer.record import FILE as RECORD_FILE
from jshard.utils.files.disk import absolute, as_path, explained
from jshard.utils.files.settings import parse_toml, read_settings_text

VERSION = 1
MAX_CHARACTERS = 2**22
_HEADING = "# jshard train writes this file anew at each start.\n"
_PATHS = ("data", "validation_data", "reward")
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
    path = as_path(path)
    try:
        text = read_settings_text(path, MAX_CHARACTERS)
        saved = parse_toml(text)
        if text.startswith(_HEADING) and (path.parent / RECORD_FILE).exists():
            saved = _where_it_lies(saved, absolute(path.parent))
        if (version := saved.pop("version", VERSION)) != VERSION:
            raise ShardingError(f"it has version {version!r}, and jshard reads {VERSION}")
        context.default_map = as_defaults(saved, context) | dict(context.default_map or {})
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
        inside = Path(value).relative_to(str(before)).parts if is_inside else ()
        return "/".join([folder, *inside]) if is_inside else value

    is_same = not isinstance(before, str) or os.path.realpath(before) == os.path.realpath(folder)
    return saved if is_same else {key: moved(value) for key, value in saved.items()}


def flags_as_table(*groups: Any) -> dict[str, Any]:
    """Dataclasses of flags as --config takes them, with paths that work from any folder."""
    table = {}
    for name, value in as_keywords(*groups).items():  # Saved, a default would tie --auto's hands.
        if value == []:
            continue
        if name in _PATHS:
            value = list(map(absolute, value))
        elif (
            (name == "objective" and ":" in value)
            or isinstance(value, Path | UPath)
            or (name in _NAMES_OR_PATHS and _is_path(value))
        ):
            value = absolute(value)
        table[name.replace("_", "-")] = value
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
