"""A run's progress: rates for each step, lines on stderr and rows in metrics.jsonl."""

import datetime
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from jshard import ShardingError
from jshard.hardware import hardware_of
from jshard.scripts.job import Job
from jshard.text import printable

_LINES_IN_A_RUN = 20
_LONGEST_SILENCE_SECONDS = 10


def log(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def prepare_metrics_file(out: Path) -> Path:
    path = out / "metrics.jsonl"
    try:
        out.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise ShardingError(f"Cannot write to {out}: {error.strerror}.") from error
    if path.stat().st_size:
        raise ShardingError(f"{path} holds another run's metrics. Choose a new --out.")
    return path


class Progress:
    def __init__(self, job: Job, steps: int, metrics_file: Path | None) -> None:
        hardware = hardware_of(job.plan.axes.device)
        is_half = job.plan.compute_dtype.itemsize == 2
        self._peak_flops = (
            hardware.peak_flops * job.plan.mesh.size if hardware and is_half else None
        )
        self._flops_per_token = job.flops_per_token
        self._tokens = job.batch * job.seq
        self._steps, self._file = steps, metrics_file
        self._started = self._last_step = self._last_line = time.perf_counter()
        self._timed_steps = 0
        self.first_loss = self.last_loss = math.nan

    def record(self, step: int, loss: float) -> None:
        now = time.perf_counter()
        row = {"step": step, "loss": _finite(loss), **self._rates(1, now - self._last_step)}
        self._last_step, self.last_loss = now, loss
        self._timed_steps += 1
        if step == 1:
            self.first_loss = loss
        if step == 1 < self._steps:  # The first step pays for starting the libraries.
            self._started, self._timed_steps = now, 0
        if self._file:
            with self._file.open("a") as file:
                print(json.dumps(row), file=file)
        is_due = step in (1, self._steps) or step % math.ceil(self._steps / _LINES_IN_A_RUN) == 0
        if is_due or now - self._last_line > _LONGEST_SILENCE_SECONDS:
            self._last_line = now
            log(self._line(step))

    def summary(self) -> dict[str, Any]:
        losses = {"first_loss": _finite(self.first_loss), "loss": _finite(self.last_loss)}
        seconds = self._last_step - self._started
        return {"steps": self._steps, **losses, **self._rates(self._timed_steps, seconds)}

    def _rates(self, steps: int, seconds: float) -> dict[str, float | None]:
        rate = steps * self._tokens / seconds
        mfu = self._peak_flops and rate * self._flops_per_token / self._peak_flops
        return {"tokens_per_s": rate, "mfu": mfu}

    def _line(self, step: int) -> str:
        parts = [
            f"step {step:>{len(str(self._steps))}}/{self._steps}",
            f"loss {self.last_loss:.4f}",
        ]
        if self._timed_steps:
            rates = self.summary()
            parts.append(f"{rates['tokens_per_s']:,.0f} tokens/s")
            if rates["mfu"]:
                parts.append(f"MFU {rates['mfu']:.1%}")
            left = (self._steps - step) * self._tokens / rates["tokens_per_s"]
            parts.append(f"{datetime.timedelta(seconds=round(left))} left")
        return "  ".join(parts)


def _finite(x: float) -> float | None:
    """JSON has no NaN."""
    return x if math.isfinite(x) else None
