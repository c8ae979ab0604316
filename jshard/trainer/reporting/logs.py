"""A run's rows on disk: metrics.jsonl, and the same for TensorBoard."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jshard.trainer.record import METRICS
from jshard.trainer.run import Row
from jshard.utils.files import disk

_MOST_CURVES, _BUCKETS = 16, 30
_FIX = "Mend that, and start the run again to resume from its last save, if it made one."


def read_rows(out: Path) -> Iterator[tuple[Row, int]]:
    """Each whole row, and the offset at which it ends."""
    with disk.explained(f"read {out / METRICS}"), (out / METRICS).open("rb") as file:
        end = 0
        for line in file:
            end += len(line)
            with contextlib.suppress(ValueError):
                row = json.loads(line)
                if line.endswith(b"\n") and isinstance(row, dict) and "step" in row:
                    yield row, end


def validation_losses(row: Row) -> dict[int, float]:
    """Those in a row, by step. The logs have null for one that was not finite."""
    steps = {"initial_validation_loss": 0, "validation_loss": row["step"]}
    return {step: math.inf if row[x] is None else row[x] for x, step in steps.items() if x in row}


class Logs:
    """It drops the rows after `step`, since those steps are about to be taken again."""

    def __init__(self, out: Path, step: int, *, tensorboard: bool) -> None:
        self._path = out / METRICS
        self.first: Row = {}
        self.last: Row = {}
        self.validation_losses: dict[int, float] = {}
        self.last_step_reached, kept = step, 0
        with self._explained():
            self._path.open("ab").close()
            for row, end in read_rows(out):
                self.last_step_reached = max(self.last_step_reached, row["step"])
                if row["step"] <= step:
                    self.first, self.last, kept = self.first or row, row, end
                    self.validation_losses |= validation_losses(row)
            if kept < self._path.stat().st_size:
                os.truncate(self._path, kept)
        self._board = _Board(out / "tensorboard", step) if tensorboard else None

    def write(self, row: Row) -> None:
        with self._explained(), self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self._board:
            self._board.write(row)

    def sync(self) -> None:
        """A checkpoint must not outlive the rows that lead up to it."""
        with self._explained():
            disk.sync(self._path)

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return disk.explained(f"write to {self._path}", _FIX)


class _Board:
    """TensorBoard's own writer has a thread, which a full disk would stop without a word."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        # A new session makes TensorBoard forget its step and all that follow.
        self._opening: list[dict[str, Any]] = [
            {"file_version": "brain.Event:2"},
            {"step": step + 1, "session_log": {"status": "START"}},
        ]

    def write(self, row: Row) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        values = [value for name, x in row.items() if name != "step" for value in _values(name, x)]
        events = [*self._opening, {"step": row["step"], "summary": {"value": values}}]
        with disk.explained(f"write to {self._path}", _FIX):
            if self._opening:
                self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                for event in (Event(wall_time=time.time(), **fields) for fields in events):
                    RecordWriter(file).write(event.SerializeToString())
        self._opening = []


def _values(name: str, metric: Any) -> list[dict[str, Any]]:
    """A curve for each number of a small array, and a histogram of a large one."""
    if isinstance(metric, str):
        return []
    x = np.array(metric, float)  # None becomes NaN.
    if x.size <= _MOST_CURVES:
        return [
            {"tag": "/".join([name, *map(str, index)]), "simple_value": float(number)}
            for index, number in np.ndenumerate(x)
            if np.isfinite(number)
        ]
    x = x[np.isfinite(x)]
    if not x.size:
        return []
    limits = np.unique(np.linspace(x.min(), x.max(), _BUCKETS + 1)[1:])
    counts = np.bincount(np.searchsorted(limits, x), minlength=len(limits))
    moments = {"num": x.size, "sum": x.sum(), "sum_squares": x @ x, "min": x.min(), "max": x.max()}
    buckets = {"bucket_limit": limits.tolist(), "bucket": counts.tolist()}
    return [{"tag": name, "histo": moments | buckets}]
