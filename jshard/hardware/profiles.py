"""Find a GPU's profile, from a name, a file or a device."""

import os
from typing import Any

from jshard.hardware.cards import HARDWARE
from jshard.hardware.gpu import Hardware
from jshard.hardware.profile_file import read_hardware
from jshard.utils.errors import ShardingError

__all__ = ["HARDWARE", "USABLE_MEMORY", "Hardware", "find_hardware", "hardware_of"]

# `jshard train` lets JAX take so much of a GPU.
USABLE_MEMORY = 0.92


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
    return next((h for h in HARDWARE.values() if h.device_kind == device.device_kind), None)
