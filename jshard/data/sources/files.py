"""The files that --data names, and the format of each."""

import dataclasses
import glob
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, Literal, get_args

from jshard.data.sources import opening
from jshard.data.sources.dataset_folder import Split, files_of_split
from jshard.data.sources.megatron import Index
from jshard.data.sources.schema import Schema
from jshard.data.sources.tables import MAX_TITLE_LINES
from jshard.data.sources.token_files import LLM_C, MEGATRON, raw_format
from jshard.utils.errors import ShardingError
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import as_path, explained

Format = Literal[
    "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "npy", "uint16", "uint32", "uint64"
]

_TOKENS = ("npy", "uint16", "uint32", "uint64")
_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".npy": "npy",
}
_BINARY: dict[Format, bytes] = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0\0|\xff{4}[\0-\xff]{2}\0\0",
    "npy": rb"\x93NUMPY",
}
_RECORDS = rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:'


@dataclasses.dataclass(frozen=True)
class DataFile:
    name: str  # as the user knows it
    path: Path  # for a pipe, a copy
    format: str  # a Format, or that of a file of tokens with an index or a header
    compression: opening.Compression | None = None
    has_chats: bool = False  # or other examples that are packed whole
    has_ids: bool = False  # Its examples are tokens already.
    is_of_large_corpus: bool = False

    @property
    def size(self) -> int:
        with explained(f"read {self.name}"):
            return self.path.stat().st_size

    @property
    def is_pipe(self) -> bool:
        return not is_url(self.name) and Path(self.name) != self.path

    @property
    def has_tokens(self) -> bool:
        return self.format in _TOKENS or self.format.startswith((MEGATRON, LLM_C))

    @property
    def has_records(self) -> bool:
        return not self.has_tokens and self.format != "text"

    @property
    def needs_template(self) -> bool:
        return self.has_chats and not self.has_ids

    @property
    def is_read_in_place(self) -> bool:
        return self.has_tokens and not self.compression

    @property
    def is_sampled(self) -> bool:
        """Whether a run starts on it without reading it through."""
        is_plain = self.format in _TOKENS and not is_url(self.path)
        return self.is_read_in_place and (self.is_of_large_corpus or not is_plain)

    def open(self) -> AbstractContextManager[tuple[IO[bytes], IO[bytes]]]:
        return opening.open_bytes(self.path, self.name, self.compression)


def find_names(patterns: Sequence[str | Path], split: Split = "train") -> list[str]:
    """The files in the order given, and those of one glob or folder by name."""
    names: list[str] = []
    for pattern in (os.path.expanduser(pattern) for pattern in patterns):
        with explained(f"read {pattern}" if not is_url(pattern) else f"read {as_path(pattern)}"):
            found = _matches(pattern, split) if pattern else []
        if not found:
            raise ShardingError(f"Cannot read {pattern or repr('')}: no file matches it.")
        names += found
    given = set(names)  # An index stands for its tokens, unless those are named too.
    pairs = ((name, _indexed_by(name)) for name in names)
    return [tokens or name for name, tokens in pairs if tokens not in given]


def _indexed_by(name: str) -> str | None:
    tokens = f"{name.removesuffix('.idx')}.bin"
    return tokens if name.endswith(".idx") and as_path(tokens).exists() else None


def _matches(pattern: str, split: Split) -> list[str]:
    path: Any = as_path(pattern)
    if path.is_dir():
        return [str(x) for x in files_of_split(path, split, _is_data)]
    if path.exists():
        return [pattern]
    if glob.escape(pattern) == pattern:  # Megatron names a pair of files by their common start.
        return [f"{pattern}.bin" if as_path(f"{pattern}.idx").exists() else pattern]
    if not is_url(pattern):
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    found = path.fs.glob(path.path, detail=True).items()
    return sorted(f"{path.protocol}://{name}" for name, x in found if x["type"] == "file")


def _suffix(name: str | Path) -> str:
    return Path(opening.COMPRESSED_SUFFIX.sub("", str(name).lower())).suffix


def _is_data(path: Path) -> str | None:
    """The format that a folder's file has by its name, if that is one of data."""
    suffix = _suffix(path)
    return _SUFFIXES.get(suffix) or {".txt": "text", ".text": "text", ".bin": "bin"}.get(suffix)


def identify(
    name: str,
    format: Format | None,
    vocabulary: int,
    scratch: Callable[[], Path],
    how: Schema | None = None,
    knows_indexes: bool = True,
) -> DataFile:
    """The format is the one given, or else what the content or the suffix shows."""
    if format is not None and format not in get_args(Format):
        raise ShardingError(f"The format {format!r} is not one of {', '.join(get_args(Format))}.")
    path, suffix = regular_file(name, scratch), _suffix(name)
    is_raw = format in _TOKENS[1:] or (format is None and suffix == ".bin")
    # Raw tokens can begin with any bytes, so it takes a suffix to call them compressed.
    is_itself = is_url(name) or path == Path(name)
    is_named_plain = is_raw and is_itself and not opening.COMPRESSED_SUFFIX.search(name)
    if knows_indexes and is_named_plain and not format and path.with_suffix(".idx").exists():
        return DataFile(name, path, MEGATRON + Index(path).dtype)
    compression = None if is_named_plain else opening.compression_of(path, name)
    with opening.open_bytes(path, name, compression, peeks=True) as (content, _):
        head = content.read(opening.HEAD_BYTES)
        shown = next((kind for kind, magic in _BINARY.items() if re.match(magic, head)), None)
        if format and shown and format != shown:
            raise ShardingError(f"{name} is in the format {shown}. Leave out --data-format.")
        found: str | None = format or shown or _SUFFIXES.get(suffix)
        is_text = not is_raw and found not in _BINARY
        opening.refuse_other_kinds(head, name, is_text=is_text)
        if found is None and is_raw:
            found = raw_format(head, content, name, vocabulary)
    found = found or _kind_of_text(head, how or Schema())
    return DataFile(name, path, "jsonl" if found == "json" else found, compression)


def _kind_of_text(head: bytes, how: Schema) -> Format:
    if re.match(_RECORDS, head):
        return "jsonl"
    lines = head.decode("utf-8-sig", "replace").lstrip().split("\n")[: MAX_TITLE_LINES + 1]
    rows = [[cell.strip().strip('"') for cell in re.split("[,;\t]", line)] for line in lines]
    return "csv" if how.has_header(rows) else "text"


def regular_file(name: str, scratch: Callable[[], Path]) -> Path:
    """A pipe can be read only once, and only forwards, so it is copied to disk."""
    with explained(f"read {name}"):
        if is_url(name):
            if not as_path(name).is_file():
                raise ShardingError(f"Cannot read {name}: there is no such file.")
            return as_path(name)
        mode = os.stat(name).st_mode
        if stat.S_ISREG(mode):
            return as_path(name)
        with open(name, "rb") as pipe:
            if not (stat.S_ISFIFO(mode) or pipe.isatty() or os.path.samefile(name, os.devnull)):
                raise ShardingError(f"{name} is a device. Give a file or a pipe.")
            with tempfile.NamedTemporaryFile(dir=scratch(), delete=False) as copy:
                shutil.copyfileobj(pipe, copy)
    return Path(copy.name)
