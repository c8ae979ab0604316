"""The steps of a run, and what happens between them."""

import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jshard import TrainState
from jshard.scripts.job import Job
from jshard.scripts.profiling import Profile
from jshard.scripts.progress import Progress, for_json
from jshard.scripts.training.feed import Validation
from jshard.scripts.training.flags import TrainFlags
from jshard.scripts.training.folder import Position, RunFolder, diverged
from jshard.scripts.training.requests import Requests
from jshard.utils import processes
from jshard.utils.log import log

SECONDS_BETWEEN_SAVES = 15 * 60
_RATES_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class _Queued:
    metrics: dict[str, Any]
    data_wait_s: float


class Loop:
    def __init__(
        self,
        job: Job,
        run: TrainFlags,
        schedule: optax.Schedule,
        position: Position,
        folder: RunFolder | None,
        validation: Validation | None,
    ) -> None:
        self._job, self._run, self._position = job, run, position
        self._folder, self._validation = folder, validation
        self._logs = folder.logs if folder else None
        self._first_row = self._logs.first if self._logs else {}
        self._last_row = self._logs.last if self._logs else {}
        self._resumed_from, self._signal, self._save_pause = position.step, 0, 0.0
        # Asked for one step at a time, each rate would wait behind the step that is running.
        rates = jax.jit(lambda block: schedule(block * _RATES_AT_ONCE + np.arange(_RATES_AT_ONCE)))
        self._rates = functools.lru_cache(1)(lambda block: np.asarray(rates(block)))
        # Compiled between two steps, it would make the second look as if it took no time.
        self._rates((position.step - position.skipped) // _RATES_AT_ONCE)
        self._progress = Progress(job, run.steps)
        self._last_save, self._owes_save = time.monotonic(), False

    def train(self, step: Callable[..., Any], state: TrainState, batches: Iterator[Any]) -> None:
        run, start, every = self._run, self._position.step, self._run.save_every
        traces = (run.out or Path()) / "profile" if run.profile and processes.is_first() else None
        previous = None
        with Profile(traces, run.steps - start) as profile, Requests(self._job.plan.mesh) as asked:
            for number in range(start + 1, run.steps + 1):
                started = time.perf_counter()
                batch = next(batches)
                waited = time.perf_counter() - started
                poll = asked.poll(time.monotonic() - self._last_save >= SECONDS_BETWEEN_SAVES)
                state, metrics = profile.run(step, state, batch)
                # A step's loss is read only once the next is queued, so the devices never wait.
                if previous:
                    self._record(previous)
                previous = _Queued(metrics, waited)
                self._signal, is_time = poll()
                is_last = number == run.steps or bool(self._signal)
                self._owes_save |= bool(is_time if every is None else every and number % every == 0)
                if is_last or self._owes_save or self._validates(number):
                    self._record(previous, state)
                    self._save(state, is_last)
                    previous = None
                if is_last:
                    break
            self._finish()

    def summary(self) -> dict[str, Any]:
        last = self._last_row
        return {
            "steps": self._position.step,
            "first_loss": self._first_row.get("loss"),
            "loss": last.get("loss"),
            **{name: x for name, x in last.items() if name.startswith("validation")},
            **self._progress.summary(),
            "skipped": self._position.skipped,
            "resumed_from": self._resumed_from or None,
            "save_pause_s": self._save_pause,
            "stopped_by": signal.Signals(self._signal).name if self._signal else None,
        }

    def _validates(self, number: int) -> bool:
        every = self._run.validate_every or math.ceil(self._run.steps / 10)
        return bool(self._validation) and (number % every == 0 or number == self._run.steps)

    def _record(self, queued: _Queued, state: TrainState | None = None) -> None:
        """Count a step and write its row. One that validates comes with its `state`."""
        position = self._position
        metrics = {name: x.item() for name, x in jax.device_get(queued.metrics).items()}
        block, i = divmod(position.step - position.skipped, _RATES_AT_ONCE)
        values = {"learning_rate": float(self._rates(block)[i]), "data_wait_s": queued.data_wait_s}
        position.step += 1
        position.sequences += self._job.batch
        position.skipped += metrics["skipped"]
        position.skipped_in_a_row = position.skipped_in_a_row + 1 if metrics["skipped"] else 0
        row = self._progress.row(position.step, {"loss": metrics["loss"], **metrics, **values})
        if state and self._validation and self._validates(position.step):
            with self._progress.paused():
                found = self._validation(state.params)
            row.update(for_json(found))
            log("validation loss {:.4f}  perplexity {:.5g}".format(*found.values()))
        self._first_row, self._last_row = self._first_row or row, row
        if self._folder:
            self._folder.checkpoints.check()
        if self._logs:
            self._logs.write(row)
        if metrics["skipped"]:
            self._report_skip("gradient" if math.isfinite(metrics["loss"]) else "loss")

    def _report_skip(self, what: str) -> None:
        step, count = self._position.step, self._position.skipped_in_a_row
        log(f"Step {step} is skipped: its {what} is not finite.")
        ends_diverged = step == self._run.steps and count > 1 and what == "loss"
        if count >= self._run.max_skipped or ends_diverged:
            fault = f"The {what} is not finite at step {step}, and {count} in a row were skipped"
            raise self._folder.diverged(fault) if self._folder else diverged(fault, [])

    def _save(self, state: TrainState, is_last: bool) -> None:
        """While steps are being skipped, a save would push good checkpoints out, so it waits."""
        if not is_last and (not self._owes_save or self._position.skipped_in_a_row):
            return
        if self._folder and self._run.save_every != 0:
            with self._progress.paused():
                self._save_pause += self._folder.save(state, self._position)
        self._last_save, self._owes_save = time.monotonic(), False

    def _finish(self) -> None:
        if self._position.step == self._run.steps:
            self._signal = 0  # It came too late to stop anything.
        if self._folder and self._run.save_every != 0:
            self._folder.checkpoints.wait()
            log(f"Saved step {self._position.step} in {self._folder.checkpoints.folder}.")
