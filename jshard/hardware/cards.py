"""The GPUs that jshard knows by name."""

import dataclasses

from jshard.hardware.gpu import Chip, Hardware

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
