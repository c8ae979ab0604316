"""The folder of a run: claimed, resumed from, and saved to."""

import contextlib
import dataclasses
import json
import logging
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import jax

from jshard import ShardingError, TrainState
from jshard.scripts.training import record
from jshard.scripts.training.config_file import format_config, saved_config_path
from jshard.scripts.training.logs import Logs
from jshard.utils import disk, processes
from jshard.utils.log import log


@dataclasses.dataclass
class Position:
    """How far a run has come, beside what its TrainState holds."""

    step: int = 0
    sequences: int = 0  # taken from the shuffled data
    skipped: int = 0
    skipped_in_a_row: int = 0


class RunFolder(contextlib.ExitStack):
    """Nothing that was in it changes until `begin`, so a run that is refused leaves no trace."""

    def __init__(self, out: Path, keep: int, identity: record.Identity) -> None:
        from jshard.checkpoints import Checkpoints

        super().__init__()
        self.out = out
        self.logs: Logs | None = None  # on process 0
        self._identity: record.Identity = {}
        self._record: dict[str, Any] = {}
        self.require(identity)
        checkpoints = Checkpoints(out / record.CHECKPOINTS, keep=keep)
        self._quieten_orbax()
        self.checkpoints = self.enter_context(checkpoints)

    def require(self, identity: record.Identity) -> None:
        self._identity.update(identity)
        processes.on_first(lambda: record.require_same_run(self.out, self._identity))

    def restore(self, like: TrainState) -> tuple[TrainState | None, Position]:
        restored = self.checkpoints.restore(like)
        if restored is None:
            return None, Position()
        return restored.state, Position(**restored.info["position"])

    def begin(self, step: int, flags: dict[str, Any] | None, *, tensorboard: bool) -> None:
        """Open the logs after `step`. With `flags` there are steps to take, so save those too."""

        def write() -> None:
            before = record.read_record(self.out)
            if flags:
                self._write_flags(flags)
            self.logs = Logs(self.out, step, tensorboard=tensorboard)
            if flags:
                _tell_of_resuming(step, self.logs.last_step_reached)
            if flags and step and before and (changes := _changes(before["flags"], flags)):
                log(f"Changed since then: {changes}.")

        self._record = record.make_record(self._identity, flags or {})
        processes.on_first(write)

    def save(self, state: TrainState, position: Position) -> float:
        """Start a checkpoint, and give the seconds for which that held training up."""
        from jshard.checkpoints.checksums import are_finite

        started = time.perf_counter()
        if not are_finite(jax.tree.leaves(state.params)):
            raise self.diverged(f"The weights are not finite after step {position.step}")
        if self.logs:
            self.logs.sync()
        info = {"run": self._record, "position": dataclasses.asdict(position)}
        self.checkpoints.save(state, info=info)
        seconds = time.perf_counter() - started
        log(f"Saving step {position.step} in the background, after a pause of {seconds:.2f} s.")
        return seconds

    def diverged(self, fault: str) -> ShardingError:
        self.checkpoints.wait()
        return diverged(fault, self.checkpoints.steps)

    def _write_flags(self, flags: dict[str, Any]) -> None:
        texts = {
            self.out / record.FILE: json.dumps(self._record),
            saved_config_path(self.out): format_config(flags),
        }
        for path, text in texts.items():
            with disk.explained(f"write to {self.out}"), disk.replacing(path) as file:
                file.write(text.encode(errors="replace"))

    def _quieten_orbax(self) -> None:
        """It prints tracebacks of the failures that it then raises, and of reads that it drops.

        This is never undone, since its threads may fail after the folder has been closed.
        """
        for name in ("absl", "asyncio"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        report = sys.unraisablehook
        sys.unraisablehook = lambda x: None if _is_dropped_read(x.exc_traceback) else report(x)


def diverged(fault: str, saved: list[int]) -> ShardingError:
    kept = f" The last good checkpoint is of step {saved[-1]}." if saved else ""
    return ShardingError(f"{fault}.{kept} Try a lower --learning-rate, or a wider --dtype.")


def _is_dropped_read(trace: Any) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    return any(module.startswith(("orbax.", "asyncio.")) for module in modules)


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
