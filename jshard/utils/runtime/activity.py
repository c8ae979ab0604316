"""How much CPU time and file traffic this process has used, and each of its Python threads."""

import os
import threading
import time
from pathlib import Path
from typing import NamedTuple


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
