"""What the processes of a run tell each other. All must make the same calls in the same order."""

import concurrent.futures
import itertools
import json
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jshard.utils.errors import ShardingError
from jshard.utils.runtime import watchdog

_POLL_SECONDS, _MEETING_SECONDS = 1.0, 3600
_MEETINGS = itertools.count()


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, as JSON carries it. No process returns before all have called."""
    text = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(text)]
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    size = max(2**12, 1 << longest.bit_length())  # Each new size is compiled.
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(size), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def on_each(work: Callable[[], Any]) -> list[Any]:
    """What `work` returns on every process. A ShardingError on one is raised on all.

    `work` must run no collective, and may take longer than one would wait.
    """
    if jax.process_count() == 1:
        return gather(work())
    result = in_background(work)
    while True:
        concurrent.futures.wait([result], _POLL_SECONDS)
        reports = gather(_report(result))
        if result.done():  # It waits for another process, which has a watchdog of its own.
            watchdog.note_progress()
        for report in filter(None, reports):
            if "error" in report:
                raise ShardingError(report["error"])
        if all(reports):
            return [report["value"] for report in reports]


def on_each_here(work: Callable[[], Any]) -> list[Any]:
    """The same, with `work` on this thread, as a user's code that sets a signal's handler needs."""
    if jax.process_count() == 1:
        return gather(work())
    own: concurrent.futures.Future[Any] = concurrent.futures.Future()
    every = in_background(lambda: on_each(own.result))
    try:
        own.set_result(work())
    except ShardingError as error:
        own.set_exception(error)
    return list(every.result())


def meet(name: str) -> None:
    """Wait for every process. It runs nothing on the devices, so any thread may call it."""
    if jax.process_count() > 1:
        from orbax.checkpoint import multihost

        wait = multihost.get_barrier_sync_fn()
        wait(key=f"{name} {next(_MEETINGS)}", timeout_ms=_MEETING_SECONDS * 1000)


def on_first(work: Callable[[], Any]) -> Any:
    """Run `work` on process 0 alone, and give every process its result or its ShardingError."""
    return on_each(work if is_first() else lambda: None)[0]


def in_background(work: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Unlike an executor's, this thread does not keep a process that has failed from exiting."""
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def _report(result: concurrent.futures.Future[Any]) -> dict[str, Any] | None:
    if not result.done():
        return None
    try:
        return {"value": result.result()}
    except ShardingError as error:
        return {"error": str(error)}
