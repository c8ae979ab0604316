"""Lines of progress on stderr."""

import contextlib
import sys
import threading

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
