"""End a process that has stopped making progress, and print where each of its threads is."""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

DEFAULT_SECONDS, MAX_SECONDS = 30 * 60, 10**7

_STDERR = 2
_LONGEST_TICK_SECONDS = 5.0
_LEAST_BYTES_A_SECOND = 2**16
_LEAST_CORES = 0.05
_COMPILE_EVENTS = "/jax/core/compile/"


class Activity(NamedTuple):
    cpu_seconds: float = 0.0
    bytes_moved: int = 0  # through files and pipes, by Linux's count, network file systems included


def of_process() -> Activity:
    return Activity(time.process_time(), _bytes_moved(Path("/proc/self")))


def thread_ids() -> set[int]:
    return {thread.native_id for thread in threading.enumerate() if thread.native_id}


def of_threads() -> dict[int, Activity]:
    """By native id. Only Linux tells."""
    found = {}
    for thread in thread_ids():
        folder = Path(f"/proc/self/task/{thread}")
        try:
            user, system = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
        except OSError:
            continue
        seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        found[thread] = Activity(seconds, _bytes_moved(folder))
    return found


def _bytes_moved(folder: Path) -> int:
    try:
        counts = dict(line.split(":") for line in (folder / "io").read_text().splitlines())
    except OSError:
        return 0
    return sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))


class _Watchdog(threading.Thread):
    def __init__(self, seconds: float, option: str) -> None:
        super().__init__(name="jshard watchdog", daemon=True)
        self.seconds, self.option = seconds, option
        self.last_progress = time.monotonic()
        self.watched = threading.get_native_id()
        # For each that is under way, on any thread: the threads that were there beside it.
        self.computations: list[set[int]] = []
        self.awaited = ""  # the user's code, whose own activity is no progress
        self.is_over = threading.Event()
        self._tick = min(_LONGEST_TICK_SECONDS, seconds / 10)

    def run(self) -> None:
        self._process, self._threads = of_process(), of_threads()
        while True:
            self.restart_timer()
            if self.is_over.wait(self._tick):
                faulthandler.cancel_dump_traceback_later()
                return
            cpu, moved = self._own_activity()
            # A thread that waits for a GPU spins, so a busy core alone proves nothing.
            is_computing = self.computations and cpu > _LEAST_CORES * self._tick
            is_moving = moved > _LEAST_BYTES_A_SECOND * self._tick
            if (is_computing or is_moving) and not self.awaited:
                self.last_progress = time.monotonic()
            if time.monotonic() - self.last_progress > self.seconds:
                self._exit()

    def _own_activity(self) -> tuple[float, float]:
        """Since the last tick, without that of the program's other threads, such as a logger's."""
        process, threads = of_process(), of_threads()
        computations = list(self.computations)
        others = (
            set.intersection(*computations) if computations else threads.keys() - {self.watched}
        )
        changes = [
            np.subtract(threads[i], self._threads.get(i, Activity()))
            for i in others & threads.keys()
        ]
        cpu, moved = np.subtract(process, self._process) - sum(changes)
        self._process, self._threads = process, threads
        return cpu, moved

    def restart_timer(self) -> None:
        """This thread needs the GIL. The timer does not, and ends a process that withholds it."""
        faulthandler.dump_traceback_later(self.seconds + self._tick, file=_STDERR, exit=True)

    def on_start(self, event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_COMPILE_EVENTS):
            self.computations.append(_other_threads())

    def on_end(self, event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_COMPILE_EVENTS) and self.computations:
            self.computations.pop()

    def _exit(self) -> None:
        message = (
            f"error: {self.awaited or 'The run'} has made no progress for {self.seconds:g} s, so "
            "it ends here. Start it again to resume from its last save, if it made one. If it was "
            f"only slow, raise {self.option}. Each thread is at:\n"
        )
        try:
            os.write(_STDERR, message.encode())
            faulthandler.dump_traceback(_STDERR)
        finally:
            os._exit(1)  # An orderly exit would wait for whatever is stuck.


_running: list[_Watchdog] = []


@contextlib.contextmanager
def watching(seconds: float, option: str) -> Iterator[None]:
    """Exit with status 1 after `seconds` with no progress, or never if that is 0.

    Progress is a call of `note_progress`, reading or writing files, or using the CPU to compile or
    inside `computing`. What the program's other threads do is none. `option` is how the user sets
    `seconds`. An outer watchdog takes precedence.
    """
    if not seconds or _running:
        yield
        return
    watchdog = _Watchdog(seconds, option)
    jax.monitoring.register_scalar_listener(watchdog.on_start)
    jax.monitoring.register_event_duration_secs_listener(watchdog.on_end)
    _running.append(watchdog)
    watchdog.restart_timer()
    watchdog.start()
    try:
        yield
    finally:
        watchdog.is_over.set()
        _running.clear()
        jax.monitoring.unregister_scalar_listener(watchdog.on_start)
        jax.monitoring.unregister_event_duration_listener(watchdog.on_end)
        watchdog.join()


def note_progress() -> None:
    for watchdog in _running:
        watchdog.last_progress = time.monotonic()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Long work on the host, such as tokenizing or solving: it progresses while it uses the CPU."""
    watchdogs = list(_running)
    for watchdog in watchdogs:
        watchdog.computations.append(_other_threads())
    try:
        yield
    finally:
        for watchdog in watchdogs:
            watchdog.computations.pop()
        note_progress()


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """A call that must end in time, however busy it is. If not, `what` begins the message."""
    note_progress()
    for watchdog in _running:
        watchdog.awaited = what
    try:
        yield
    finally:
        note_progress()
        for watchdog in _running:
            watchdog.awaited = ""


def _other_threads() -> set[int]:
    return thread_ids() - {threading.get_native_id()}
