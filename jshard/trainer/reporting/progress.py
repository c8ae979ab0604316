"""A run's progress: a row for each step, and a line on stderr for some."""

import contextlib
import datetime
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from jshard.hardware.profiles import hardware_of
from jshard.trainer.reporting.metrics import for_json
from jshard.trainer.run import Run
from jshard.utils.log import log

_LINES_IN_A_RUN = 20
_LONGEST_SILENCE_SECONDS = 10
_SHOWN = ("loss", "reward")


def figure_names(tokens_per_step: object) -> set[str]:
    """What `Progress` adds to a row."""
    rates = {"tokens_per_s", "mfu"} if tokens_per_step else {"steps_per_s"}
    return {"step", "data_wait_s", *rates}


class Progress:
    def __init__(self, run: Run) -> None:
        plan, hardware = run.plan, hardware_of(run.plan.axes.device)
        is_half = plan.compute_dtype is not None and plan.compute_dtype.itemsize == 2
        self._peak_flops = hardware.peak_flops * plan.mesh.size if hardware and is_half else None
        self._flops_per_token = run.flops_per_token
        self._tokens, self._steps = run.tokens_per_step, run.steps
        self._last_step = self._last_line = time.perf_counter()
        self._rows = self._timed_steps = 0
        self._seconds = self._waited = 0.0
        self._timed_tokens = 0

    def row(self, step: int, values: Mapping[str, Any]) -> dict[str, Any]:
        """The row of a step that has just ended. `values` has `loss` and `data_wait_s`."""
        now = time.perf_counter()
        seconds, self._last_step = now - self._last_step, now
        self._rows += 1
        if self._rows == 2:  # The first step pays for starting the libraries.
            self._timed_steps, self._timed_tokens, self._seconds, self._waited = 0, 0, 0.0, 0.0
        tokens = self._tokens(step - 1) if callable(self._tokens) else self._tokens or 0
        self._timed_tokens += tokens
        self._timed_steps += 1
        self._seconds += seconds
        self._waited += values["data_wait_s"]
        is_due = step == self._steps or step % math.ceil(self._steps / _LINES_IN_A_RUN) == 0
        if is_due or self._rows == 1 or now - self._last_line > _LONGEST_SILENCE_SECONDS:
            self._last_line = now
            log(self._line(step, values))
        return {"step": step, **for_json(dict(values)), **self._rates(1, tokens, seconds)}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time that belongs to no step, such as a validation's."""
        started = time.perf_counter()
        yield
        self._last_step += time.perf_counter() - started

    def summary(self) -> dict[str, float | None]:
        if not self._timed_steps:
            return dict.fromkeys(("tokens_per_s", "mfu", "data_wait_share"))
        rates = self._rates(self._timed_steps, self._timed_tokens, self._seconds)
        return {**rates, "data_wait_share": min(1.0, self._waited / self._seconds)}

    def _rates(self, steps: int, tokens: int, seconds: float) -> dict[str, Any]:
        if not self._tokens:
            return {"steps_per_s": steps / seconds}
        rate, flops = tokens / seconds, self._flops_per_token
        mfu = flops and self._peak_flops and rate * flops / self._peak_flops
        return {"tokens_per_s": rate, "mfu": mfu}

    def _line(self, step: int, values: Mapping[str, Any]) -> str:
        parts = [f"step {step:>{len(str(self._steps))}}/{self._steps}"]
        parts += [f"{x} {values[x]:.4f}" for x in _SHOWN if isinstance(values.get(x), int | float)]
        if self._rows > 1:
            rates: dict[str, Any] = self.summary()
            if self._tokens:
                parts.append(f"{rates['tokens_per_s']:,.0f} tokens/s")
            else:
                parts.append(f"{rates['steps_per_s']:.3g} steps/s")
            if rates.get("mfu"):
                parts.append(f"MFU {rates['mfu']:.1%}")
            left = (self._steps - step) * self._seconds / self._timed_steps
            parts.append(f"{datetime.timedelta(seconds=round(left))} left")
            parts.append(f"data wait {rates['data_wait_share']:.1%}")
        return "  ".join(parts)
