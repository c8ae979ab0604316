"""What jshard knows of each GPU: how fast it is, and how to describe it to XLA."""

import dataclasses
import os
from typing import Any

import numpy as np

from jshard.utils.errors import ShardingError

# `jshard train` lets JAX take so much of a GPU.
USABLE_MEMORY = 0.92


@dataclasses.dataclass(frozen=True)
class Chip:
    """From the device descriptions that XLA ships, in xla/backends/gpu/target_config."""

    capability: int
    cores: int
    fpus_per_core: int
    clock_ghz: float
    l2_bytes: int
    shared_bytes_per_core: int
    bandwidth: int


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One GPU and its links. Rates are per second and per GPU, and are achieved ones."""

    name: str
    device_kind: str
    memory_bytes: int
    peak_flops: float  # dense bfloat16, from the data sheet: the denominator of MFU
    matmul_flops: float
    attention_flops: float  # counting causal attention at half
    memory_bandwidth: float
    host_bandwidth: float  # a collective's bus bandwidth inside a host
    network_bandwidth: float  # one adapter's, between hosts
    chip: Chip
    collective_latency: float = 30e-6
    gpus_per_host: int = 8
    network_latency: float | None = None  # of a collective between hosts, if it differs
    sustained_share: float = 0.8  # of the predicted speed, what long runs reach; see docs/solver.md

    def __post_init__(self) -> None:
        for name, value in {**vars(self), **vars(self.chip)}.items():
            if not isinstance(value, int | float):
                continue
            if not (value > 0 or (value == 0 and name.endswith("latency"))):
                raise ShardingError(f"The hardware's {name}={value!r} must be a positive number.")

    def to_json(self) -> str:
        """The text of a profile, whose path can stand wherever a hardware's name does."""
        from jshard.hardware.profile_file import hardware_to_json

        return hardware_to_json(self)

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


_H100 = Hardware(
    "h100",
    "NVIDIA H100 80GB HBM3",
    memory_bytes=84_929_347_584,
    peak_flops=989.4e12,
    matmul_flops=700e12,
    attention_flops=500e12,
    memory_bandwidth=2.7e12,
    host_bandwidth=360e9,
    network_bandwidth=47e9,
    chip=Chip(9, 132, 128, 1.98, 52_428_800, 233_472, 3_352_320_000_000),
)
# Where nothing was measured, an achieved rate is the H100's share of the data sheet's.
HARDWARE = {
    hardware.name: hardware
    for hardware in (
        Hardware(
            "a100",
            "NVIDIA A100-SXM4-80GB",
            memory_bytes=85_100_068_864,
            peak_flops=312e12,
            matmul_flops=221e12,
            attention_flops=158e12,
            memory_bandwidth=1.64e12,
            host_bandwidth=240e9,
            network_bandwidth=23.5e9,
            chip=Chip(8, 108, 64, 1.41, 41_943_040, 167_936, 2_039_040_000_000),
        ),
        _H100,
        dataclasses.replace(
            _H100,
            name="h200",
            device_kind="NVIDIA H200",
            memory_bytes=151_397_597_184,
            memory_bandwidth=3.87e12,
            chip=dataclasses.replace(_H100.chip, bandwidth=4_800_000_000_000),
        ),
        # Speed is taken to go as the cube root of the power limit, which is 700 W for the others.
        dataclasses.replace(
            _H100,
            name="h100-500w-hbm2e",
            device_kind="NVIDIA H100",
            memory_bytes=95 * 2**30,
            matmul_flops=626e12,
            attention_flops=447e12,
            memory_bandwidth=1.93e12,
            chip=dataclasses.replace(_H100.chip, bandwidth=2_400_000_000_000),
        ),
        Hardware(
            "b200",
            "NVIDIA B200",
            memory_bytes=191_502_876_672,
            peak_flops=2250e12,
            matmul_flops=1590e12,
            attention_flops=1140e12,
            memory_bandwidth=6.18e12,
            host_bandwidth=720e9,
            network_bandwidth=47e9,
            chip=Chip(10, 148, 128, 1.965, 132_644_864, 233_472, 7_672_320_000_000),
        ),
    )
}


def find_hardware(hardware: str | os.PathLike[str] | Hardware) -> Hardware:
    """A profile, from its name or the path of its file."""
    if isinstance(hardware, Hardware):
        return hardware
    if str(hardware).lower() in HARDWARE:
        return HARDWARE[str(hardware).lower()]
    if not str(hardware).endswith(".json") and not os.path.isfile(str(hardware)):
        raise ShardingError(
            f"The hardware {hardware!r} is not one of {', '.join(HARDWARE)}, or a profile's file."
        )
    from jshard.hardware.profile_file import read_hardware

    return read_hardware(hardware)


def hardware_of(device: Any) -> Hardware | None:
    """The profile of `device`. PCIe and NVL parts, slower than their namesakes, have none."""
    return next((h for h in HARDWARE.values() if h.device_kind == device.device_kind), None)
