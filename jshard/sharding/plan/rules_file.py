"""Rules in a TOML file that a person can edit."""

import json
import os
from typing import Any

from jax.sharding import PartitionSpec

from jshard.sharding.layout import ModelLayout
from jshard.sharding.mesh import describe_sizes
from jshard.sharding.plan.as_rules import rules_of
from jshard.sharding.plan.saving import newer_settings, version_needed
from jshard.sharding.specs import format_spec, parse_spec
from jshard.utils.errors import ShardingError
from jshard.utils.files.settings import parse_toml, read_settings_text
from jshard.utils.partition_specs import without

# Version 2 adds the [layout] table. Version 3 adds to its settings, and is written only with those.
VERSIONS = (1, 2, 3)
MAX_BYTES = 2**22
MAX_COUNT = 2**24
_EXAMPLE = 'version = 1\n[rules]\n"lm_head/kernel" = "None,model"'
_LAYOUT = {
    "mesh": str,
    "zero": int,
    "microbatches": int,
    "remat": str,
    "context_method": str,
    "virtual_stages": int,
    "offload": list,
    "no_zero": list,
    "batch": int,
    "seq": int,
}


def read_rules(path: str | os.PathLike[str]) -> dict[str, PartitionSpec]:
    """The table in a rules file, in the file's order."""
    return read_rules_file(path)[0]


def read_rules_file(
    path: str | os.PathLike[str],
) -> tuple[dict[str, PartitionSpec], dict[str, Any] | None]:
    """The table, and the settings in [layout] if the file is a whole plan."""
    try:
        text = read_settings_text(path, MAX_BYTES)
        saved = parse_toml(text)
        if (version := saved.get("version", 1)) not in VERSIONS:
            raise ShardingError(f"it has version {version!r}, and jshard reads 1 to 3")
        layout = _checked_layout(saved.pop("layout", None), version) if version > 1 else None
        if unknown := sorted(saved.keys() - {"version", "rules"}):
            raise ShardingError(f"{unknown[0]!r} is outside the [rules] table")
        if not isinstance(saved.get("rules"), dict):
            raise ShardingError("it has no [rules] table")
        for pattern, spec in saved["rules"].items():
            if not isinstance(spec, str):
                raise ShardingError(f"the rule {pattern!r} must be a quoted pattern and spec")
        return {pattern: parse_spec(spec) for pattern, spec in saved["rules"].items()}, layout
    except (OSError, ValueError) as error:
        raise ShardingError(
            f"Cannot read the rules file {path}: {error}\nA rules file is UTF-8 TOML:\n{_EXAMPLE}"
        ) from error


def _checked_layout(layout: Any, version: int) -> dict[str, Any]:
    if not isinstance(layout, dict):
        raise ShardingError(f"version {version} needs a [layout] table, and it has none")
    for name, value in layout.items():
        if name not in _LAYOUT:
            raise ShardingError(f"{name!r} in [layout] is not one of {', '.join(_LAYOUT)}")
        items = value if isinstance(value, list) else ()
        if type(value) is not _LAYOUT[name] or not all(isinstance(x, str) for x in items):
            wanted = {str: "quoted text", int: "a whole number", list: "a list of patterns"}
            raise ShardingError(f"{name} in [layout] must be {wanted[_LAYOUT[name]]}")
        if type(value) is int and not (name != "zero") <= value <= MAX_COUNT:
            raise ShardingError(f"{name} = {value} in [layout] is out of range")
    return layout


def format_rules(plan: ModelLayout, *, batch: int | None = None, seq: int | None = None) -> str:
    table, exempt = rules_of(plan)
    layout = {
        "mesh": describe_sizes(dict(plan.mesh.shape)),
        **{name: getattr(plan, name) for name in ("zero", "microbatches", "remat")},
        **newer_settings(plan),
        "no_zero": exempt or None,
        "batch": batch,
        "seq": seq,
    }
    # In an activation's spec, `data` brings `replica` with it.
    implied = [name for name in plan.axes.replicas if plan.mesh.shape[name] == 1]
    lines = [
        "# A whole plan: with `--rules`, it takes the place of the model's own table.",
        f"version = {version_needed(plan)}",
        "\n[layout]",
        *(f"{name} = {_toml(value)}" for name, value in layout.items() if value is not None),
        "\n[rules]  # The first match wins. ZeRO adds the batch's axes to how a weight is stored.",
        *(f"{_toml(k)} = {_toml(format_spec(without(v, implied)))}" for k, v in table.items()),
    ]
    return "\n".join(lines) + "\n"


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
