"""Files of tokens: how wide their numbers are, and reading them without mapping them.

A mapped file that is rewritten kills the process, so each read is a system call and a check.
"""

import functools
import hashlib
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jshard.data.sources.megatron import Index
from jshard.utils.errors import ShardingError
from jshard.utils.files import disk
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import explained
from jshard.utils.log import log

_TOKENS_AT_ONCE = 2**20
MEGATRON, LLM_C = "Megatron's ", "llm.c's "  # Each begins a format, and the tokens' type ends it.
# Its header has 256 integers: one of these, a version, and the count of tokens.
_LLM_C_TYPES, _LLM_C_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024
_SAMPLES, _SAMPLE_TOKENS = 4, 2**12


def raw_format(head: bytes, rest: IO[bytes], name: str, vocabulary: int) -> str:
    """The narrowest that holds the vocabulary, unless the upper part of each number is zero."""
    if dtype := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little")):
        return LLM_C + dtype
    if re.fullmatch(rb"[\t\n\r -~]{256,}", head):
        raise ShardingError(f"{name} holds text and not raw tokens. Give --data-format text.")
    while not head.strip(b"\0") and (more := rest.read(len(head))):
        head = more
    least = 2 if vocabulary <= 2**16 else 4
    width = least
    for wider in (4, 8) if head.strip(b"\0") else ():
        if wider > least and len(head) % wider == 0:
            numbers = np.frombuffer(head, np.uint8).reshape(-1, wider)
            if not numbers[:, least:].any():
                width = wider
            elif len(numbers) >= 64 and not numbers[:, : wider // 2].any():
                raise ShardingError(
                    f"{name} seems to hold big-endian or floating-point numbers. Save its tokens "
                    "as little-endian integers, or name their type with --data-format."
                )
    if width > least:
        log(f"Reading {name} as {8 * width}-bit tokens. If they are not, give --data-format.")
    return "uint16" if width == 2 else "uint32" if width == 4 else "uint64"


def _read_header(file: IO[bytes], name: Path | str, format: str) -> tuple[np.dtype, int | None]:
    """The tokens' type, and their count if the file states it. It stops at the first token."""
    if format != "npy":
        header = file.read(_LLM_C_BYTES) if format.startswith(LLM_C) else None
        count = int.from_bytes(header[8:12], "little") if header else None
        return np.dtype(format.split()[-1]).newbyteorder("<"), count
    npy = np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
    except ValueError as error:
        raise ShardingError(f"Cannot read {name} as npy tokens: {error}") from error
    if dtype.kind not in "iu" or (is_fortran and sum(size > 1 for size in shape) > 1):
        raise ShardingError(
            f"{name} holds {dtype} of shape {shape}. Tokens are integers in C order."
        )
    return dtype, int(np.prod(shape, dtype=object))


def scan_tokens(file: IO[bytes], name: str, format: str, vocabulary: int) -> Iterator[np.ndarray]:
    """All of a file's tokens, a part at a time, each checked against the vocabulary."""
    dtype, count = _read_header(file, name, format)
    done = 0
    while content := file.read(_TOKENS_AT_ONCE * dtype.itemsize):
        if len(content) % dtype.itemsize:
            raise ShardingError(f"Cannot read {name} as {format} tokens: it ends inside one.")
        tokens = np.frombuffer(content, dtype)[: None if count is None else count - done]
        _check(tokens, done, name, format, vocabulary)
        done += len(tokens)
        yield tokens
    if count is not None and done < count:
        raise ShardingError(f"Cannot read {name} as {format} tokens: it has {done:,} of {count:,}.")


def _check(tokens: np.ndarray, start: int, name: Path | str, format: str, vocabulary: int) -> None:
    if tokens.min(initial=0) < 0 or int(tokens.max(initial=0)) >= vocabulary:
        i = int(np.argmax((tokens < 0) | (tokens >= vocabulary)))
        raise ShardingError(
            f"{name}, at index {start + i}, {unknown_token(tokens[i], vocabulary)} It was read "
            f"as {format}: check its tokenizer, and --data-format."
        )


def unknown_token(token: int, vocabulary: int) -> str:
    return f"has the token {token}, but the model's vocabulary has only {vocabulary}."


class TokenFile:
    """An open file of tokens that must stay as it was when it had `stamp`.

    With a `vocabulary`, its tokens are checked as they are read.
    """

    def __init__(self, path: Path, format: str, stamp: list[Any], vocabulary: int = 0) -> None:
        self._path, self._format, self._stamp, self._vocabulary = path, format, stamp, vocabulary
        self._remote = disk.Ranges(path) if is_url(path) else None
        with explained(f"read {path}"):
            if not self._remote:
                self._descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
            self._require_unchanged()
            with disk.open_small(path) as file:
                self._dtype, count = _read_header(file, path, format)
                self._offset = file.tell()
        self.length, spare = divmod(stamp[0] - self._offset, self._dtype.itemsize)
        if (spare and count is None) or self.length < (count or 0):
            raise ShardingError(f"Cannot read {path} as {format} tokens: it is cut short.")
        self.length = self.length if count is None else count

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = (self._offset + x * self._dtype.itemsize for x in (start, stop))
        if self._remote:
            content = self._remote.read(first, last)
        else:
            with explained(f"read {self._path}"):
                content = os.pread(self._descriptor, last - first, first)
                self._require_unchanged()
        tokens = np.frombuffer(content, self._dtype)
        if self._vocabulary:
            _check(tokens, start, self._path, self._format, self._vocabulary)
        return tokens

    def sampled_digest(self) -> str:
        """Of its length and a few runs of its tokens, evenly spread."""
        digest, size = hashlib.sha256(str(self.length).encode()), min(self.length, _SAMPLE_TOKENS)
        for start in ((self.length - size) * i // (_SAMPLES - 1) for i in range(_SAMPLES)):
            digest.update(self.read(start, start + size).astype("<u4").data)
        return digest.hexdigest()

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Those in this range that an index names."""
        return self._index.starts(start, stop) if self._format.startswith(MEGATRON) else []

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self._path)

    def _require_unchanged(self) -> None:
        status = None if self._remote else os.fstat(self._descriptor)
        stamp = [status.st_size, status.st_mtime_ns] if status else disk.stamp_of(self._path)
        if stamp != self._stamp:
            raise ShardingError(
                f"{self._path} has changed since the run read it. Put back what it held, and run "
                "the same command to resume from the last checkpoint."
            )
