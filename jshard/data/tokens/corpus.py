"""Tokens from many files, as one array that is never in memory."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jshard.data.sources.token_files import TokenFile
from jshard.data.tokens.cache import CachedTokens

_OPEN_FILES, _TOKENS_AT_ONCE = 128, 2**20


class Corpus:
    def __init__(self, parts: Sequence[CachedTokens | np.ndarray]) -> None:
        lengths = [part.length if isinstance(part, CachedTokens) else len(part) for part in parts]
        self._parts, self._starts = parts, [0, *itertools.accumulate(lengths)]
        self._open = functools.lru_cache(_OPEN_FILES)(functools.partial(_open, parts))

    @property
    def digest(self) -> str:
        """It depends on the tokens, and not on the files' names or dates."""
        digests = (
            part.digests
            if isinstance(part, CachedTokens)
            else [hashlib.sha256(part.data).hexdigest()]
            for part in self._parts
        )
        return hashlib.sha256("".join(itertools.chain(*digests)).encode()).hexdigest()

    @property
    def is_sampled(self) -> bool:
        """Whether its digest is of only some of its tokens."""
        return any(isinstance(part, CachedTokens) and part.vocabulary for part in self._parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        found = [np.zeros(0, np.int32)]
        while start < stop:
            i = bisect.bisect_right(self._starts, start) - 1
            part, offset, end = self._parts[i], self._starts[i], min(stop, self._starts[i + 1])
            if isinstance(part, CachedTokens):
                found.append(self._open(i).read(start - offset, end - offset).astype(np.int32))
            else:
                found.append(part[start - offset : end - offset].astype(np.int32))
            start = end
        return np.concatenate(found)

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Those in this range that a file's index names."""
        first, last = (bisect.bisect_right(self._starts, x) - 1 for x in (start, stop - 1))
        found = []
        for i, offset in enumerate(self._starts[first : last + 1], first):
            if isinstance(self._parts[i], CachedTokens):
                own = self._open(i).document_starts(start - offset, stop - offset)
                found += [offset + x for x in own]
        return found

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """All of the tokens in order, each run with its position."""
        for start in range(0, len(self), _TOKENS_AT_ONCE):
            yield start, self[start : start + _TOKENS_AT_ONCE]


def _open(parts: Sequence[Any], index: int) -> TokenFile:
    part = parts[index]
    return TokenFile(part.path, part.format, part.stamp, part.vocabulary)
