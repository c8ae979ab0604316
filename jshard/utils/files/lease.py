"""A lock in a bucket, which has none that dies with its process.

The holder rewrites the newest `lock-N` every few seconds. If that falls silent, another may create
`lock-N+1`. Only one can, and the earlier holder then knows that it has lost.
"""

import contextlib
import itertools
import threading
import time
from typing import Any

from jshard.utils.files.buckets import as_os_errors

BEAT_SECONDS, SILENCE_SECONDS = 3.0, 15.0
_RELEASED = b"released"


class Lease:
    def __init__(self, folder: Any, number: int) -> None:
        self._folder, self._number, self._is_over = folder, number, threading.Event()
        self._beating = threading.Thread(target=self._beat, name="jshard lease", daemon=True)
        self._beating.start()

    @classmethod
    def take(cls, folder: Any) -> "Lease | None":
        """None if a live process holds it."""
        numbers = _numbers(folder)
        if numbers and _is_alive(folder / f"lock-{numbers[-1]}"):
            return None
        number = max(numbers, default=0) + 1
        try:
            folder.fs.pipe_file((folder / f"lock-{number}").path, b"taken", mode="create")
        except FileExistsError:
            return None
        for old in numbers:
            (folder / f"lock-{old}").unlink(missing_ok=True)
        return cls(folder, number)

    @property
    def is_held(self) -> bool:
        return _numbers(self._folder)[-1:] == [self._number]

    def close(self) -> None:
        self._is_over.set()
        self._beating.join(SILENCE_SECONDS)

    def _beat(self) -> None:
        for count in itertools.count():
            is_over = self._is_over.wait(BEAT_SECONDS)
            with contextlib.suppress(OSError), as_os_errors():
                content = _RELEASED if is_over else str(count).encode()
                (self._folder / f"lock-{self._number}").write_bytes(content)
            if is_over:
                return


def _numbers(folder: Any) -> list[int]:
    names = (path.name.removeprefix("lock-") for path in folder.glob("lock-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def _is_alive(path: Any) -> bool:
    """It compares contents and not dates, since the hosts' clocks may differ."""
    deadline = time.monotonic() + SILENCE_SECONDS
    try:
        first = now = path.fs.cat_file(path.path)
        while now == first != _RELEASED and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 3)
            now = path.fs.cat_file(path.path)
    except FileNotFoundError:  # Another has just taken it over.
        return True
    return now not in (first, _RELEASED)
