"""Which devices take part in a collective, from each of HLO's ways of writing that."""

import math
import re

import numpy as np

from jshard.inspection.compiled.hlo import Instruction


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
