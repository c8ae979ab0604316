"""`jshard measure`."""

from pathlib import Path
from typing import Annotated

import jax
from typer import Option

import jshard
from jshard.scripts.devices import attached_mesh
from jshard.scripts.flags import JobFlags
from jshard.scripts.inspect import check_writable, save


def measure_command(
    out: Annotated[Path | None, Option(dir_okay=False, help="Save the profile here too.")] = None,
    cpu_devices: Annotated[
        int | None, Option(min=1, max=1024, help="Measure this many simulated devices.")
    ] = None,
) -> None:
    """Time the attached devices, and print a profile for --hardware or --auto-hardware."""
    check_writable(out)
    mesh = attached_mesh(JobFlags(cpu_devices=cpu_devices))
    text = jshard.measure_hardware(list(mesh.devices.flat)).to_json()
    print(text, end="")
    if out and jax.process_index() == 0:
        save(out, text)
