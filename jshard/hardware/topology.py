"""Where devices lie in a cluster."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.sharding import AbstractMesh, Mesh


def by_host(devices: Iterable[Any]) -> list[Any]:
    """A launcher may spread processes over hosts, but a GPU's partition is its NVLink domain."""
    return sorted(devices, key=lambda d: (_partition(d), d.process_index, d.id))


def devices_of(mesh: Mesh | AbstractMesh) -> list[Any]:
    return list(mesh.devices.flat) if isinstance(mesh, Mesh) else []


def is_compile_only(device: Any) -> bool:
    return "CompileOnly" in type(device.client).__name__


def devices_per_host(devices: Sequence[Any]) -> int:
    """Several processes may share a host, and XLA gives all of a host's GPUs one partition.

    Compile-only GPUs all have the same partition, and they and CPUs have a process for each host.
    """
    is_attached_gpu = devices[0].platform == "gpu" and not is_compile_only(devices[0])
    hosts = collections.Counter(
        _partition(d) if is_attached_gpu else d.process_index for d in devices
    )
    return math.gcd(*hosts.values())


def _partition(device: Any) -> int:
    return getattr(device, "partition_index", getattr(device, "slice_index", 0))
