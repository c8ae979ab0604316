"""Paths, and writing to disk: clear errors, whole files, and locks that die with their process."""

import contextlib
import fcntl
import io
import os
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

from upath import UPath

from jshard.utils.errors import ShardingError, ShardingWarning
from jshard.utils.files.buckets import as_os_errors, bucket_path, is_url


@contextlib.contextmanager
def explained(action: str, fix: str = "") -> Iterator[None]:
    """Turn an OSError into `Cannot <action>: <cause>. <fix>`."""
    try:
        with as_os_errors():
            yield
    except OSError as error:
        raise ShardingError(f"Cannot {action}: {error.strerror or error}. {fix}".strip()) from error


def as_path(path: str | os.PathLike[str]) -> Path:
    """Every path that a user gives passes through here. One in a bucket has no `__fspath__`."""
    if is_url(path):
        return cast(Path, path if getattr(path, "protocol", "") else bucket_path(path))
    return cast(Path, UPath(path, protocol="")).expanduser()


def named_path(name: str, path: str | os.PathLike[str]) -> Path:
    """An empty string, as an unset variable leaves, would otherwise mean the working folder."""
    if not str(path).strip():
        raise ShardingError(f"{name}= is empty. Give it a path.")
    return as_path(path)


def absolute(path: str | os.PathLike[str]) -> str:
    return str(as_path(path)) if is_url(path) else os.path.abspath(os.path.expanduser(path))


def require_local(option: str, path: str | os.PathLike[str]) -> None:
    """`Path` drops one of a URL's slashes, and would make a folder called `s3:`."""
    if is_url(path):
        raise ShardingError(f"{option} is a URL, and takes only a local path.")


def stamp_of(path: Path) -> list[Any]:
    """What changes when a file does."""
    if is_url(path):
        info = cast(Any, path).fs.info(cast(Any, path).path)
        return [info["size"], info.get("ETag") or info.get("generation")]
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def open_small(path: Path) -> IO[bytes]:
    """For a few small reads. By default, fsspec would fetch 50 MiB for each."""
    options: Any = {"block_size": 2**16} if is_url(path) else {}
    return cast(IO[bytes], path.open("rb", **options))


class Ranges:
    """A file of which any thread may read a part. In a bucket, it fails if the file changes."""

    def __init__(self, path: Path) -> None:
        self._path, self._own = path, threading.local()

    def read(self, start: int, stop: int) -> bytes:
        with explained(f"read {self._path}"):
            if not hasattr(self._own, "file"):
                exactly: Any = {"cache_type": "none"} if is_url(self._path) else {"buffering": 0}
                self._own.file = self._path.open("rb", **exactly)
                weakref.finalize(self, self._own.file.close)
            self._own.file.seek(start)
            return cast(bytes, self._own.file.read(stop - start))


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
    if is_url(path):  # An object appears whole, or not at all.
        yield (buffer := io.BytesIO())
        path.write_bytes(buffer.getvalue())
        return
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
