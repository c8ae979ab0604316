"""Whole chats packed into sequences, a bounded number of them at a time."""

import bisect
import collections
import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from jshard.data.chats.encoding import FIRST, TARGET
from jshard.data.tokens.cache import Notes
from jshard.data.tokens.corpus import Corpus

# Raise the version if chats come to be packed in another way.
VERSION = 1
_CHATS_AT_ONCE = 2**14
_OFFSET = np.dtype("<i8")


def pack(lengths: Sequence[int], seq: int) -> Iterator[list[int]]:
    """The indices in each sequence: the longest chat left, and those that best fill the rest.

    >>> list(pack([5, 4, 4, 3, 2, 2], 10))
    [[0, 3, 4], [1, 2, 5]]
    """
    waiting: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    sizes = sorted(waiting)

    def take(length: int) -> int:
        if len(waiting[length]) == 1:
            del sizes[bisect.bisect_left(sizes, length)]
        return waiting[length].popleft()

    while sizes:
        row: list[int] = []
        room = seq
        while sizes and (not row or room > 3 * sizes[-1]):
            room -= sizes[-1]
            row.append(take(sizes[-1]))
        fitting = (sizes[i] for i in reversed(range(bisect.bisect_right(sizes, room))))
        offered = (x for x in fitting for _ in range(min(len(waiting[x]), room // x)))
        yield row + [take(length) for length in _fullest(offered, room)]


def _fullest(lengths: Iterator[int], room: int) -> list[int]:
    """Those with the largest sum within `room`. Bit n of `sums` says that some of them make n."""
    sums, within, steps = 1, (2 << room) - 1, []
    for length in lengths:
        if (more := (sums | sums << length) & within) != sums:
            steps.append((length, sums))
            sums = more
        if sums >> room:  # It is full, and the short ones are saved for later gaps.
            break
    total, chosen = sums.bit_length() - 1, []
    for length, before in reversed(steps):
        if not before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen[::-1]


def packed_chats(
    chats: Corpus, seq: int, held_out: float, is_held: bool, scratch: Path, notes: Notes
) -> Iterator[np.ndarray]:
    """The sequences of the last `held_out` of the chats if `is_held`, and else of the others.

    A chat longer than `seq` loses its end, and one with no target is left out. `notes` counts both.
    """
    counts = collections.Counter(dict.fromkeys(("chats", "tokens", "targets"), 0))
    with tempfile.TemporaryFile(dir=scratch) as offsets:
        total = _write_offsets(chats, offsets)
        kept = total - math.ceil(held_out * total)
        numbers = range(kept, total) if is_held else range(kept)

        def read(number: int) -> np.ndarray:
            offsets.seek(number * _OFFSET.itemsize)
            start, stop = np.frombuffer(offsets.read(2 * _OFFSET.itemsize), _OFFSET).tolist()
            return chats[start:stop]

        def length(number: int) -> int:
            tokens = read(number)
            targets, lost = (int(np.count_nonzero(x & TARGET)) for x in np.split(tokens, [seq]))
            counts["lost_targets"] += lost
            if fault := "no_target" if not targets else "cut" if len(tokens) > seq else "":
                counts[fault] += 1
                notes[f"first_{fault}"] = min(number, notes.get(f"first_{fault}", total))
            size = min(seq, len(tokens)) if targets else 0
            counts.update(chats=int(size > 0), tokens=size, targets=targets)
            return size

        for window in _windows(numbers):
            usable = [(number, size) for number in window if (size := length(number))]
            for row in pack([size for _, size in usable], seq):
                tokens = np.concatenate([read(usable[i][0])[:seq] for i in row])
                padding = np.zeros(seq - len(tokens), np.int32)
                padding[:1] = FIRST  # It is a document of its own.
                yield np.concatenate([tokens, padding])
    notes.update(counts)


def _write_offsets(chats: Corpus, file: IO[bytes]) -> int:
    """Where each chat starts, and then where the last ends. It returns their number."""
    for start, tokens in chats.chunks():
        file.write((start + np.flatnonzero(tokens & FIRST)).astype(_OFFSET).tobytes())
    file.write(np.array(len(chats), _OFFSET).tobytes())
    return file.tell() // _OFFSET.itemsize - 1


def _windows(numbers: range) -> Iterator[list[int]]:
    """Each is spread over all of the data, which may be sorted by length or by subject."""
    count = len(numbers)
    windows = -(-count // _CHATS_AT_ONCE)
    near_golden = itertools.count(round(count * 0.618034))
    stride = next(x for x in near_golden if math.gcd(x, count) == 1) if count else 1
    for window in range(windows):
        places = range(count * window // windows, count * (window + 1) // windows)
        yield [numbers[place * stride % count] for place in places]
