"""The stopwatches, which are the same for every contender."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import psutil

WARM_UP_STEPS = 3
NEW_TOKENS = 1 + 128  # the prefill's, and those that are decoded
COPY_BYTES = 2**28  # five times an H100's cache

# Queues a step on a batch of tokens, and gives a function that waits for its loss.
Step = Callable[[np.ndarray], Callable[[], float]]
# Gives prompts' first new tokens and then the rest, as `[steps, batch]` arrays.
Decode = Callable[[np.ndarray], Iterator[np.ndarray]]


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


def time_each(run: Callable[[np.ndarray], Any], batches: np.ndarray) -> dict[str, Any]:
    """Latency: `run` waits for its result."""
    ends = [time.perf_counter()]
    for tokens in batches:
        run(tokens)
        ends.append(time.perf_counter())
    seconds = np.diff(ends)
    return {**spread(seconds[WARM_UP_STEPS:-1]), "compile_s": seconds[0]}


def time_decoding(decode: Decode, batches: np.ndarray) -> dict[str, Any]:
    """A step is one new token for every row, as the mean over a generation."""
    prefills, rests, texts = [], [], []
    for prompts in batches[:-1]:
        started, pieces = time.perf_counter(), decode(prompts)
        first = next(pieces)
        prefills.append(time.perf_counter() - started)
        texts.append(np.concatenate([first, *pieces]))
        rests.append(time.perf_counter() - started - prefills[-1])
    return {
        **spread(np.array(rests[WARM_UP_STEPS:]) / (NEW_TOKENS - 1)),
        "prefill_ms": 1e3 * np.median(prefills[WARM_UP_STEPS:]),
        "compile_s": prefills[0] + rests[0],
        "notes": {"first_tokens": texts[0][:8, 0].tolist()},
    }


def copy_rate(copy: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Bytes read and written in a second, by a `copy` of COPY_BYTES, at its best of five."""
    repeats, seconds = 20, []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(repeats):
            last = copy()
        wait(last)
        seconds.append(time.perf_counter() - started)
    return 2 * COPY_BYTES * repeats / min(seconds)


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
