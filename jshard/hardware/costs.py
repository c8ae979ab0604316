"""What a kernel and a collective cost. The replay and the solver both ask here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jshard.hardware.gpu import Hardware

# Attention's backward pass has five matmuls to the forward pass's two.
_ATTENTION_BACKWARD = 2.5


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
    return CollectiveTime(received, latency, received / bandwidth)


def kernel_seconds(
    hardware: Hardware, touched: float, kind: str = "other", flops: float = 0, bits: int = 16
) -> float:
    """The slower of touching so many bytes, and the arithmetic on operands of `bits`."""
    chip = hardware.chip
    rate = chip.cores * chip.fpus_per_core * chip.clock_ghz * 1e9
    if kind in ("matmul", "attention"):
        rate = hardware.matmul_rate(max(8, bits)) if kind == "matmul" else hardware.attention_flops
    return max(touched / hardware.memory_bandwidth, flops / rate)


def attention_flops(
    queries: Sequence[int], keys: int, *, causal: bool, backward: bool, window: int | None = None
) -> float:
    """For queries of shape `[batch, seq, heads, head_dim]`, over so many keys."""
    reach = min(window or keys, keys, queries[1])
    seen = reach - reach**2 / (2 * queries[1]) if causal else keys  # by the average query
    flops = 4 * math.prod(queries) * seen
    return flops * _ATTENTION_BACKWARD if backward else flops
