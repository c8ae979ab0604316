"""A collective: what it carries, over which mesh axes, and for how long."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jshard.hardware.costs import collective_time, links_of
from jshard.hardware.gpu import Hardware
from jshard.inspection.compiled.groups import device_groups
from jshard.inspection.compiled.hlo import Array, Instruction

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Transfer:
    kind: str
    arrays: tuple[Array, ...]  # whole: a gather's results, or any other kind's operands
    axes: tuple[str, ...] | None  # None if its groups could not be read
    devices: int
    moved: int  # bytes that each device receives
    seconds: float
    links: tuple[str, ...]


def kind_of(instruction: Instruction) -> str | None:
    kind = instruction.opcode.removesuffix("-start")
    return kind if kind in KINDS else None


def read_transfer(
    instruction: Instruction, mesh: Mapping[str, int], hardware: Hardware
) -> Transfer:
    kind, sizes = kind_of(instruction), tuple(mesh.values())
    assert kind
    arrays = [array for operand in instruction.operands for array in operand.arrays]
    if kind == "all-gather":
        is_start = instruction.opcode.endswith("-start")
        arrays = instruction.arrays[len(arrays) * is_start :][: len(arrays)]

    count = int(np.prod(sizes))
    groups, axes = device_groups(instruction, count), None
    if groups is None:
        groups = np.arange(count)[None]
    else:
        coordinates = zip(mesh, np.unravel_index(groups, sizes or 1), strict=False)
        axes = tuple(name for name, place in coordinates if np.ptp(place, axis=1).any())
    time = collective_time(hardware, kind, groups, sum(x.bytes for x in arrays))
    return Transfer(
        kind,
        tuple(arrays),
        axes,
        groups.shape[1],
        round(time.received),
        time.seconds,
        links_of(hardware, groups),
    )
