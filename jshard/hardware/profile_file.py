"""Read a hardware profile's JSON file, which `Hardware.to_json` writes."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from jshard.hardware.cards import HARDWARE
from jshard.hardware.gpu import FORMAT, VERSION, Chip, Hardware
from jshard.utils.errors import ShardingError, nearest
from jshard.utils.files.settings import read_settings_text

MAX_BYTES = 2**16
_EXAMPLE = '{"base": "h100", "network_bandwidth": 25e9}'


def read_hardware(path: str | os.PathLike[str]) -> Hardware:
    """The fields that the file leaves out are those of its `base`, by default the H100."""
    try:
        text = read_settings_text(path, MAX_BYTES)
        saved = json.loads(text)
        if not isinstance(saved, dict):
            raise ValueError("it is not a JSON object")
        found = saved.pop("format", FORMAT), saved.pop("version", VERSION)
        if found[0] != FORMAT or found[1] not in range(1, VERSION + 1):
            raise ValueError(
                f"it is {found[0]!r} version {found[1]!r}, not {FORMAT!r} version 1 to {VERSION}"
            )
        if "sustained_share" in saved:  # Given alone, as in version 1, it covers contention too.
            saved.setdefault("contention", 0)
        if (name := str(saved.pop("base", "h100"))) not in HARDWARE:
            raise ValueError(f"its base {name!r} is not one of {', '.join(HARDWARE)}")
        return _changed(HARDWARE[name], {"name": Path(path).stem, **saved})
    except (OSError, ValueError, RecursionError) as error:
        raise ShardingError(
            f"Cannot read the hardware profile {path}: {error}\nA profile is JSON, like {_EXAMPLE}"
        ) from error


def _changed(base: Any, changes: dict[str, Any]) -> Any:
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(base)}
    values = {}
    for name, value in changes.items():
        if name not in types:
            raise ValueError(f"{name!r} is not a field; the nearest are {nearest(name, types)}")
        is_number = type(value) in (int, float) and math.isfinite(value)
        if types[name] is Chip and isinstance(value, dict):
            value = _changed(base.chip, value)
        elif types[name] is int and is_number and value == int(value):
            value = int(value)
        elif isinstance(value, bool) or not isinstance(
            float(value) if is_number else value, types[name]
        ):
            raise ValueError(f"{name} cannot be {value!r}")
        values[name] = value
    return dataclasses.replace(base, **values)
