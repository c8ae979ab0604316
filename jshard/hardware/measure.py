"""Measure a hardware profile on the devices that are attached."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jshard.hardware.compile_only import is_compile_only
from jshard.hardware.profiles import HARDWARE, Hardware, hardware_of
from jshard.hardware.topology import by_host
from jshard.utils.errors import ShardingError

_REPEATS, _CALLS = 5, 8


def measure_hardware(devices: Sequence[Any] | None = None) -> Hardware:
    """Time a matmul, a copy and all-gathers. On many hosts, call it in every process.

    What these devices cannot show, such as the network from one host, is taken from the profile of
    their kind, or else of the H100. Attention keeps that profile's ratio to matmuls.
    """
    devices = by_host(jax.devices() if devices is None else devices)
    if not devices or is_compile_only(devices[0]):
        raise ShardingError("Only attached devices can be measured. Leave out devices=.")
    known, is_cpu = hardware_of(devices[0]), devices[0].platform == "cpu"
    base = known or HARDWARE["h100"]
    # Devices that are not in one process may still share a host, as with one process for each GPU.
    processes = len({device.process_index for device in devices})
    per_host = len(devices) // processes
    if per_host == 1 and not is_cpu:
        per_host = min(len(devices), base.gpus_per_host)
    grid = np.array(devices).reshape(-1, per_host)
    mesh = Mesh(grid, ("hosts", "local"))
    side, elements = (256, 2**18) if is_cpu else (8192, 2**27)

    matmul = _seconds(lambda x: jnp.clip(x @ x.T, -1, 1), mesh, (side, side))
    copy = _seconds(lambda x: jax.lax.optimization_barrier(-x), mesh, (2 * elements,))
    rates = {"matmul_flops": 2 * side**3 / matmul, "memory_bandwidth": 8 * elements / copy}
    rates["attention_flops"] = rates["matmul_flops"] * base.attention_flops / base.matmul_flops
    if per_host > 1:
        rates["collective_latency"], rates["host_bandwidth"] = _link(mesh, "local", elements)
    if len(grid) > 1:  # Every device sends at once, so each has one adapter.
        rates["network_latency"], rates["network_bandwidth"] = _link(mesh, "hosts", elements)
    if processes > 1:  # Hosts must agree on the rates to agree on a plan.
        agreed = multihost_utils.broadcast_one_to_all(np.array([*rates.values()], np.float32))
        rates = dict(zip(rates, map(float, agreed), strict=True))

    facts: dict[str, Any] = {"name": "measured", "device_kind": devices[0].device_kind}
    if len(grid) > 1 or known is None:
        facts["gpus_per_host"] = per_host
    if known is None:
        stats = next(d for d in devices if d.process_index == jax.process_index()).memory_stats()
        facts["memory_bytes"] = (stats or {}).get(
            "bytes_limit", psutil.virtual_memory().total // per_host
        )
        facts["peak_flops"] = rates["matmul_flops"] * base.peak_flops / base.matmul_flops
    facts.update(rates)
    return dataclasses.replace(base, **facts)


def _link(mesh: Mesh, axis: str, elements: int) -> tuple[float, float]:
    """The latency and bus bandwidth of an all-gather over `axis`."""
    count = mesh.shape[axis]

    def gather(x: jax.Array) -> jax.Array:
        gathered = jax.lax.optimization_barrier(jax.lax.all_gather(x, axis))
        return x.at[0].set(gathered[-1, -1])

    latency, large = (_seconds(gather, mesh, (size,)) for size in (64, elements // count))
    return latency, 2 * (elements // count) * (count - 1) / max(large - latency, large / 2)


def _seconds(function: Callable[..., Any], mesh: Mesh, shape: tuple[int, ...]) -> float:
    """The median time of `function` on a bfloat16 array of `shape`, on every device at once."""
    spec = P(mesh.axis_names)

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    def chain(x: jax.Array) -> jax.Array:
        for _ in range(_CALLS):
            x = function(x)
        return x

    # A GPU multiplies zeros faster than it does real data.
    draw = functools.partial(
        jax.random.normal, shape=(mesh.size * shape[0], *shape[1:]), dtype=jnp.bfloat16
    )
    x = jax.jit(lambda: draw(jax.random.key(0)), out_shardings=NamedSharding(mesh, spec))()
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        chain(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / _CALLS
