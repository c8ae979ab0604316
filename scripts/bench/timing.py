"""The one stopwatch that every contender's training is timed by."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import psutil

WARM_UP_STEPS = 3

# Queues a step on a batch of tokens, and gives a function that waits for its loss.
Step = Callable[[np.ndarray], Callable[[], float]]


def time_training(step: Step, batches: np.ndarray) -> dict[str, Any]:
    """Each step is queued before the last is waited for, as a training loop does."""
    started = time.perf_counter()
    losses = [step(batches[0])()]
    compile_s = time.perf_counter() - started
    ends, waiting = [], step(batches[1])
    for tokens in batches[2:]:
        wait, waiting = waiting, step(tokens)
        losses.append(wait())
        ends.append(time.perf_counter())
    losses.append(waiting())
    return {
        **spread(np.diff(ends)[WARM_UP_STEPS - 2 :]),
        "compile_s": compile_s,
        "losses": [loss if math.isfinite(loss) else None for loss in losses],
    }


def batches_needed(steps: int) -> int:
    """The last one only keeps the device's queue full."""
    return WARM_UP_STEPS + steps + 1


def spread(seconds: Sequence[float] | np.ndarray) -> dict[str, float]:
    low, median, high = 1e3 * np.percentile(seconds, [10, 50, 90])
    return {"step_ms": median, "step_ms_p10": low, "step_ms_p90": high}


def jax_peak_bytes() -> int:
    statistics = [device.memory_stats() for device in jax.local_devices()]
    return max(s["peak_bytes_in_use"] if s else process_bytes() for s in statistics)


def process_bytes() -> int:
    return psutil.Process().memory_info().rss
