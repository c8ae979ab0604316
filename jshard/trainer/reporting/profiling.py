"""A trace of a few steps of a run."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jshard.utils.files import disk
from jshard.utils.log import log

_WARM_UP_STEPS, _TRACED_STEPS = 5, 3


class Profile(contextlib.ExitStack):
    """Runs the next `steps` steps, and traces a few into `folder` if there is one."""

    def __init__(self, folder: Path | None, steps: int) -> None:
        super().__init__()
        self._folder, self._done = folder, 0
        end = min(steps, _WARM_UP_STEPS + _TRACED_STEPS) if folder else 0
        self._traced = range(max(0, end - _TRACED_STEPS), end)
        if folder:
            with disk.explained(f"write a trace to {folder}"):
                disk.make_writable(folder)

    def run(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        number, self._done = self._done, self._done + 1
        if number not in self._traced:
            return step(*args, **kwargs)
        if number == self._traced[0]:
            jax.block_until_ready(args)
            self.callback(log, f"Wrote a trace, for XProf or Perfetto, under {self._folder}.")
            self.enter_context(jax.profiler.trace(str(self._folder), create_perfetto_trace=True))
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            result = step(*args, **kwargs)
        if number == self._traced[-1]:
            jax.block_until_ready(result)
            self.close()
        return result
