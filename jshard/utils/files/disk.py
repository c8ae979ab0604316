"""Paths, and writing to disk: clear errors, whole files, and locks that die with their process."""

import contextlib
import fcntl
import os
import re
import tempfile
import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, cast

from upath import UPath

from jshard.utils.errors import ShardingError, ShardingWarning


@contextlib.contextmanager
def explained(action: str, fix: str = "") -> Iterator[None]:
    """Turn an OSError into `Cannot <action>: <cause>. <fix>`."""
    try:
        yield
    except OSError as error:
        raise ShardingError(f"Cannot {action}: {error.strerror or error}. {fix}".strip()) from error


def as_path(path: str | os.PathLike[str]) -> Path:
    """Every path that a user gives passes through here. So far each is a local one."""
    return cast(Path, UPath(path, protocol="")).expanduser()


def named_path(name: str, path: str | os.PathLike[str]) -> Path:
    """An empty string, as an unset variable leaves, would otherwise mean the working folder."""
    if not os.fspath(path).strip():
        raise ShardingError(f"{name}= is empty. Give it a path.")
    require_local(f"{name}=", path)
    return as_path(path)


def require_local(option: str, path: str | os.PathLike[str]) -> None:
    """`Path` drops one of a URL's slashes, and would make a folder called `s3:`."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
        raise ShardingError(
            f"{option} is a URL, and jshard takes only local paths. Mount the bucket, or copy "
            "the files."
        )


def make_writable(folder: Path, mode: int = 0o777) -> None:
    """Make `folder` if need be, and find out now if it cannot be written to."""
    folder.mkdir(mode=mode, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "jshard")


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk itself."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that becomes `path` only once all of it is written."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def lock(path: Path, seconds: float) -> IO[bytes] | None:
    """A file that holds the lock until it is closed, or None if another held it for `seconds`."""
    file, deadline = path.open("ab"), time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                return None
            time.sleep(0.1)
        except OSError as error:  # Lustre, for one, may be mounted without locks.
            message = f"Cannot lock {path} ({error.strerror}), so start only one run at a time."
            warnings.warn(message, ShardingWarning, stacklevel=2)
            return file


def trim(entries: Mapping[Path, Sequence[Path]], limit: int, spared: Collection[Path] = ()) -> None:
    """Delete a cache's least recently used entries, with their further files, down to `limit`."""
    with contextlib.suppress(OSError):  # Another run may be doing the same.
        used = {entry: max(entry.stat().st_atime, entry.stat().st_mtime) for entry in entries}
        files = {
            entry: [x for x in (entry, *more) if x.exists()] for entry, more in entries.items()
        }
        total = sum(x.stat().st_size for own in files.values() for x in own)
        for entry in sorted(entries.keys() - set(spared), key=used.__getitem__):
            for path in files[entry] if total > limit else ():
                total -= path.stat().st_size
                path.unlink()
