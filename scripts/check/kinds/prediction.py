"""What `inspect` says of a small step's memory and time, against what the step takes."""

import dataclasses
import functools
import time
from typing import Any

import jax

import jshard
from jshard.models.finetuning.optimizers import make_optimizer
from jshard.scripts.check.common import MEASURE_THEM, REPORT_IT, Outcome, Setup, not_tested
from jshard.scripts.check.kinds.llama import Llama
from jshard.utils.text import format_bytes

MEMORY_ADVICE = (
    "See in nvidia-smi that no other program holds memory. If the figures differ, do not rely on "
    f"what inspect says will fit here, and give --auto a lower --memory. {REPORT_IT}"
)
TIME_ADVICE = (
    "See in nvidia-smi that no other program uses the GPUs, and that neither power nor heat holds "
    f"their clocks down. {MEASURE_THEM}"
)
MEMORY_TOLERANCE, TIME_FACTOR = 0.15, 2
_GPU_SIZES = {"width": 2048, "heads": 16, "kv_heads": 4, "head_dim": 128, "mlp_width": 8192}
_WARM_UP_STEPS, _TIMED_STEPS = 3, 10


@dataclasses.dataclass(frozen=True)
class Trial:
    report: jshard.Report
    step_ms: float
    state_bytes: int  # on one device
    peak_bytes: int | None  # None unless the device keeps count, and the step set a new record


@functools.lru_cache(maxsize=1)
def run_trial(setup: Setup) -> Trial:
    llama, batch = small_step(setup)
    report = inspected(setup, llama, batch)
    step = llama.step.lower(llama.abstract_state(), batch).compile()
    device = setup.own_devices[0]
    before = memory_stats(device)
    state = llama.initial_state()
    for count in (_WARM_UP_STEPS, _TIMED_STEPS):
        start = time.perf_counter()
        for _ in range(count):
            state = step(state, batch)[0]
        jax.block_until_ready(state)
        step_ms = (time.perf_counter() - start) * 1e3 / count

    # JAX cannot reset its record of the most memory in use.
    record = memory_stats(device).get("peak_bytes_in_use", 0)
    is_new = record > before.get("peak_bytes_in_use", 0)
    arrays = jax.tree.leaves((state.params, state.opt_state))
    held = sum(x.addressable_data(0).nbytes for x in arrays)
    return Trial(report, step_ms, held, record - before["bytes_in_use"] if is_new else None)


def small_step(setup: Setup) -> tuple[Llama, Any]:
    """On a GPU it takes more memory than any other check does, and far longer than its dispatch."""
    sizes = {"layers": 1} if setup.is_cpu else {**_GPU_SIZES, "vocabulary": 8192}
    llama = Llama(setup.data_mesh, make_optimizer(1e-4, steps=1000), sizes)
    batch = llama.batch(1, 32) if setup.is_cpu else llama.batch(8, 1024)
    return llama, jshard.shard_batch(batch, llama.plan)


def inspected(setup: Setup, llama: Llama, batch: Any) -> jshard.Report:
    state = llama.abstract_state()
    return jshard.inspect(llama.step, state, batch, plan=llama.plan, hardware=setup.hardware)


def memory_stats(device: Any) -> dict[str, int]:
    return device.memory_stats() or {}


def check_memory(setup: Setup) -> Outcome:
    trial = run_trial(setup)
    what, measured, compiled = "A small step", trial.peak_bytes, trial.report.peak_bytes
    if measured is None:
        what, measured = "A small step's state", trial.state_bytes
        compiled = trial.report.memory["weights"] + trial.report.memory["optimizer_state"]
    detail = (
        f"{what} takes {format_bytes(measured)} on a device (measured), and inspect says "
        f"{format_bytes(compiled)} (compiled)."
    )
    is_peak = trial.peak_bytes is not None
    detail += (
        "" if is_peak else " The device does not show the step's peak, so that was not tested."
    )
    figures = {"is_peak": is_peak, "measured_bytes": measured, "compiled_bytes": compiled}
    return Outcome(abs(measured / compiled - 1) <= MEMORY_TOLERANCE, detail, figures)


def check_time(setup: Setup) -> Outcome:
    trial = run_trial(setup)
    measured, predicted = trial.step_ms, trial.report.step_ms
    took = f"A small step takes {measured:.1f} ms (measured)"
    if predicted is None:
        reason = f"with no GPU's profile, no time is predicted for the {trial.report.device}."
        return not_tested(f"{reason} {took}.", measured_ms=measured)
    is_near = 1 / TIME_FACTOR <= measured / predicted <= TIME_FACTOR
    figures = {"measured_ms": measured, "predicted_ms": predicted}
    return Outcome(is_near, f"{took}, and inspect says {predicted:.1f} ms (predicted).", figures)
