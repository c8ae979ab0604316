"""Tokens on disk, made once for each set of files and tokenizer.

An entry is KEY.json, which is written last, and for text also KEY.tokens. A file of tokens is only
checked, and is then read where it lies.
"""

import atexit
import contextlib
import dataclasses
import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jshard.data.files import DataFile
from jshard.utils import disk
from jshard.utils.log import log

VERSION = 1

Read = Callable[[DataFile], Iterator[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Part:
    """A run of the corpus's tokens."""

    path: Path
    format: str
    length: int
    digests: list[str]  # of each file's tokens


class Cache:
    def __init__(self, folder: Path | None, vocabulary: int) -> None:
        self.folder = (folder.expanduser() if folder else _default_folder()).absolute()
        self._vocabulary = vocabulary
        self._format = "uint16" if vocabulary <= 2**16 else "uint32"

    def part(self, files: Sequence[DataFile], how: Any, read: Read) -> Part:
        """The tokens of some text files, or of one file of tokens. `how` is what `read` does."""
        described = [VERSION, self._vocabulary, how, *map(_version_of, files)]
        entry = self.folder / f"{hashlib.sha256(json.dumps(described).encode()).hexdigest()}.json"
        place = entry.with_suffix(".tokens"), self._format
        if files[0].has_tokens:
            place = files[0].path.absolute(), files[0].format
        if part := find_entry(entry, *place):
            return part
        with disk.explained(f"keep tokens in {self.folder}", "Give another --data-cache."):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Runs that start together take turns, and the later ones find the work done.
            with disk.lock(entry.with_suffix(".lock"), math.inf) or contextlib.nullcontext():
                return find_entry(entry, *place) or self._make(entry, *place, files, read)

    def _make(
        self, entry: Path, path: Path, format: str, files: Sequence[DataFile], read: Read
    ) -> Part:
        length, digests = 0, []
        with contextlib.nullcontext() if files[0].has_tokens else disk.replacing(path) as output:
            for file in files:
                digest = hashlib.sha256()
                for tokens in read(file):
                    stored = tokens.astype(np.dtype(self._format).newbyteorder("<"))
                    digest.update(stored.data)
                    length += len(stored)
                    if output:
                        output.write(stored.data)
                digests.append(digest.hexdigest())
        saved = {"version": VERSION, "length": length, "digests": digests, "stamp": _stamp(path)}
        with disk.replacing(entry) as output:
            output.write(json.dumps(saved).encode())
        return Part(path, format, length, digests)


def _default_folder() -> Path:
    folder = disk.cache_folder()
    try:
        disk.make_writable(folder, 0o700)
    except OSError as error:  # A container's home is often read-only.
        log(f"Cannot keep tokens in {folder} ({error.strerror}). To keep them, give --data-cache.")
        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder / "tokens"


def find_entry(entry: Path, path: Path, format: str) -> Part | None:
    """None if it is missing or damaged, or its tokens have been touched."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(entry.read_bytes())
        if saved["version"] == VERSION and saved["stamp"] == _stamp(path):
            return Part(path, format, saved["length"], saved["digests"])
    return None


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _version_of(file: DataFile) -> list[Any]:
    """The time of the last change counts too: a copy can keep a file's size and its date."""
    with disk.explained(f"read {file.path}"):
        changed = file.path.stat().st_ctime_ns
        return [str(file.path.resolve()), file.format, *_stamp(file.path), changed]
