"""Requests to stop or to save. They reach one process, and all must act at the same step."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


class Vote(NamedTuple):
    signal: int  # 0 unless the run is to stop
    save: bool


class Requests(contextlib.ExitStack):
    """Inside its `with` block, SIGTERM and the first Ctrl-C only ask the run to stop."""

    def __init__(self, mesh: Any) -> None:
        super().__init__()
        self._mesh, self.signal = mesh, 0
        self._vote = functools.cache(self._on_devices)
        everywhere = NamedSharding(mesh, PartitionSpec())
        self._count = jax.jit(lambda votes: votes.max(0), out_shardings=everywhere)

    def __enter__(self) -> "Requests":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                # None stands for a handler that Python did not set, and so cannot set again.
                before = signal.signal(number, self._note) or signal.SIG_DFL
                self.callback(signal.signal, number, before)
        return self

    def poll(self, save: bool) -> Callable[[], Vote]:
        """Call it before a step is queued, and its result after: the devices then never wait."""
        if jax.process_count() == 1:
            return lambda: Vote(self.signal, save)
        votes = self._count(self._vote(self.signal, save))
        return lambda: Vote(*np.asarray(votes).tolist())

    def _note(self, number: int, _: object) -> None:
        self.signal = self.signal or number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    def _on_devices(self, *vote: int) -> jax.Array:
        sharding = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        row = np.array([vote], np.int32)
        return jax.make_array_from_callback((self._mesh.size, len(vote)), sharding, lambda _: row)
