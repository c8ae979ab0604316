"""The files that --data names, and the documents or tokens in them."""

import contextlib
import dataclasses
import glob
import gzip
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np

from jshard.utils.disk import explained
from jshard.utils.errors import ShardingError, nearest

Format = Literal["text", "jsonl", "npy", "uint16", "uint32"]
# Where it came from, for a message, and some text of a document. None ends the document.
Piece = tuple["Place", str | None]

MAX_LINE = 2**26
# A tokenizer's working memory is many times its input, so it gets a piece at a time.
_PIECE = 2**18
_BLANK = " \t\n"
_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".npy": "npy",
}


@dataclasses.dataclass(frozen=True)
class Place:
    path: Path | str
    line: int
    is_running_text: bool = True  # whether a newline in the text is one in the file

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"


@dataclasses.dataclass(frozen=True)
class DataFile:
    path: Path
    format: Format

    @property
    def has_tokens(self) -> bool:
        return self.format not in ("text", "jsonl")


def find_files(
    patterns: Sequence[str | Path], format: Format | None, vocabulary: int
) -> list[DataFile]:
    """The files in the order given, and those of one glob by name."""
    files = []
    for pattern in (os.path.expanduser(pattern) for pattern in patterns):
        paths = [pattern]
        if not os.path.exists(pattern) and glob.escape(pattern) != pattern:
            paths = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        if not paths:
            raise ShardingError(f"Cannot read {pattern}: no file matches it.")
        if os.path.isdir(paths[0]):
            example = os.path.join(pattern, "*.jsonl")
            raise ShardingError(f"Cannot read {pattern}: Is a directory. Give a glob: '{example}'.")
        files += [DataFile(Path(p), format or _format_of(p, vocabulary)) for p in paths]
    return files


def _format_of(path: str, vocabulary: int) -> Format:
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix == ".bin":
        return "uint16" if vocabulary <= 2**16 else "uint32"
    return _SUFFIXES.get(suffix, "text")


def map_tokens(path: Path, format: str) -> np.ndarray:
    """A file of tokens as one flat array, of which nothing is read yet."""
    with explained(f"read {path}"):
        size = path.stat().st_size
        try:
            if format != "npy":
                dtype = np.dtype(format).newbyteorder("<")
                return np.memmap(path, dtype, "r") if size else np.zeros(0, dtype)
            tokens = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise ShardingError(f"Cannot read {path} as {format} tokens: {error}") from error
    if tokens.dtype.kind not in "iu" or not tokens.flags.c_contiguous:
        raise ShardingError(
            f"{path} holds {tokens.dtype} of shape {tokens.shape}. Tokens are integers in C order."
        )
    return tokens.reshape(-1)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as surrogates, for `check_text` to find the line of."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with (
            explained(f"read {path}"),
            opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file,
        ):
            yield file
    except (EOFError, zlib.error) as error:
        raise ShardingError(f"Cannot read {path}: {error}.") from error


def check_text(text: str, place: Place) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = place.line + place.is_running_text * text.count("\n", 0, error.start)
        raise ShardingError(
            f"{place.path} is not UTF-8 text, at line {line}. Save it as UTF-8."
        ) from None


def read_pieces(file: TextIO, name: Path | str) -> Iterator[tuple[Place, str]]:
    """All of the text, in pieces that end where a line does, unless the line is very long."""
    line = 1
    while text := file.read(_PIECE) + file.readline(_PIECE):
        check_text(text, Place(name, line))
        yield Place(name, line), text
        line += text.count("\n")


def text_document(file: TextIO, name: Path | str) -> Iterator[Piece]:
    """The file as one document. Blank lines at its two ends are not part of it."""
    blank, has_begun = "", False
    for start, piece in read_pieces(file, name):
        place, text = Place(name, start.line - blank.count("\n")), blank + piece
        if not has_begun:
            skipped = text.rfind("\n", 0, len(text) - len(text.lstrip(_BLANK))) + 1
            place, text = Place(name, place.line + text.count("\n", 0, skipped)), text[skipped:]
        # What is blank is held back until more follows, but no more of it than a piece.
        end = max(len(text.rstrip(_BLANK)), len(text) - _PIECE)
        blank = text[end:]
        if end:
            has_begun = True
            yield place, text[:end]
    if has_begun:
        yield place, None


def jsonl_documents(file: TextIO, name: Path | str, field: str) -> Iterator[Piece]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
        place = Place(name, number, is_running_text=False)
        if len(line) > MAX_LINE:
            raise ShardingError(f"{place} is over the limit of {MAX_LINE:,} characters.")
        check_text(line, place)
        line = line.removeprefix("\ufeff")  # Files that were joined keep their marks.
        if line.strip() and (text := _field(line, field, place)):
            yield from ((place, text[i : i + _PIECE]) for i in range(0, len(text), _PIECE))
            yield place, None


def _field(line: str, field: str, place: Place) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ShardingError(
            f"{place} is not JSON: {getattr(error, 'msg', error)}. JSON Lines has one object on "
            "each line; for plain text, pass --data-format text."
        ) from None
    if not isinstance(record, dict):
        raise ShardingError(f'{place} is not a JSON object, such as {{"{field}": "..."}}.')
    if field not in record:
        others = f" Name one with --field, such as {nearest(field, record)}." if record else ""
        raise ShardingError(f"{place} has no field {field!r}.{others}")
    text = record[field]
    if not isinstance(text, str):
        raise ShardingError(f"{place}: the field {field!r} is {json.dumps(text)[:40]}, not text.")
    check_text(text, place)  # JSON can spell half of a surrogate pair.
    return text
