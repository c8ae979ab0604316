"""Whether a step fits in its devices' memory and, if not, the settings that would."""

import bisect
import dataclasses
import functools
import math
import re
from typing import Any

import jax
import optax
import psutil

import jshard
from jshard import ShardingError
from jshard.hardware.memory import NVLS_VARIABLE, memory_share
from jshard.inspection.compiled.memory import memory_by_kind
from jshard.scripts.job import Job, make_job
from jshard.sharding.offload import is_on_host
from jshard.utils.log import log
from jshard.utils.runtime import processes
from jshard.utils.text import format_bytes

Changes = dict[str, Any]

# What is advised must leave room for the allocator's gaps and the libraries' workspaces.
_USABLE = 0.9
_SHORTER_SEQUENCES = (2, 4, 16)


class Fit:
    """Inside its `with` block, running out of memory ends with advice."""

    def __init__(self, job: Job, tx: optax.GradientTransformation) -> None:
        self._job, self._tx = job, tx
        self._memory = self._peak = device_memory(job)
        self.state = jshard.abstract_state(job.create, tx, job.plan)
        _check_state(job, self.state, self._memory)

    def compile(self, batch: Any) -> jax.stages.Compiled:
        """The train step, unless the compiler can already tell that it will not fit."""
        step = self._job.jitted_step(self._tx).lower(self.state, batch).compile()
        # This also holds back a process that compiled sooner, whose collectives would time out.
        self._peak = max(processes.gather(_peak_bytes(step)))
        if self._peak > self._memory:
            cause = (
                f"a step takes {format_bytes(self._peak)} on each device (compiled), and there "
                f"is {format_bytes(self._memory)}."
            )
            raise self._advice(self._memory, cause)
        return step

    def __enter__(self) -> "Fit":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if re.search(r"(?s)nccl.*out of memory", str(error), re.IGNORECASE):
            raise ShardingError(
                "Out of memory: NCCL needs more than JAX leaves of each GPU. Set "
                f"XLA_PYTHON_CLIENT_MEM_FRACTION={memory_share() - 0.07:.2f}, and unset "
                f"{NVLS_VARIABLE}. jshard check --only nccl-memory measures what NCCL takes."
            ) from error
        # Its type depends on which of JAX's paths met it.
        if "RESOURCE_EXHAUSTED" in str(error) and not isinstance(error, ShardingError):
            # There is less than the device said, and all that is known is that this was too much.
            cause = str(error).partition("\n")[0].rstrip(".") + "."
            raise self._advice(self._peak, cause) from error

    def _advice(self, memory: float, cause: str) -> ShardingError:
        """It compiles a few other settings, to name the mildest that takes well under `memory`."""
        if self._job.flags.auto:
            limit = f"{memory * _USABLE**2 / 2**30:.3g}GiB"
            return ShardingError(f"Out of memory: {cause} Have --auto aim lower: --memory {limit}.")
        log("The step does not fit. Looking for settings that do ...")
        ladder = _ladder(self._job)
        needs = functools.cache(lambda rung: _needs(self._job, self._tx, ladder[rung]))
        rung = bisect.bisect_left(
            range(len(ladder)), True, key=lambda i: needs(i) < memory * _USABLE
        )
        if rung == len(ladder):
            return ShardingError(
                f"Out of memory: {cause} No --zero, --microbatches or --remat fits either. Use "
                "more devices or a smaller model; jshard inspect --devices N shows what each needs."
            )
        flags = " ".join(f"--{name} {value}" for name, value in ladder[rung].items())
        return ShardingError(
            f"Out of memory: {cause} It would fit with {flags}, which takes "
            f"{format_bytes(needs(rung))} on each device (compiled)."
        )


def device_memory(job: Job) -> float:
    """Simulated devices share the host's memory, and past that the system just kills the run."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        size = psutil.virtual_memory().total / job.plan.mesh.size
    else:
        size = (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return min(processes.gather(size))


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    return sum(memory_by_kind(compiled, []).values())


def _check_state(job: Job, state: jshard.TrainState, memory: float) -> None:
    """Refuse at once, with no compiling, a model that no sharding of these devices holds."""
    on_gpus = job.plan.axes.device.platform != "cpu"
    held = [x for x in jax.tree.leaves(state) if not (on_gpus and is_on_host(x.sharding))]
    total = sum(x.size * x.dtype.itemsize for x in held)
    if total <= memory * job.plan.mesh.size:
        return
    described = f"The state of {job.flags.model} takes {format_bytes(total)}"
    if not on_gpus:
        raise ShardingError(
            f"{described}, more than this machine's memory. Train it on GPUs, cut it with "
            "--layers, or see how it would run with jshard inspect --hardware h100."
        )
    raise ShardingError(
        f"Out of memory. {described}, and {job.plan.mesh.size} devices have "
        f"{format_bytes(memory)} each. That alone needs {math.ceil(total / memory)} devices at "
        "--zero 3, and activations need more. --optimizer adafactor keeps the least, and --offload "
        "optimizer uses the host's memory. Try a larger cluster with "
        "jshard inspect --hardware h100 --devices N."
    )


def _ladder(job: Job) -> list[Changes]:
    """Each rung adds to the one before. Only the last few change what is learnt."""
    plan, rows = job.plan, job.batch // job.plan.axes.batch_shards
    steps: list[Changes] = [{"zero": 3}] if plan.zero < 3 and plan.axes.batch_shards > 1 else []
    count = plan.microbatches
    for parts in range(count + 1, min(rows, 2**16) + 1):
        if rows % parts == 0 and (parts >= 2 * count or parts == rows):
            steps.append({"microbatches": (count := parts)})
    steps += [{"remat": "full"}] if plan.remat != "full" else []
    steps += [{"seq": job.seq // n} for n in _SHORTER_SEQUENCES if job.seq // n >= 2]
    return [functools.reduce(dict.__or__, steps[: i + 1]) for i in range(len(steps))]


def _needs(job: Job, tx: optax.GradientTransformation, changes: Changes) -> int:
    same: Changes = {"batch": job.batch, "seq": job.seq}
    other = make_job(
        dataclasses.replace(job.flags, **same | changes), job.plan.mesh, recipe=job.recipe
    )
    state = jshard.abstract_state(other.create, tx, other.plan)
    # Tuning kernels takes memory, and the help of processes that may not have run out.
    options = {"xla_gpu_autotune_level": 0} if job.plan.axes.device.platform == "gpu" else None
    return _peak_bytes(other.jitted_step(tx).lower(state, other.batch_shapes).compile(options))
