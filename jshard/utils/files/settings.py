"""The text of a small file that a person edits."""

import os
from typing import Any

from jshard.utils.files.disk import as_path


def read_settings_text(path: str | os.PathLike[str], most: int) -> str:
    """UTF-8, with or without a byte-order mark. A longer file is refused without being read."""
    with as_path(path).open(encoding="utf-8-sig") as file:
        text = file.read(most + 1)
    if len(text) > most:
        raise ValueError(f"it is longer than {most:,} characters")
    return text


def parse_toml(text: str) -> dict[str, Any]:
    """It raises ValueError for what is not TOML. Unlike Python's parser, this bounds nesting."""
    import tomlkit

    try:
        return tomlkit.loads(text).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(str(error)) from error
