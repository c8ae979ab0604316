"""Find the profile of a card: by its name, by its devices, or in a file."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jshard.hardware.capabilities import compute_capability
from jshard.hardware.cards import HARDWARE, OTHER_KINDS
from jshard.hardware.gpu import FORMAT, VERSION, Chip, Hardware
from jshard.hardware.memory import JAX_MEMORY, memory_limit, memory_share
from jshard.hardware.topology import devices_per_host
from jshard.utils.errors import ShardingError, ShardingWarning, nearest
from jshard.utils.files.settings import read_settings_text

MAX_BYTES = 2**16
_EXAMPLE = '{"base": "h100", "network_bandwidth": 25e9}'


def find_hardware(hardware: str | os.PathLike[str] | Hardware) -> Hardware:
    """A profile, from its name or the path of its file."""
    if isinstance(hardware, Hardware):
        return hardware
    if str(hardware).lower() in HARDWARE:
        return HARDWARE[str(hardware).lower()]
    if not str(hardware).endswith(".json") and not os.path.isfile(str(hardware)):
        raise ShardingError(
            f"The hardware {hardware!r} is not one of {', '.join(HARDWARE)}, or a profile's file."
        )
    return read_hardware(hardware)


def hardware_of(device: Any) -> Hardware | None:
    """The profile of `device`. PCIe and NVL parts, slower than their namesakes, have none."""
    if device.device_kind in OTHER_KINDS:
        return HARDWARE[OTHER_KINDS[device.device_kind]]
    return next((h for h in HARDWARE.values() if h.device_kind == device.device_kind), None)


def nearest_hardware(devices: Sequence[Any]) -> Hardware:
    """The profile of `devices`, in hosts of their size.

    A card with no profile keeps its own memory and capability, and takes the rates of a card of its
    generation, or else the H100's.
    """
    profile, capability = hardware_of(devices[0]), compute_capability(devices[0])
    if profile is None:
        alike = (h for h in HARDWARE.values() if h.chip.compute_capability == capability)
        base = next(alike, HARDWARE["h100"])
        major, minor = capability or base.chip.compute_capability
        limit = memory_limit(devices)
        profile = dataclasses.replace(
            base,
            device_kind=devices[0].device_kind,
            memory_bytes=int(limit / memory_share(JAX_MEMORY)) if limit else base.memory_bytes,
            chip=dataclasses.replace(base.chip, capability=major, capability_minor=minor),
        )
    return dataclasses.replace(profile, gpus_per_host=devices_per_host(devices))


def hardware_for(devices: Sequence[Any]) -> Hardware:
    """The profile to plan with when none is named: the GPUs' own, or with no GPUs the H100's."""
    if not len(devices) or devices[0].platform == "cpu":
        return HARDWARE["h100"]
    profile = nearest_hardware(devices)
    if hardware_of(devices[0]) is None:
        warnings.warn(
            f"There is no profile of the {profile.device_kind}, so the solver uses the "
            f"{profile.name}'s rates. Make one with jshard measure, and pass it to --auto-hardware "
            "(in Python, hardware=).",
            ShardingWarning,
            stacklevel=3,
        )
    return profile


def hardware_to_schedule_for(device: Any) -> Hardware:
    """Rates that are near enough to order a step by. A CPU gets the order that an H100 would."""
    return (device and hardware_of(device)) or HARDWARE["h100"]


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
