"""Rules in a TOML file that a person can edit."""

import os
import tomllib
from pathlib import Path

from jax.sharding import PartitionSpec

from jshard.errors import ShardingError
from jshard.specs import parse_spec

VERSION = 1
MAX_BYTES = 2**22
_EXAMPLE = 'version = 1\n[rules]\n"lm_head/kernel" = "None,model"'


def read_rules(path: str | os.PathLike[str]) -> dict[str, PartitionSpec]:
    """The table in a rules file, in the file's order."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ShardingError(f"it is longer than {MAX_BYTES:,} characters")
        saved = tomllib.loads(text)
        if saved.get("version", VERSION) != VERSION:
            raise ShardingError(f"it has version {saved['version']!r}, and jshard reads {VERSION}")
        if unknown := sorted(saved.keys() - {"version", "rules"}):
            raise ShardingError(f"{unknown[0]!r} is outside the [rules] table")
        if not isinstance(saved.get("rules"), dict):
            raise ShardingError("it has no [rules] table")
        for pattern, spec in saved["rules"].items():
            if not isinstance(spec, str):
                raise ShardingError(f"the rule {pattern!r} must be a quoted pattern and spec")
        return {pattern: parse_spec(spec) for pattern, spec in saved["rules"].items()}
    except (OSError, ValueError) as error:
        raise ShardingError(
            f"Cannot read the rules file {path}: {error}\nA rules file is UTF-8 TOML:\n{_EXAMPLE}"
        ) from error
