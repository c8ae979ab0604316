"""What a kernel, a collective and a host copy cost. The replay and the solver both ask here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jshard.hardware.gpu import Hardware

# A matmul's tiles fill and drain the GPU for about this long.
# On an H100 that puts one of 1024 x 1024 x 1024 at 43% of the rate, and one of 4096 at 98%.
_RAMP_SECONDS = 4e-6
# In NCCL's own model (src/graph/tuning.cc), a launch costs as much as about 6 of a ring's steps,
# and a step between hosts twice one inside. A profile's latency is that of a ring of 8.
_LAUNCH_STEPS, _PROFILE_STEPS = 6, 7
# These three are assumed. The host takes so long to launch a kernel or a CUDA graph, and the GPU
# idles so long between two kernels. To read a value, the host waits for the GPU and then a copy.
HOST_LAUNCH_SECONDS, KERNEL_GAP_SECONDS, HOST_SYNC_SECONDS = 5e-6, 1e-6, 10e-6


class CollectiveTime(NamedTuple):
    received: float  # bytes, by each device
    latency: float
    transfer: float

    @property
    def seconds(self) -> float:
        return self.latency + self.transfer


def collective_time(
    hardware: Hardware, kind: str, groups: np.ndarray, size: float
) -> CollectiveTime:
    """One collective on a whole array of `size` bytes, among each row of the devices `groups`."""
    others = (groups.shape[1] - 1) / groups.shape[1]
    received = size * {"all-reduce": 2 * others, "collective-permute": 1}.get(kind, others)
    latency, bandwidth = hardware.link(kind, groups)
    hosts = len(np.unique(groups[0] // hardware.gpus_per_host))
    latency *= max(
        1, (_LAUNCH_STEPS + _steps(kind, groups.shape[1], hosts)) / (_LAUNCH_STEPS + _PROFILE_STEPS)
    )
    if kind == "all-to-all" and hosts > 1:  # What stays in a host goes meanwhile, by its own links.
        outside = size * (hosts - 1) / hosts
        inside = (received - outside) / hardware.host_bandwidth
        return CollectiveTime(received, latency, max(outside / bandwidth, inside))
    return CollectiveTime(received, latency, received / bandwidth)


def _steps(kind: str, devices: int, hosts: int) -> float:
    """How many hops follow one another. An all-reduce goes between hosts by a tree."""
    if kind in ("all-to-all", "collective-permute"):
        return 1
    if kind == "all-reduce":
        return 2 * (devices / hosts - 1 + 2 * math.log2(hosts))
    return devices - 1 + hosts - 1


def links_of(hardware: Hardware, groups: np.ndarray) -> tuple[str, ...]:
    """Which of a GPU's links a collective keeps busy: "host" (NVLink), "network" or both."""
    hosts = groups // hardware.gpus_per_host
    if not np.ptp(hosts, axis=1).any():
        return ("host",)
    is_one_a_host = np.diff(np.sort(hosts, axis=1), axis=1).all()
    return ("network",) if is_one_a_host else ("network", "host")


def host_copy_seconds(hardware: Hardware, size: float) -> float:
    return size / hardware.pcie_bandwidth


def kernel_seconds(
    hardware: Hardware, touched: float, kind: str = "other", flops: float = 0, bits: int = 16
) -> float:
    """The slower of touching so many bytes, and the arithmetic on operands of `bits`."""
    chip = hardware.chip
    rate = chip.cores * chip.fpus_per_core * chip.clock_ghz * 1e9
    if kind in ("matmul", "attention"):
        rate = hardware.matmul_rate(max(8, bits)) if kind == "matmul" else hardware.attention_flops
    ramp = _RAMP_SECONDS if kind == "matmul" and flops else 0
    return max(touched / hardware.memory_bandwidth, flops / rate + ramp)


def attention_flops(
    queries: Sequence[int],
    values: Sequence[int],
    *,
    causal: bool,
    backward: bool,
    window: int | None = None,
) -> float:
    """For arrays of these shapes, `[batch, seq, heads, head_dim]`."""
    keys, key_width, value_width = values[1], queries[3], values[3]
    reach = min(window or keys, keys, queries[1])
    seen = reach - reach**2 / (2 * queries[1]) if causal else keys  # by the average query
    # The backward pass makes the scores again, and two gradients of each matmul.
    widths = 3 * key_width + 2 * value_width if backward else key_width + value_width
    return 2 * math.prod(queries[:3]) * seen * widths
