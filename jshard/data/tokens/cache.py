"""Tokens on disk, made once for each set of files and tokenizer.

An entry is KEY.json, which is written last, and KEY.tokens. A file of tokens is only checked, and
is then read where it lies, so its entry has no KEY.tokens.
"""

import atexit
import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jshard.data.sources.files import DataFile
from jshard.data.sources.token_files import TokenFile
from jshard.utils.files import disk
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import as_path, stamp_of
from jshard.utils.log import log

VERSION = 1
MAX_BYTES = 64 * 2**30  # or what one run reads, if that is more

# What was noticed while the tokens were made, which is told again whenever they are used.
Notes = dict[str, Any]
# It gives the tokens of each of several sources, and may add to the notes.
Make = Callable[[Notes], Iterable[Iterator[np.ndarray]]]


@dataclasses.dataclass(frozen=True)
class CachedTokens:
    """A run of the corpus's tokens."""

    path: Path
    format: str
    length: int
    digests: list[str]  # of each file's tokens
    stamp: list[Any]
    notes: Notes
    vocabulary: int = 0  # if they are yet to be checked against it


@dataclasses.dataclass(frozen=True)
class _Use:
    lock: IO[bytes]  # shared, for as long as the process lives
    entries: set[Path]


_USES: dict[Path, _Use] = {}  # by folder


class Cache:
    def __init__(self, folder: Path | None, vocabulary: int) -> None:
        self._folder, self._vocabulary = folder, vocabulary
        self.format = "uint16" if vocabulary <= 2**16 else "uint32"

    @functools.cached_property
    def folder(self) -> Path:
        folder = (as_path(self._folder) if self._folder else _default_folder()).absolute()
        with _writing(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder not in _USES:
            with contextlib.suppress(OSError):  # A cache that cannot be locked is never trimmed.
                lock = (folder / "readers.lock").open("a+b")
                atexit.register(lock.close)
                fcntl.flock(lock, fcntl.LOCK_SH)
                _USES[folder] = _Use(lock, set())
        return folder

    def trim(self) -> None:
        """Only if no other process has read from it, since a run opens its files as it goes."""
        if use := _USES.get(self.folder):
            with contextlib.suppress(OSError):
                fcntl.flock(use.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                found = self.folder.glob("[0-9a-f]" * 64 + ".json")
                disk.trim({x: [x.with_suffix(".tokens")] for x in found}, MAX_BYTES, use.entries)
            fcntl.flock(use.lock, fcntl.LOCK_SH)

    @functools.cached_property
    def scratch(self) -> Path:
        """For what a pipe gave, which no later run could find again."""
        with _writing(self.folder):
            return _temporary_folder(self.folder)

    def sampled(self, file: DataFile) -> CachedTokens:
        """A file of tokens that is not read through, and so needs no entry."""
        with disk.explained(f"read {file.name}"):
            place = file.path.absolute(), file.format
            stamp = stamp_of(file.path)
        opened = TokenFile(*place, stamp, self._vocabulary)
        digests = [opened.sampled_digest()]
        return CachedTokens(*place, opened.length, digests, stamp, {}, self._vocabulary)

    def part(self, files: Sequence[DataFile], how: Any, make: Make, format: str) -> CachedTokens:
        """The tokens of some files. `how` is all else that they depend on."""
        described = [VERSION, self._vocabulary, how, *map(_version_of, files)]
        folder = self.scratch if any(file.is_pipe for file in files) else self.folder
        entry = folder / f"{hashlib.sha256(json.dumps(described).encode()).hexdigest()}.json"
        if use := _USES.get(folder):
            use.entries.add(entry)
        is_in_place = files[0].is_read_in_place
        place = entry.with_suffix(".tokens"), format
        if is_in_place:
            place = files[0].path.absolute(), files[0].format
        if part := find_entry(entry, *place):
            return part
        # Runs that start together wait for each other, and the later ones find the work done.
        with (
            _writing(folder),
            disk.lock(entry.with_suffix(".lock"), math.inf) or contextlib.nullcontext(),
        ):
            return find_entry(entry, *place) or _make(entry, *place, make, format, is_in_place)


def _make(
    entry: Path, path: Path, format: str, make: Make, dtype: str, is_in_place: bool
) -> CachedTokens:
    length, digests = 0, []
    notes: Notes = {}
    before = stamp_of(path) if is_in_place else None  # It may change while it is checked.
    with contextlib.nullcontext() if is_in_place else disk.replacing(path) as output:
        for source in make(notes):
            digest = hashlib.sha256()
            for tokens in source:
                stored = tokens.astype(np.dtype(dtype).newbyteorder("<"))
                digest.update(stored.data)
                length += len(stored)
                if output:
                    output.write(stored.data)
            digests.append(digest.hexdigest())
    stamp = before or stamp_of(path)
    saved = {"version": VERSION, "length": length, "digests": digests, "stamp": stamp}
    with disk.replacing(entry) as output:
        output.write(json.dumps(saved | ({"notes": notes} if notes else {})).encode())
    return CachedTokens(path, format, length, digests, stamp, notes)


def _writing(folder: Path) -> contextlib.AbstractContextManager[None]:
    return disk.explained(f"keep tokens in {folder}", "Give another --data-cache.")


def _temporary_folder(parent: Path | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="temporary-", dir=parent))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _default_folder() -> Path:
    folder = disk.cache_folder()
    try:
        disk.make_writable(folder, 0o700)
    except OSError as error:  # A container's home is often read-only.
        log(f"Cannot keep tokens in {folder} ({error.strerror}). To keep them, give --data-cache.")
        folder = _temporary_folder(None)
    return folder / "tokens"


def find_entry(entry: Path, path: Path, format: str) -> CachedTokens | None:
    """None if it is missing or damaged, or its tokens have been touched."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(entry.read_bytes())
        if saved["version"] == VERSION and saved["stamp"] == stamp_of(path):
            found = saved["length"], saved["digests"], saved["stamp"], saved.get("notes", {})
            return CachedTokens(path, format, *found)
    return None


def _version_of(file: DataFile) -> list[Any]:
    """The time of the last change counts too: a copy can keep a file's size and its date."""
    with disk.explained(f"read {file.name}"):
        described = [str(file.path.resolve()), file.format, *stamp_of(file.path)]
        described += [] if is_url(file.path) else [file.path.stat().st_ctime_ns]
    # jshard 0.1 took compressed tokens for plain ones, and its entries for them must not be found.
    return [*described, file.compression] if file.has_tokens and file.compression else described
