"""Orbax prints tracebacks of the failures that it then raises, and of reads that it drops."""

import functools
import logging
import sys
import traceback
from typing import Any


@functools.cache
def quieten_orbax() -> None:
    """This is never undone, since its threads may fail after a run's folder has been closed."""
    import orbax.checkpoint  # noqa: F401 (its import sets up the logger)

    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda x: None if _is_dropped_read(x.exc_traceback) else report(x)


def _is_dropped_read(trace: Any) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    return any(module.startswith(("orbax.", "asyncio.")) for module in modules)
