"""`--auto`: the flags as a question to the solver."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from jshard import ShardingError
from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import planned_memory, usable_memory
from jshard.hardware.profiles import find_hardware, hardware_for
from jshard.hardware.topology import devices_of, devices_per_host
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.optimizers import Optimizer, make_optimizer
from jshard.sharding.rules import Table
from jshard.solver.search.request import Request
from jshard.solver.solve import make_request
from jshard.utils.runtime import processes

_UNITS = {
    "": 1,
    "b": 1,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "mib": 2**20,
    "gib": 2**30,
    "tib": 2**40,
}


def request_for(
    flags: JobFlags,
    loss: Callable[..., Any],
    create: Callable[[], Any],
    batch: Any,
    mesh: Mesh | AbstractMesh,
    hardware: Hardware | None,
    overrides: Table,
    settings: dict[str, Any],
    optimizer: Optimizer = "adamw",
) -> Request:
    memory, devices = parse_bytes(flags.memory), devices_of(mesh)
    profile = _profile(flags, hardware, devices)
    if memory is None:  # Hosts must agree on the limit to agree on a plan.
        memory = planned_memory(min(processes.gather(usable_memory(profile, devices))))
    tx = make_optimizer(1e-4, 1000, optimizer)
    return make_request(
        loss,
        create,
        batch,
        mesh,
        profile,
        memory,
        overrides,
        tx=tx,
        **settings,
    )


def _profile(flags: JobFlags, hardware: Hardware | None, devices: list[Any]) -> Hardware:
    """--auto-hardware gives the rates, but the devices say how many of them share a host."""
    if not flags.auto_hardware:
        return hardware or hardware_for(devices)
    profile = find_hardware(flags.auto_hardware)
    if hardware:
        return dataclasses.replace(profile, gpus_per_host=hardware.gpus_per_host)
    if devices and devices[0].platform != "cpu":
        return dataclasses.replace(profile, gpus_per_host=devices_per_host(devices))
    return profile


def parse_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\d\d?)?)\s*([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise ShardingError(
            f"Cannot read --memory {text}. Give bytes, or a size like 70GiB or 75GB."
        )
    return int(float(found[1]) * _UNITS[found[2]])
