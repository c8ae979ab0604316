"""From flags to a mesh: attached devices, simulated ones, or absent ones."""

import logging
import math
import os

import jax
from jax.sharding import AbstractMesh, Mesh

import jshard
from jshard import ShardingError
from jshard.hardware.profiles import USABLE_MEMORY, Hardware, find_hardware
from jshard.hardware.topology import by_host
from jshard.scripts.flags import ClusterFlags, JobFlags
from jshard.sharding.mesh import ROLES, describe_sizes, mesh_sizes

DEFAULT_DEVICES = 8


def parse_mesh(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.split(","):
        name, _, size = (word.strip() for word in part.partition("="))
        if name not in ROLES or name in sizes or not size.removeprefix("-").isdecimal():
            raise ShardingError(
                f"Cannot read {part!r} in --mesh {text}. Give a whole number for any of "
                f"{', '.join(ROLES)}, each once, as in data=4,model=2."
            )
        sizes[name] = int(size)
    return {"replica": 1, "data": 1 if -1 in sizes.values() else -1, "model": 1, **sizes}


def attached_mesh(flags: JobFlags) -> Mesh:
    """The accelerators if there are any, or else simulated devices. Call it before JAX starts."""
    sizes = parse_mesh(flags.mesh)
    xla_flags = os.environ.get("XLA_FLAGS", "")
    is_count_set = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in xla_flags
    if flags.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
    if flags.cpu_devices or not is_count_set:
        jax.config.update("jax_num_cpu_devices", flags.cpu_devices or DEFAULT_DEVICES)
    # Simulated devices share a few cores, so one may keep the rest waiting past XLA's 40 seconds.
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_collective_call_warn_stuck_timeout_seconds=600 "
        f"--xla_cpu_collective_call_terminate_timeout_seconds=3600 {xla_flags}"
    )
    _quieten_cuda_plugin()
    # JAX would take only 75% of a GPU's memory. The rest of this share is for NCCL and CUDA.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_MEMORY))
    return jshard.make_mesh(**sizes, devices=by_host(jax.devices()))


def _quieten_cuda_plugin() -> None:
    """With the CUDA plugin and no GPU, JAX logs a whole traceback and then uses the CPU."""
    logging.getLogger("jax._src.xla_bridge").addFilter(_shorten_plugin_error)


def _shorten_plugin_error(record: logging.LogRecord) -> bool:
    if not record.exc_info:
        return True
    record.msg, record.args = "CUDA did not start: %s", (record.exc_info[1],)
    record.exc_info = None
    return jax.config.values["jax_platforms"] != "cpu"  # Then no GPU was wanted.


def target_hardware(cluster: ClusterFlags) -> Hardware | None:
    if cluster.hardware is None and cluster.devices is None:
        return None
    return find_hardware(cluster.hardware or "h100")


def target_mesh(flags: JobFlags, cluster: ClusterFlags) -> AbstractMesh:
    """The shape of the cluster's mesh. Nothing but the CPU is touched."""
    if flags.cpu_devices:
        raise ShardingError("Give --cpu-devices, or --hardware and --devices, but not both.")
    jax.config.update("jax_platforms", "cpu")
    asked = parse_mesh(flags.mesh)
    fixed = abs(math.prod(asked.values()))
    count = cluster.devices or (math.lcm(fixed, DEFAULT_DEVICES) if -1 in asked.values() else fixed)
    sizes = mesh_sizes(asked, count)
    if math.prod(sizes.values()) != count:
        raise ShardingError(
            f"The mesh {describe_sizes(sizes)} uses {math.prod(sizes.values())} of --devices "
            f"{count}. Make them agree, or set one axis to -1."
        )
    return AbstractMesh(tuple(sizes.values()), ROLES)


def compilable_mesh(flags: JobFlags, cluster: ClusterFlags, hardware: Hardware) -> Mesh:
    shape = target_mesh(flags, cluster)
    _quieten_cuda_plugin()
    return jshard.make_mesh(**shape.shape, devices=jshard.absent_devices(hardware, shape.size))
