"""`jshard measure`."""

from pathlib import Path
from typing import Annotated

import jax
from typer import Option

import jshard
from jshard.models.finetuning.devices import start_devices
from jshard.models.finetuning.flags import CpuDevices
from jshard.scripts.commands.inspect import check_writable, save


def measure_command(
    out: Annotated[Path | None, Option(dir_okay=False, help="Save the profile here too.")] = None,
    cpu_devices: CpuDevices = None,
) -> None:
    """Time the attached devices, and print a profile for --hardware or --auto-hardware."""
    check_writable(out)
    text = jshard.measure_hardware(start_devices(cpu_devices)).to_json()
    print(text, end="")
    if out and jax.process_index() == 0:
        save(out, text)
