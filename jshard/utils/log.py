"""Lines of progress on stderr."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from jshard.utils.text import printable

_silenced = threading.Event()


def log(message: str) -> None:
    # A closed pipe or a full disk behind stderr must not cost the run its last checkpoint.
    if not _silenced.is_set():
        with contextlib.suppress(OSError):
            print(printable(message), file=sys.stderr, flush=True)


def silence() -> None:
    """For every process but the first."""
    _silenced.set()


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    was_silenced = _silenced.is_set()
    silence()
    try:
        yield
    finally:
        if not was_silenced:
            _silenced.clear()


@contextlib.contextmanager
def redirected(descriptor: int, to: int) -> Iterator[None]:
    """For what a library prints from C++, which Python's own streams never see."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    saved = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)
