"""The .idx file beside a .bin of Megatron's: its tokens' type, and where its documents start."""

import bisect
import functools
import struct
from pathlib import Path

import numpy as np

from jshard.utils.errors import ShardingError
from jshard.utils.files import disk

_MAGIC = b"MMIDIDX\0\0"
# The magic, a version, the type's code, and the counts of sequences and of documents' edges.
# Then come each sequence's length and its offset in bytes, and each document's first sequence.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_BLOCK, _BLOCKS_KEPT = 2048, 2048


class Index:
    """It is read a block at a time, since it may be larger than memory."""

    def __init__(self, tokens: Path) -> None:
        self._path = path = tokens.with_suffix(".idx")
        self._file = disk.Ranges(path)
        header = self._file.read(0, _HEADER.size).ljust(_HEADER.size, b"\0")
        magic, version, code, self._sequences, self._edges = _HEADER.unpack(header)
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            raise ShardingError(
                f"{path} is not Megatron's index of integer tokens, in its version 1. To read the "
                ".bin alone, give --data-format."
            )
        self.dtype = _DTYPES[code]
        self._block = functools.lru_cache(_BLOCKS_KEPT)(self._read_block)
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._edges_at = self._offsets_at + 8 * self._sequences
        is_whole = path.stat().st_size >= self._edges_at + 8 * self._edges
        if not is_whole or self._bytes() != tokens.stat().st_size:
            raise ShardingError(f"{path} does not match {tokens.name}. One of them is cut short.")

    def starts(self, start: int, stop: int) -> list[int]:
        """Those of the documents that start in this range of tokens."""
        edges = range(self._edges)
        within = (bisect.bisect_left(edges, x, key=self._start_of) for x in (start, stop))
        return list(map(self._start_of, range(*within)))

    def _start_of(self, document: int) -> int:
        sequence = self._number(self._edges_at, document)
        is_past = sequence >= self._sequences
        offset = self._size if is_past else self._number(self._offsets_at, sequence)
        return offset // np.dtype(self.dtype).itemsize

    def _bytes(self) -> int:
        self._size, last = 0, self._sequences - 1
        if last >= 0:
            at = _HEADER.size + 4 * last
            length = int.from_bytes(self._file.read(at, at + 4), "little")
            self._size = (
                self._number(self._offsets_at, last) + length * np.dtype(self.dtype).itemsize
            )
        return self._size

    def _number(self, table: int, index: int) -> int:
        return int(self._block(table + 8 * (index - index % _BLOCK))[index % _BLOCK])

    def _read_block(self, start: int) -> np.ndarray:
        content = self._file.read(start, start + 8 * _BLOCK)
        return np.frombuffer(content, "<i8", len(content) // 8)
