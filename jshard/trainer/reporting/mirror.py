"""Logs for a bucket, whose objects cannot be appended to: written here, and copied there."""

import contextlib
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from jshard.utils.files import disk
from jshard.utils.files.buckets import as_os_errors

_SECONDS_BETWEEN_COPIES = 60


class Mirror:
    def __init__(self, remote: Any, continued: str, may_write: Any) -> None:
        """The file `continued` starts as it is there. `may_write` raises an OSError if not."""
        self.local = Path(tempfile.mkdtemp(prefix="jshard-logs-"))
        self._remote, self._may_write = remote, may_write
        self._copied: dict[Path, tuple[int, int]] = {}
        self._lock, self._is_over = threading.Lock(), threading.Event()
        with disk.explained(f"read {remote / continued}"), contextlib.suppress(FileNotFoundError):
            remote.fs.get_file((remote / continued).path, str(self.local / continued))
            self._copied[self.local / continued] = _stamp(self.local / continued)
        threading.Thread(target=self._keep_up, name="jshard logs", daemon=True).start()

    def copy(self) -> None:
        """The files that have changed."""
        with self._lock, as_os_errors():
            stamps = {x: _stamp(x) for x in self.local.rglob("*") if x.is_file()}
            for path in (x for x in stamps if stamps[x] != self._copied.get(x)):
                self._may_write()
                (self._remote / str(path.relative_to(self.local))).write_bytes(path.read_bytes())
                self._copied[path] = stamps[path]

    def close(self) -> None:
        self._is_over.set()
        with contextlib.suppress(OSError):  # The rows that a checkpoint needs are there already.
            self.copy()
        shutil.rmtree(self.local, ignore_errors=True)

    def _keep_up(self) -> None:
        while not self._is_over.wait(_SECONDS_BETWEEN_COPIES):
            with contextlib.suppress(OSError):
                self.copy()


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
