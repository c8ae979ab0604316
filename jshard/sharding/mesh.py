"""Meshes of the standard axes."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jshard.hardware.startup import widen_thread_pool
from jshard.hardware.topology import by_host
from jshard.sharding.axes import ALL_AXES, AXIS_NAMES
from jshard.utils.errors import ShardingError, ShardingWarning, require_count


def make_mesh(
    *,
    stage: int = 1,
    replica: int = 1,
    data: int = 1,
    expert: int = 1,
    context: int = 1,
    model: int = 1,
    devices: Sequence[Any] | None = None,
) -> Mesh:
    """A mesh with the axes `replica`, `data` and `model`. One size may be -1: all that is left.

    `data` is ZeRO's axis (FSDP), and `replica` repeats its shards (HSDP). Neighbours on `model`
    are neighbours in a host, where the links are fastest.

    `expert` splits the experts of a mixture, and for all else acts as more of `data`. `context`
    splits each sequence, and ZeRO stores shards over it too. `stage` splits the layers into a
    pipeline. The mesh has these three axes only where they exceed 1.
    """
    if devices is None:
        widen_thread_pool()
        devices = by_host(jax.devices())
    asked = {"replica": replica, "data": data, "expert": expert, "context": context, "model": model}
    sizes = mesh_sizes({"stage": stage, **asked}, len(devices))
    needed = math.prod(sizes.values())
    if 1 < needed < len(devices):
        warnings.warn(
            f"The mesh {describe_sizes(sizes)} leaves {len(devices) - needed} of {len(devices)} "
            "devices idle. Set one axis to -1 to use them all.",
            ShardingWarning,
            stacklevel=2,
        )
    return Mesh(np.array(devices[:needed]).reshape(tuple(sizes.values())), tuple(sizes))


def mesh_sizes(asked: dict[str, int], device_count: int) -> dict[str, int]:
    """`asked` with its -1 filled in, once it is known to fit `device_count` devices."""
    asked = _in_order(asked)
    free = [name for name, size in asked.items() if size == -1]
    if len(free) > 1:
        raise ShardingError(f"Only one mesh axis may be -1, but {' and '.join(free)} are.")
    fixed = {name: size for name, size in asked.items() if name not in free}
    for name, size in fixed.items():
        require_count(name, size)
    needed = math.prod(fixed.values())
    if device_count < needed or device_count % needed:
        raise ShardingError(
            f"The mesh {describe_sizes(asked)} does not fit {device_count} devices: "
            f"{' x '.join(map(str, fixed.values()))} = {needed}, which does not divide "
            f"{device_count}. Choose sizes that multiply to {device_count} (one may be -1), or "
            "simulate more devices with jax.config.update('jax_num_cpu_devices', N) or "
            "--cpu-devices N."
        )
    return _in_order({name: int(fixed.get(name, device_count // needed)) for name in asked})


def _in_order(sizes: dict[str, int]) -> dict[str, int]:
    """Outermost first, without the optional axes of one device."""
    absent = [x for x, size in sizes.items() if x not in AXIS_NAMES and repr(size) == "1"]
    return {name: sizes[name] for name in ALL_AXES if name in sizes and name not in absent}


def describe_sizes(sizes: dict[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def reshaped(mesh: Mesh | AbstractMesh, sizes: dict[str, int]) -> Mesh | AbstractMesh:
    """The same devices in another shape."""
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return make_mesh(**sizes, devices=list(mesh.devices.flat))
