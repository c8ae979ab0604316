"""One GPU: what it can do, how fast, and how it is linked to the others."""

import dataclasses
import json

import numpy as np

from jshard.utils.errors import ShardingError

# Version 2 adds the chip's capability_minor, pcie_bandwidth and contention.
FORMAT, VERSION = "jshard-hardware", 2
# The stored names, which no change to the classes may alter.
_KEYS = (
    *("name", "device_kind", "memory_bytes", "peak_flops", "matmul_flops", "attention_flops"),
    *("memory_bandwidth", "host_bandwidth", "network_bandwidth", "chip", "collective_latency"),
    *("gpus_per_host", "network_latency", "sustained_share", "pcie_bandwidth", "contention"),
)
_CHIP_KEYS = (
    *("capability", "capability_minor", "cores", "fpus_per_core", "clock_ghz", "l2_bytes"),
    *("shared_bytes_per_core", "bandwidth"),
)
# The compute capabilities from which tensor cores take each type.
BFLOAT16_CAPABILITY, FP8_CAPABILITY = (8, 0), (8, 9)
# An H100's best FP8 matmul over its best in bfloat16 (stas00/ml-engineering). Its sheet says 2.
_FP8_GAIN = 1.75
# Float64 matmuls' rate over float32 arithmetic's. Chips that are not listed have 1/64.
_FLOAT64_SHARES = {(7, 0): 1 / 2, (7, 5): 1 / 32, (8, 0): 1, (9, 0): 1, (10, 0): 1 / 2}


@dataclasses.dataclass(frozen=True)
class Chip:
    """What XLA's compiler is told of a GPU."""

    capability: int  # the major part of the compute capability
    cores: int
    fpus_per_core: int
    clock_ghz: float
    l2_bytes: int
    shared_bytes_per_core: int
    bandwidth: int
    capability_minor: int = 0

    @property
    def compute_capability(self) -> tuple[int, int]:
        return self.capability, self.capability_minor


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One GPU and its links. Rates are per second and per GPU, and are achieved ones."""

    name: str
    device_kind: str
    memory_bytes: int
    peak_flops: float  # dense 16-bit, from the data sheet: the denominator of MFU
    matmul_flops: float
    attention_flops: float  # counting causal attention at half
    memory_bandwidth: float
    host_bandwidth: float  # a collective's bus bandwidth inside a host
    network_bandwidth: float  # one adapter's, between hosts
    chip: Chip
    collective_latency: float = 30e-6
    gpus_per_host: int = 8
    network_latency: float | None = None  # of a collective between hosts, if it differs
    # Of a replay's speed, what hot chips and the slowest host leave. See docs/results.md.
    sustained_share: float = 0.8
    pcie_bandwidth: float = 50e9  # to and from host memory, each way
    # What kernels lose for each second of a collective beside them. It is fitted too.
    contention: float = 0.42

    def __post_init__(self) -> None:
        for name, value in {**vars(self), **vars(self.chip)}.items():
            if not isinstance(value, int | float):
                continue
            if not (
                value > 0 or (value == 0 and name.endswith(("latency", "minor", "contention")))
            ):
                raise ShardingError(f"The hardware's {name}={value!r} must be a positive number.")

    @property
    def has_bfloat16(self) -> bool:
        return self.chip.compute_capability >= BFLOAT16_CAPABILITY

    @property
    def has_fp8(self) -> bool:
        return self.chip.compute_capability >= FP8_CAPABILITY

    def matmul_rate(self, bits: int) -> float:
        """The FLOP/s of a large matmul whose wider operand has so many bits."""
        if bits <= 16:
            return self.matmul_flops * (_FP8_GAIN if bits <= 8 and self.has_fp8 else 1)
        if bits <= 32 and self.has_bfloat16:  # TF32 came with bfloat16, at half its rate.
            return self.matmul_flops / 2
        chip = self.chip
        float32_flops = 2 * chip.cores * chip.fpus_per_core * chip.clock_ghz * 1e9
        share = 1 if bits <= 32 else _FLOAT64_SHARES.get(chip.compute_capability, 1 / 64)
        return self.matmul_flops * min(1 / 2, share * float32_flops / self.peak_flops)

    def sustained_seconds(self, step: float, overlapped: float) -> float:
        """What to expect of a step in which collectives run beside kernels for so long."""
        return (step + self.contention * overlapped) / self.sustained_share

    def to_json(self) -> str:
        """The text of a profile, whose path can stand wherever a hardware's name does."""
        fields = {"format": FORMAT, "version": VERSION} | {x: getattr(self, x) for x in _KEYS}
        fields["chip"] = {x: getattr(self.chip, x) for x in _CHIP_KEYS}
        return json.dumps(fields, indent=2) + "\n"

    def link(self, kind: str, groups: np.ndarray) -> tuple[float, float]:
        """The latency and bandwidth of a collective among each row of the devices `groups`."""
        hosts = groups // self.gpus_per_host
        if not np.ptp(hosts, axis=1).any():
            return self.collective_latency, self.host_bandwidth
        # A ring leaves a host by the adapters of all its members there. A direct send has one.
        is_ring = kind not in ("all-to-all", "collective-permute")
        adapters = int(np.unique(hosts[0], return_counts=True)[1].min()) if is_ring else 1
        latency = self.collective_latency if self.network_latency is None else self.network_latency
        return latency, min(self.host_bandwidth, adapters * self.network_bandwidth)
