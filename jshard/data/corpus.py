"""All of the data's tokens, as one array that is never in memory."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jshard.data import files
from jshard.data.cache import Cache, Part
from jshard.data.default_text import DEFAULT_NAME, default_text
from jshard.data.files import DataFile, Format
from jshard.data.tokenizer import Tokenizer
from jshard.data.tokenizing import scan_tokens, tokenize
from jshard.utils.disk import explained
from jshard.utils.log import log
from jshard.utils.text import format_bytes

# Small files share a cache entry. A run that is killed while tokenizing keeps the finished entries.
_ENTRY_BYTES = 2**28
_OPEN_FILES = 128
_SECONDS_BETWEEN_LINES = 5


class Corpus:
    def __init__(self, name: str, parts: Sequence[Part | np.ndarray]) -> None:
        self.name = name
        lengths = [part.length if isinstance(part, Part) else len(part) for part in parts]
        self._parts, self._starts = parts, [0, *itertools.accumulate(lengths)]
        self._map = functools.lru_cache(_OPEN_FILES)(files.map_tokens)

    @property
    def digest(self) -> str:
        """It depends on the tokens, and not on the files' names or dates."""
        digests = (
            part.digests if isinstance(part, Part) else [hashlib.sha256(part.data).hexdigest()]
            for part in self._parts
        )
        return hashlib.sha256("".join(itertools.chain(*digests)).encode()).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        found = [np.zeros(0, np.int32)]
        while start < stop:
            i = bisect.bisect_right(self._starts, start) - 1
            part, offset = self._parts[i], self._starts[i]
            tokens = self._map(part.path, part.format) if isinstance(part, Part) else part
            found.append(tokens[start - offset : stop - offset].astype(np.int32))
            start = min(stop, self._starts[i + 1])
        return np.concatenate(found)


@dataclasses.dataclass(frozen=True)
class Reader:
    """How files become tokens. The tokenizer is asked for only if there is text."""

    vocabulary: int
    tokenizer: Callable[[], Tokenizer]
    format: Format | None = None
    field: str = "text"
    cache: Path | None = None

    def read(self, patterns: Sequence[str | Path]) -> Corpus:
        """The corpus of some files and globs, or with none, of Python's help topics."""
        if not patterns:
            pieces = files.text_document(default_text(), DEFAULT_NAME)
            return Corpus(DEFAULT_NAME, [_joined(self._tokenize(pieces))])
        found = files.find_files(patterns, self.format, self.vocabulary)
        cache, progress = Cache(self.cache, self.vocabulary), _Progress(found)
        parts: list[Part | np.ndarray] = []
        for group in _entries(found):
            read = functools.partial(self._tokens, progress=progress)
            if group[0].has_tokens:
                parts.append(cache.part(group, None, read))
            elif group[0].path.is_file():
                how = [self.tokenizer().identity, self.tokenizer().end_of_text, self.field]
                parts.append(cache.part(group, how, read))
            else:  # A pipe has no version to be found by.
                parts.append(_joined(read(group[0])))
        others = f" and {len(found) - 1:,} more files" if len(found) > 1 else ""
        return Corpus(f"{found[0].path}{others}", parts)

    def _tokenize(self, pieces: Iterator[files.Piece]) -> Iterator[np.ndarray]:
        return tokenize(pieces, self.tokenizer(), self.vocabulary)

    def _tokens(self, file: DataFile, progress: "_Progress") -> Iterator[np.ndarray]:
        if file.has_tokens:
            done = 0
            for tokens in scan_tokens(file, self.vocabulary):
                progress.show("Checking", file, done := done + tokens.nbytes)
                yield tokens
            return
        with files.open_text(file.path) as text:
            if file.format == "jsonl":
                pieces = files.jsonl_documents(text, file.path, self.field)
            else:
                pieces = files.text_document(text, file.path)
            for tokens in self._tokenize(pieces):
                progress.show("Tokenizing", file, _bytes_read(text))
                yield tokens


class _Progress:
    def __init__(self, found: Sequence[DataFile]) -> None:
        *before, self._total = itertools.accumulate(map(_size, found), initial=0)
        self._before = dict(zip(found, before, strict=True))
        self._next_line = 0.0

    def show(self, verb: str, file: DataFile, done: int) -> None:
        if time.monotonic() >= self._next_line and self._total:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            share = (self._before[file] + done) / self._total
            log(f"{verb} {file.path}: {share:.0%} of {format_bytes(self._total)} in all.")


def _bytes_read(text: TextIO) -> int:
    raw: Any = getattr(text.buffer, "fileobj", text.buffer)  # gzip's position is in what it gives
    return raw.tell() if raw.seekable() else 0


def _size(file: DataFile) -> int:
    with explained(f"read {file.path}"):
        return file.path.stat().st_size


def _entries(found: Sequence[DataFile]) -> list[list[DataFile]]:
    groups: list[list[DataFile]] = []
    room = 0
    for file in found:
        is_alone = file.has_tokens or not file.path.is_file()
        if is_alone or room <= 0:
            groups.append([])
            room = 0 if is_alone else _ENTRY_BYTES
        groups[-1].append(file)
        room -= _size(file)
    return groups


def _joined(tokens: Iterator[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int32), *tokens])
