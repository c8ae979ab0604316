"""The steps of a run, and what happens between them."""

import copy
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jshard.step.state import TrainState
from jshard.trainer.feeds import Feed
from jshard.trainer.folder import Position, RunFolder, diverged
from jshard.trainer.reporting.logs import validation_losses
from jshard.trainer.reporting.metrics import for_json, on_host
from jshard.trainer.reporting.profiling import Profile
from jshard.trainer.reporting.progress import Progress
from jshard.trainer.reporting.tracker import Tracker
from jshard.trainer.requests import Requests
from jshard.trainer.run import Extras, Row, Run, Step
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError
from jshard.utils.log import log
from jshard.utils.runtime import processes, watchdog
from jshard.utils.runtime.dispatch import paced

SECONDS_BETWEEN_SAVES = 15 * 60
_RATES_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class _Queued:
    metrics: dict[str, Any]
    extras: Extras
    data_wait_s: float


class Loop:
    def __init__(
        self,
        run: Run,
        feed: Feed,
        position: Position,
        folder: RunFolder | None,
        tracker: Tracker | None = None,
    ) -> None:
        self._run, self._feed, self._tracker = run, feed, tracker
        self._position, self._folder = position, folder
        self._logs = folder.logs if folder else None
        self._first_row = self._logs.first if self._logs else {}
        self._last_row = self._logs.last if self._logs else {}
        self._losses = folder.losses if folder else {}
        self._initial: Row = {}  # for the first row
        self._is_converged = False
        self.signal = 0  # one that was caught, even too late to stop anything
        self._resumed_from, self._signal, self._save_pause = position.step, 0, 0.0
        self._rate_at = _rate_reader(run.learning_rate) if run.learning_rate else None
        if self._rate_at:
            # Compiled between two steps, it would make the second look as if it took no time.
            self._rate_at(position.step - position.skipped)
        self._progress = Progress(run)
        self._last_save, self._owes_save = time.monotonic(), False

    def train(self, step: Step, state: TrainState, batches: Iterator[Any]) -> TrainState:
        run, start, every = self._run, self._position.step, self._run.save_every
        is_traced = run.profile and processes.is_first()
        here = self._folder.local if self._folder else Path()
        profile = Profile(here / "profile" if is_traced else None, run.steps - start)
        previous = None
        if self._is_out_of_patience():
            return state
        if run.validate_first and not start:
            found = self._validate(state, run.extras(0))
            self._initial = {f"initial_{name}": x for name, x in found.items()}
        with profile, Requests(self._run.plan.mesh) as asked:
            for number in range(start + 1, run.steps + 1):
                started, self._feed.state = time.perf_counter(), state
                if (batch := next(batches, None)) is None:
                    raise self._out_of_data(previous, state)
                extras, waited = self._run.extras(number - 1), time.perf_counter() - started
                poll = asked.poll(time.monotonic() - self._last_save >= SECONDS_BETWEEN_SAVES)
                state, metrics = profile.run(step, state, batch, **extras)
                # A step's loss is read only once the next is queued, so the devices never wait.
                if previous:
                    self._record(previous)
                previous = _Queued(paced(metrics), extras, waited)
                self._signal, is_time = poll()
                is_last = number == run.steps or bool(self._signal)
                self._owes_save |= bool(is_time if every is None else every and number % every == 0)
                self._owes_save |= self._is_wanted(number)
                if is_last or self._owes_save or self._validates(number) or self._calls(number):
                    is_last = self._pause(previous, state, is_last)
                    previous = None
                if is_last:
                    break
            self._feed.state = None
            self._finish()
            self.signal = self._signal or asked.signal
        return state

    def summary(self) -> dict[str, Any]:
        first, last = self._first_row, self._last_row
        is_stopped = self._signal and self._position.step < self._run.steps
        return {
            "steps": self._position.step,
            "first_loss": first.get("loss"),
            "loss": last.get("loss"),
            **({"first_reward": first["reward"]} if "reward" in first else {}),
            **({"reward": last["reward"]} if "reward" in last else {}),
            **{name: x for name, x in first.items() if name.startswith("initial_valid")},
            **{name: x for name, x in last.items() if name.startswith("validation")},
            **self._progress.summary(),
            "skipped": self._position.skipped,
            "resumed_from": self._resumed_from or None,
            "save_pause_s": self._save_pause,
            **({"stopped_early": self._is_converged} if self._run.patience else {}),
            "stopped_by": signal.Signals(self._signal).name if is_stopped else None,
        }

    def _validates(self, number: int) -> bool:
        steps = self._run.steps
        every = self._run.validate_every or math.ceil(steps / 10)
        return self._run.validate is not None and (number % every == 0 or number == steps)

    def _is_wanted(self, number: int) -> bool:
        return bool(self._folder and self._folder.checkpoints.wants(number))

    def _calls(self, number: int) -> bool:
        run = self._run
        is_due = number % run.callback_every == 0 or number == run.steps
        return bool(run.callbacks) and is_due

    def _pause(self, queued: _Queued, state: TrainState, is_last: bool) -> bool:
        """Save first, since the user's code may fail. It returns whether the run ends here."""
        if validates := self._validates(self._position.step + 1):
            row = self._count(queued)
            try:
                self._check(queued)
                is_saved = self._save(state, is_last, row)
                row.update(self._validate(state, queued.extras))
            finally:
                self._write(row)
            if not is_saved and self._is_wanted(self._position.step):
                is_saved = self._save(state, is_last=True)
        else:
            self._record(queued)
            is_saved = self._save(state, is_last)
        is_stopped = self._calls(self._position.step) and self._call_back(state)
        is_stopped |= validates and self._is_out_of_patience()
        if is_stopped and not is_saved:
            self._save(state, is_last=True)
        return is_last or is_stopped

    def _record(self, queued: _Queued) -> None:
        self._write(self._count(queued))
        self._check(queued)

    def _count(self, queued: _Queued) -> Row:
        position, metrics = self._position, on_host(queued.metrics)
        watchdog.note_progress()
        values = {"loss": metrics["loss"], **metrics}
        if self._rate_at:
            values["learning_rate"] = self._rate_at(position.step - position.skipped)
        is_skipped = metrics.get("skipped") is True
        position.step += 1
        position.skipped += is_skipped
        position.skipped_in_a_row = position.skipped_in_a_row + 1 if is_skipped else 0
        row = self._progress.row(position.step, {**values, "data_wait_s": queued.data_wait_s})
        return row | self._initial if position.step == 1 else row

    def _write(self, row: Row) -> None:
        self._first_row, self._last_row = self._first_row or row, row
        self._losses.update(validation_losses(row))
        if self._tracker:
            self._tracker.write(row)
        if self._logs:
            self._logs.write(row)

    def _check(self, queued: _Queued) -> None:
        if self._folder:
            self._folder.checkpoints.check()
        if self._position.skipped_in_a_row:
            self._report_skip(on_host(queued.metrics))

    def _validate(self, state: TrainState, extras: Extras) -> Row:
        assert self._run.validate
        with self._progress.paused():
            found = on_host(self._run.validate(state, extras))
        watchdog.note_progress()
        found = {name.removeprefix("validation_"): x for name, x in found.items()}
        if "loss" not in found and (self._run.patience or self._run.keep_best):
            raise ShardingError("patience= and keep_best= need validation= to give a loss.")
        shown = (
            f"{name} {x:{'.4f' if name == 'loss' else '.5g'}}"
            for name, x in found.items()
            if isinstance(x, int | float)
        )
        log(f"validation {'  '.join(shown)}")
        return {f"validation_{name}": for_json(x) for name, x in found.items()}

    def _is_out_of_patience(self) -> bool:
        if not (patience := self._run.patience) or self._position.step == self._run.steps:
            return False
        losses = list(self._losses.values())
        since = len(losses) - 1 - int(np.argmin(losses)) if losses else 0
        self._is_converged = processes.gather(since)[0] >= patience
        if self._is_converged:
            log(f"The run ends here: the last {since} of its validations found no lower loss.")
        return self._is_converged

    def _call_back(self, state: TrainState) -> bool:
        """Whether a callback, on any process, has asked the run to stop."""
        with self._progress.paused(), watchdog.computing():
            answers = [f(state, copy.deepcopy(self._last_row)) for f in self._run.callbacks]
        is_asked = any(isinstance(x, bool | np.bool_) and x for x in answers)
        return any(processes.gather(is_asked))

    def _report_skip(self, metrics: Row) -> None:
        step, count = self._position.step, self._position.skipped_in_a_row
        what, how = "gradient" if math.isfinite(metrics["loss"]) else "loss", "is not finite"
        if what == "gradient" and math.isfinite(norm := metrics.get("gradient_norm", math.nan)):
            limit = self._run.description.option("skip_above")
            how = f"has the norm {norm:.4g}, which is over {limit}"
        log(f"Step {step} is skipped: its {what} {how}.")
        ends_diverged = step == self._run.steps and count > 1 and what == "loss"
        if count >= self._run.max_skipped or ends_diverged:
            fault = f"The {what} {how} at step {step}, and {count} in a row were skipped"
            if self._folder:
                raise self._folder.diverged(fault)
            raise diverged(fault, [], self._run.description)

    def _out_of_data(self, previous: _Queued | None, state: TrainState) -> ShardingError:
        if previous:
            self._record(previous)
        self._save(state, is_last=True)
        self._finish()
        return ShardingError(
            f"The data ended after step {self._position.step} of {self._run.steps}. Repeat "
            f"it, or lower {self._run.description.option('steps')}."
        )

    def _save(self, state: TrainState, is_last: bool, row: Row | None = None) -> bool:
        """While steps are being skipped, a save would push good checkpoints out, so it waits."""
        if not is_last and (not self._owes_save or self._position.skipped_in_a_row):
            return False
        if self._folder and self._run.save_every != 0:
            self._position.data = self._feed.position()
            with self._progress.paused():
                self._save_pause += self._folder.save(state, self._position, row)
            watchdog.note_progress()
        self._last_save, self._owes_save = time.monotonic(), False
        return True

    def _finish(self) -> None:
        if self._folder:
            processes.on_first(self._folder.sync)
        if self._folder and self._run.save_every != 0:
            self._folder.checkpoints.prune()
            log(f"Saved step {self._position.step} in {self._folder.checkpoints.folder}.")


def _rate_reader(schedule: optax.Schedule) -> Callable[[int], float]:
    """Asked for one update at a time, each rate would wait behind the step that is running."""
    rates = jax.jit(lambda first: jax.vmap(schedule)(first + jnp.arange(_RATES_AT_ONCE)))

    @functools.lru_cache(1)
    def block_at(first: int) -> np.ndarray:
        with no_mesh():
            return np.asarray(rates(first))

    return lambda update: float(block_at(update - update % _RATES_AT_ONCE)[update % _RATES_AT_ONCE])
