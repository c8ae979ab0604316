"""The folder of a run: claimed, resumed from, and saved to."""

import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jshard.step.state import TrainState
from jshard.trainer import record
from jshard.trainer.reporting.logs import Logs
from jshard.trainer.reporting.mirror import Mirror
from jshard.trainer.run import Description, Row, Run
from jshard.utils.current_mesh import no_mesh
from jshard.utils.defaults import is_given
from jshard.utils.errors import ShardingError
from jshard.utils.files import disk
from jshard.utils.files.buckets import is_url
from jshard.utils.log import log
from jshard.utils.runtime import processes


@dataclasses.dataclass
class Position:
    """How far a run has come, beside what its TrainState holds."""

    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    data: dict[str, Any] = dataclasses.field(default_factory=dict)  # the feed's own

    def to_json(self) -> dict[str, Any]:
        counts = {"skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}
        return {"step": self.step, **self.data, **counts}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Position":
        data = dict(stored)
        return cls(data.pop("step"), data.pop("skipped"), data.pop("skipped_in_a_row"), data)


class RunFolder(contextlib.ExitStack):
    """Nothing that was in it changes until `begin`, so a run that is refused leaves no trace."""

    def __init__(self, run: Run, out: Path, keep: int) -> None:
        from jshard.checkpoints.writing import Checkpoints  # Orbax is slow to import.

        super().__init__()
        self.out, self._run, self._about = out, run, run.description
        self.logs: Logs | None = None  # on process 0
        self._record: record.Record = {}
        self._frozen: dict[str, int] = {}
        self.local = out  # where the logs are written
        self.losses: dict[int, float] = {}  # of the validations so far, by step
        self._saved_row: Row | None = None
        self._mirror: Mirror | None = None
        self._parent: Path | None = None  # if it begins with a checkpoint of that run's
        processes.on_first(lambda: record.require_same_run(out, self._about))
        if not is_given(keep):  # Checkpoints of earlier releases do not record it.
            before = processes.on_first(lambda: record.read_record(out, self._about))
            keep = before["flags"].get("keep", keep) if before else keep
        options: Any = {"keep": keep, "keep_every": run.keep_every, "keep_best": run.keep_best}
        self.checkpoints = self.enter_context(Checkpoints(out / record.CHECKPOINTS, **options))
        self.checkpoints.losses = self.losses

    @property
    def run_id(self) -> str:
        """The same at each start."""
        return str(self._record["id"])

    def restore(
        self, like: TrainState, initial: Callable[[], TrainState]
    ) -> tuple[TrainState | None, Position]:
        restored = self.checkpoints.restore(like, frozen=lambda: initial().params)
        if restored is None and self._run.branch:
            restored = self._from_parent(*self._run.branch, like, initial)
        if restored is None:
            return None, Position()
        self._saved_row, position = restored.info.get("row"), restored.info["position"]
        # Up to version 3, a run had one mixture, and its record held that.
        if weights := restored.info["run"]["identity"].get("dataset", {}).get("--data-weights"):
            position["mixture"] = {"since": 0, "weights": weights, "taken": [0] * len(weights)}
        return restored.state, Position.from_json(position)

    def _from_parent(
        self, parent: Path, step: int | None, like: TrainState, initial: Callable[[], TrainState]
    ) -> Any:
        from jshard.checkpoints import load

        processes.on_first(lambda: record.require_same_run(parent, self._about, is_parent=True))
        options: Any = {"step": step, "frozen": lambda: initial().params}
        restored, self._parent = load(parent / record.CHECKPOINTS, like, **options), parent
        if restored.step >= self._run.steps:
            steps = self._about.option("steps")
            raise ShardingError(f"The branch begins at step {restored.step}. Raise {steps}.")
        log(f"Branching from step {restored.step} of {parent}.")
        return restored

    def leave_out_frozen(self, initial: TrainState) -> None:
        """From now on, an untrained weight is saved only if it differs from that of `initial`."""
        from jshard.checkpoints.frozen import fingerprint

        untrained = {p.path for p in self._run.plan.placements if not p.trainable}
        self._frozen = fingerprint(initial, untrained - set(self._about.always_saved))

    def begin(self, step: int, *, is_done: bool) -> None:
        """Open the logs after `step` and, if there are steps to take, write the record."""

        def write() -> tuple[record.Record, list[tuple[int, float]]]:
            before = record.read_record(self._parent or self.out, self._about)
            now = record.make_record(self._about, before if step else None)
            now["id"] = (before or {}).get("id") if step and not self._parent else None
            now["id"] = now["id"] or secrets.token_hex(8)
            if not is_done:
                self._write({self.out / record.FILE: json.dumps(now), **self._about.files})
            elif before:
                record.require_same_result(self.out, before, now, self._about)
            self.logs = self._open_logs(step)
            if self._saved_row and self.logs.last.get("step") != step:
                self.logs.write(self._saved_row)
                self.logs.first, self.logs.last = (
                    self.logs.first or self._saved_row,
                    self._saved_row,
                )
            if not is_done and not self._parent:
                _tell_of_resuming(step, self.logs.last_step_reached)
                if step and before and (changes := _changes(before["flags"], now["flags"])):
                    log(f"Changed since then: {changes}.")
            return now, list(self.logs.validation_losses.items())

        self._record, losses = processes.on_first(write)
        self.losses.update(losses)

    def sync(self) -> None:
        """A checkpoint must not outlive the rows that lead up to it."""
        if self.logs:
            self.logs.sync()
        if self._mirror:
            with disk.explained(f"write to {self.out}"):
                self._mirror.copy()

    def _open_logs(self, step: int) -> Logs:
        if is_url(self.out):
            self._mirror = Mirror(self.out, record.METRICS, self.checkpoints.require_claim)
            self.callback(self._mirror.close)
            self.local = self._mirror.local
        if self._parent and (rows := self._parent / record.METRICS).exists():
            with disk.explained(f"copy {rows}"):
                (self.local / record.METRICS).write_bytes(rows.read_bytes())
        return Logs(self.local, step, tensorboard=self._run.tensorboard)

    def save(self, state: TrainState, position: Position, row: Row | None) -> float:
        """Start a checkpoint, and give the seconds for which that held training up.

        `row` is the step's, if it is not in the logs yet. A resumed run then finds it here.
        """
        from jshard.checkpoints.checksums import are_finite

        started, plan = time.perf_counter(), self._run.plan
        leaves = plan.flatten(state.params)
        with no_mesh():
            if not are_finite([leaves[i] for i in plan.trained]):
                raise self.diverged(f"The weights are not finite after step {position.step}")
        processes.on_first(self.sync)
        info = {"run": self._record, "position": position.to_json()} | ({"row": row} if row else {})
        self.checkpoints.save(state, info=info, frozen=self._frozen)
        seconds = time.perf_counter() - started
        log(f"Saving step {position.step} in the background, after a pause of {seconds:.2f} s.")
        return seconds

    def diverged(self, fault: str) -> ShardingError:
        self.checkpoints.wait()
        return diverged(fault, self.checkpoints.steps, self._about)

    def _write(self, texts: Mapping[Path, str]) -> None:
        for path, text in texts.items():
            with disk.explained(f"write to {self.out}"), disk.replacing(path) as file:
                file.write(text.encode(errors="replace"))


def diverged(fault: str, saved: list[int], about: Description) -> ShardingError:
    kept = f" The last good checkpoint is of step {saved[-1]}." if saved else ""
    rate, dtype = ("--learning-rate", "--dtype") if about.flags else ("learning rate", "dtype")
    return ShardingError(f"{fault}.{kept} Try a lower {rate}, or a wider {dtype}.")


def _tell_of_resuming(step: int, reached: int) -> None:
    lost = f" The last run reached step {reached}, so what came after step {step} is lost."
    if step:
        log(f"Resuming from the checkpoint of step {step}.{lost * (reached > step)}")
    elif reached:
        log(f"There is no checkpoint to resume from, so the run starts again.{lost}")


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return ", ".join(
        f"--{name} from {before.get(name, 'unset')} to {now.get(name, 'unset')}" for name in changed
    )
