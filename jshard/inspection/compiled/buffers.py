"""When each temporary buffer is alive, from two files of XLA's dump.

One gives each value its place in a temporary allocation. The other numbers the
instructions as they run, with each loop's body once, and gives each value its first and last.
"""

import re
from pathlib import Path
from typing import NamedTuple

_ALLOCATION = re.compile(r"^allocation \d+: size (\d+)(.*)\n((?: .*\n)*)", re.MULTILINE)
_VALUE = re.compile(r"<\d+ ([^\s{]+)(\{[\d,]*\})?[^>]*> \(size=(\d+),offset=(\d+)\)")
_PLACE = re.compile(r"^ +\d+:(\S+)$", re.MULTILINE)
_RANGE = re.compile(r"^ +([^\s{]+)(\{[\d,]*\}):(\d+)-(\d+)$", re.MULTILINE)
_ON_HOST = "color 5,"


class Buffer(NamedTuple):
    instruction: str  # which makes its value
    offset: int
    size: int
    first: int
    last: int


class Lifetimes(NamedTuple):
    order: list[str]  # of the instructions
    buffers: list[Buffer]


def read_lifetimes(folder: str) -> Lifetimes:
    """Empty if the compiler left no such files."""
    found = Path(folder).glob("*-live-range.txt")
    ranges = max(found, key=lambda path: path.stat().st_size, default=None)
    places = ranges and ranges.with_name(ranges.name.replace("live-range", "buffer-assignment"))
    if not (ranges and places and places.exists()):
        return Lifetimes([], [])
    text = ranges.read_text(errors="replace")
    lives = {(name, index): (int(a), int(b)) for name, index, a, b in _RANGE.findall(text)}
    buffers, base = [], 0  # The allocations are laid end to end.
    for whole, kind, values in _ALLOCATION.findall(places.read_text(errors="replace")):
        if "preallocated-temp" in kind and _ON_HOST not in kind:
            buffers += [
                Buffer(name, base + int(offset), int(size), *lives[name, index or "{}"])
                for name, index, size, offset in _VALUE.findall(values)
                if (name, index or "{}") in lives
            ]
            base += int(whole)
    return Lifetimes(_PLACE.findall(text), buffers)
