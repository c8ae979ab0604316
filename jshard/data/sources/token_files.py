"""Files of tokens: how wide their numbers are, and reading them without mapping them.

A mapped file that is rewritten kills the process, so each read is a system call and a check.
"""

import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

import numpy as np

from jshard.utils.errors import ShardingError
from jshard.utils.files.disk import explained
from jshard.utils.log import log

_TOKENS_AT_ONCE = 2**20
_LLM_C_HEADERS = tuple(number.to_bytes(4, "little") for number in (20240520, 20240801))


def raw_format(
    head: bytes, rest: IO[bytes], name: str, vocabulary: int
) -> Literal["uint16", "uint32", "uint64"]:
    """The narrowest that holds the vocabulary, unless the upper part of each number is zero."""
    if head.startswith(_LLM_C_HEADERS):
        raise ShardingError(f"{name} has llm.c's header. Remove its first 1,024 bytes.")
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
        return np.dtype(format).newbyteorder("<"), None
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
        if tokens.min(initial=0) < 0 or int(tokens.max(initial=0)) >= vocabulary:
            i = int(np.argmax((tokens < 0) | (tokens >= vocabulary)))
            raise ShardingError(
                f"{name}, at index {done + i}, {unknown_token(tokens[i], vocabulary)} It was read "
                f"as {format}: check its tokenizer, and --data-format."
            )
        done += len(tokens)
        yield tokens
    if count is not None and done < count:
        raise ShardingError(f"Cannot read {name} as npy tokens: it has {done:,} of {count:,}.")


def unknown_token(token: int, vocabulary: int) -> str:
    return f"has the token {token}, but the model's vocabulary has only {vocabulary}."


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


class TokenFile:
    """An open file of tokens that must stay as it was when it had `stamp`."""

    def __init__(self, path: Path, format: str, stamp: list[int]) -> None:
        self._path, self._stamp = path, stamp
        with explained(f"read {path}"):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._require_unchanged()
            with open(self._descriptor, "rb", closefd=False) as file:
                self._dtype, _ = _read_header(file, path, format)
                self._offset = file.tell()

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        with explained(f"read {self._path}"):
            found = os.pread(self._descriptor, (stop - start) * width, self._offset + start * width)
            self._require_unchanged()
        return np.frombuffer(found, self._dtype)

    def _require_unchanged(self) -> None:
        if stamp_of(os.fstat(self._descriptor)) != self._stamp:
            raise ShardingError(
                f"{self._path} has changed since the run read it. Put back what it held, and run "
                "the same command to resume from the last checkpoint."
            )
