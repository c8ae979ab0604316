"""A collective: what it carries, between which devices, and for how long."""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from jshard.hardware.costs import collective_time, links_of
from jshard.hardware.gpu import Hardware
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


def _numbers(text: str) -> list[int]:
    return [int(x) for x in re.findall(r"\d+", text)]


def _iota(text: str) -> np.ndarray:
    """`[2,4]T(1,0)`: count up in that shape, transpose, and flatten."""
    shape, _, order = text.partition("T")
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (ids.transpose(_numbers(order)) if order else ids).ravel()


def _mesh_groups(axes: str, devices: str | None, chosen: str) -> np.ndarray:
    """`mesh['a'=2,'b'=4] {'b'}`. `'b':(2)2` is the part of size 2 that follows a part of size 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    ids = np.arange(math.prod(sizes.values()))
    offsets = np.zeros(1, int)
    is_first = np.ones(len(ids), bool)
    for name, ahead, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", chosen):
        size = int(size or sizes[name])
        inner = math.prod(list(sizes.values())[list(sizes).index(name) :])
        stride = inner // (int(ahead or 1) * size)
        offsets = (offsets[:, None] + stride * np.arange(size)).ravel()
        is_first &= ids // stride % size == 0
    groups = ids[is_first, None] + offsets
    if devices:
        return (_iota(devices) if "[" in devices else np.array(_numbers(devices)))[groups]
    return groups


def device_groups(instruction: Instruction, device_count: int) -> np.ndarray | None:
    """A row of device positions for each group or permuted pair. None if they cannot be read."""
    text = instruction.attributes
    if match := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]*\})?\}", text):
        rows = [_numbers(row) for row in re.findall(r"\{([^{}]*)\}", match[1] or "")]
        is_even = len({len(row) for row in rows}) <= 1
        return np.array(rows or [list(range(device_count))]) if is_even else None
    if match := re.search(r"replica_groups=(\[[\d,]*\])<=(\[[\d,]*\](?:T\([\d,]*\))?)", text):
        return _iota(match[2]).reshape(_numbers(match[1]))
    pattern = r"replica_groups=mesh\[([^\]]*)\](?:,? device_ids=\((\S*)\))? \{([^}]*)\}"
    if match := re.search(pattern, text):
        return _mesh_groups(*match.groups())
    return None
