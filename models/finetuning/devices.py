"""From flags to a mesh: attached devices, simulated ones, or compile-only ones."""

import dataclasses
import math
import os
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

import jshard
from jshard import ShardingError
from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import claim_host_memory, claim_memory_share
from jshard.hardware.profiles import find_hardware
from jshard.hardware.runtime import has_started
from jshard.hardware.startup import attached_devices
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.sharding.axes import ALL_AXES, AXIS_NAMES, DEFAULT_AXIS
from jshard.sharding.mesh import describe_sizes, mesh_sizes

DEFAULT_DEVICES = 8
MAX_PLANNED_DEVICES = 2**20


def parse_mesh(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.split(","):
        name, _, size = (word.strip() for word in part.partition("="))
        if name not in ALL_AXES or name in sizes or not size.removeprefix("-").isdecimal():
            raise ShardingError(
                f"Cannot read {part!r} in --mesh {text}. Give a whole number for any of "
                f"{', '.join(ALL_AXES)}, each once, as in data=4,model=2."
            )
        sizes[name] = int(size)
    rest = {} if -1 in sizes.values() else {DEFAULT_AXIS: -1}
    return dict.fromkeys(AXIS_NAMES, 1) | rest | sizes


def attached_mesh(flags: JobFlags) -> Mesh:
    sizes = parse_mesh(flags.mesh)
    if flags.offload or flags.auto:
        claim_host_memory()
    return jshard.make_mesh(**sizes, devices=start_devices(flags.cpu_devices))


def start_devices(cpu_devices: int | None) -> list[Any]:
    """Those that JAX has, or so many simulated ones."""
    if not has_started():
        if cpu_devices:
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", cpu_devices)
        # Simulated devices share a few cores, so one may keep the rest waiting past XLA's 40 s.
        os.environ["XLA_FLAGS"] = (
            "--xla_cpu_collective_call_warn_stuck_timeout_seconds=600 "
            f"--xla_cpu_collective_call_terminate_timeout_seconds=3600 {os.getenv('XLA_FLAGS', '')}"
        )
        claim_memory_share()
    devices = attached_devices()
    if not cpu_devices or (devices[0].platform, jax.local_device_count()) == ("cpu", cpu_devices):
        return devices
    if devices[0].platform != "cpu" or cpu_devices > len(devices) or jax.process_count() > 1:
        raise ShardingError(
            f"--cpu-devices {cpu_devices} comes too late: JAX has started with {len(devices)} "
            f"{devices[0].platform} devices. Leave it out, or give it before anything uses JAX."
        )
    return devices[:cpu_devices]


def simulate_by_default() -> None:
    """With no GPU, a command runs on several simulated devices."""
    is_set = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.getenv("XLA_FLAGS", "")
    if not (is_set or has_started()):
        jax.config.update("jax_num_cpu_devices", DEFAULT_DEVICES)


def target_hardware(cluster: ClusterFlags) -> Hardware | None:
    """The profile that the flags name, or None if they leave it to the attached devices."""
    return None if cluster == ClusterFlags() else _cluster_hardware(cluster)


def _cluster_hardware(cluster: ClusterFlags) -> Hardware:
    profile = find_hardware(cluster.hardware or "h100")
    per_host = cluster.gpus_per_host or profile.gpus_per_host
    return dataclasses.replace(profile, gpus_per_host=per_host)


def target_mesh(flags: JobFlags, cluster: ClusterFlags) -> AbstractMesh:
    """The shape of the cluster's mesh. Nothing but the CPU is touched."""
    if flags.cpu_devices:
        raise ShardingError("Give --cpu-devices, or --hardware and --devices, but not both.")
    jax.config.update("jax_platforms", "cpu")
    asked = parse_mesh(flags.mesh)
    fixed = abs(math.prod(asked.values()))
    per_host = _cluster_hardware(cluster).gpus_per_host
    usual = (
        per_host if DEFAULT_DEVICES % per_host and per_host < DEFAULT_DEVICES else DEFAULT_DEVICES
    )
    count = cluster.devices or (math.lcm(fixed, usual) if -1 in asked.values() else fixed)
    if count > MAX_PLANNED_DEVICES:
        raise ShardingError(
            f"{count:,} devices are over the limit of {MAX_PLANNED_DEVICES:,}. Give a smaller "
            "--devices or --mesh."
        )
    sizes = mesh_sizes(asked, count)
    if math.prod(sizes.values()) != count:
        raise ShardingError(
            f"The mesh {describe_sizes(sizes)} uses {math.prod(sizes.values())} of --devices "
            f"{count}. Make them agree, or set one axis to -1."
        )
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def compilable_mesh(flags: JobFlags, cluster: ClusterFlags, hardware: Hardware) -> Mesh:
    shape = target_mesh(flags, cluster)
    devices = jshard.absent_devices(hardware, shape.size, gpus_per_host=cluster.gpus_per_host)
    return jshard.make_mesh(**shape.shape, devices=devices)
