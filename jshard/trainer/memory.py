"""Whether a step fits in its devices' memory and, if not, the settings that would."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import jax
import psutil

from jshard.hardware.memory import NVLS_VARIABLE, memory_share
from jshard.inspection.compiled.memory import memory_by_kind
from jshard.sharding.offload import is_on_host
from jshard.sharding.plan import Plan
from jshard.sharding.plan.notes import narrower_weights
from jshard.sharding.specs import one_layer, split_over_data
from jshard.step.gradients import NoLayersError
from jshard.step.state import TrainState
from jshard.trainer.run import Description
from jshard.utils.errors import ShardingError
from jshard.utils.log import log
from jshard.utils.partition_specs import dims_of, spec_of
from jshard.utils.runtime import processes
from jshard.utils.text import format_bytes
from jshard.utils.trees import PyTree, bytes_of

Changes = dict[str, Any]

# What is advised must leave room for the allocator's gaps and the libraries' workspaces.
_USABLE = 0.9
_SHORTER_SEQUENCES = (2, 4, 16)


class Fit:
    """Inside its `with` block, running out of memory ends with advice.

    `lower` gives the step for a plan and a batch's shapes.
    """

    def __init__(
        self, plan: Plan, about: Description, lower: Callable[[Plan, PyTree], jax.stages.Lowered]
    ) -> None:
        self._plan, self._about, self._lower = plan, about, lower
        self._memory = self._peak = device_memory(plan)
        self._batch: PyTree = None

    def check(self, step: jax.stages.Compiled, batch: PyTree) -> None:
        """Refuse it, if the compiler can already tell that it will not fit."""
        self._batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
        # This also holds back a process that compiled sooner, whose collectives would time out.
        self._peak = max(processes.gather(_peak_bytes(step)))
        if self._peak > self._memory:
            cause = (
                f"a step takes {format_bytes(self._peak)} on each device (compiled), and there "
                f"is {format_bytes(self._memory)}."
            )
            raise self._advice(self._memory, cause)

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
        option = self._about.option
        if self._plan.prediction:
            limit = memory * _USABLE**2
            size = f"{limit / 2**30:.3g}GiB" if self._about.flags else int(limit)
            aim = option("memory", size)
            return ShardingError(f"Out of memory: {cause} Have the solver aim lower: {aim}.")
        log("The step does not fit. Looking for settings that do ...")
        ladder = self._ladder()
        needs = functools.cache(lambda rung: self._needs(ladder[rung]))
        rung = bisect.bisect_left(
            range(len(ladder)), True, key=lambda i: needs(i) < memory * _USABLE
        )
        if rung == len(ladder):
            tried = f"{option('zero')}, {option('microbatches')} or {option('remat')}"
            return ShardingError(
                f"Out of memory: {cause} No {tried} fits either. Use more devices or a smaller "
                f"model; jshard inspect --devices N shows what each needs.{self._narrower()}"
            )
        settings = " ".join(option(name, value) for name, value in ladder[rung].items())
        return ShardingError(
            f"Out of memory: {cause} It would fit with {settings}, which takes "
            f"{format_bytes(needs(rung))} on each device (compiled).{self._narrower()}"
        )

    def _narrower(self) -> str:
        return narrower_weights(self._plan, self._about.option)

    def _ladder(self) -> list[Changes]:
        """Each rung adds to the one before. Only the last few change what is learnt."""
        plan, shapes = self._plan, [x.shape for x in jax.tree.leaves(self._batch) if x.shape]
        if not shapes:
            return []
        steps: list[Changes] = [{"zero": 3}] if plan.zero < 3 and plan.axes.storage else []
        count, rows = plan.microbatches, shapes[0][0] // plan.axes.batch_shards
        for parts in range(count + 1, min(rows, 2**16) + 1):
            if rows % parts == 0 and (parts >= 2 * count or parts == rows):
                steps.append({"microbatches": (count := parts)})
        with contextlib.suppress(NoLayersError):
            if plan.remat != "full":
                self._lower(dataclasses.replace(plan, remat="full"), self._batch)
                steps.append({"remat": "full"})
        if isinstance(self._batch, dict) and "tokens" in self._batch:
            seq = self._batch["tokens"].shape[1]
            steps += [{"seq": seq // n} for n in _SHORTER_SEQUENCES if seq // n >= 2]
        return list(itertools.accumulate(steps, operator.or_))

    def _needs(self, changes: Changes) -> float:
        settings, batch = dict(changes), self._batch
        if seq := settings.pop("seq", None):
            rows, old = batch["tokens"].shape
            batch = jax.tree.map(
                lambda x: x.update(shape=(rows, seq)) if x.shape == (rows, old) else x, batch
            )
        plan = _stored_in_shards(self._plan) if "zero" in settings else self._plan
        # Tuning kernels takes memory, and the help of processes that may not have run out.
        options: Any = {"xla_gpu_autotune_level": 0} if plan.axes.device.platform == "gpu" else None
        return _peak_bytes(
            self._lower(dataclasses.replace(plan, **settings), batch).compile(options)
        )


def _stored_in_shards(plan: Plan) -> Plan:
    """Each matrix as ZeRO 3 would store it."""
    placements = []
    for p in plan.placements:
        shape, stored = p.shape[p.stacked :], p.stored
        if len(shape) >= 2:
            layer = split_over_data(shape, one_layer(stored) if p.stacked else stored, plan.axes)
            stored = spec_of([*dims_of(stored, 1)[: p.stacked], *dims_of(layer)])
        placements.append(dataclasses.replace(p, stored=stored))
    return dataclasses.replace(plan, placements=tuple(placements))


def device_memory(plan: Plan) -> float:
    """Simulated devices share the host's memory, and past that the system just kills the run."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        size = psutil.virtual_memory().total / plan.mesh.size
    else:
        size = (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return min(processes.gather(size))


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    return sum(memory_by_kind(compiled, []).values())


def require_room(state: TrainState, plan: Plan, model: str, option: Callable[..., str]) -> None:
    """Refuse at once, with no compiling, a model that no sharding of these devices holds."""
    memory = device_memory(plan)
    on_gpus = plan.axes.device.platform != "cpu"
    held = [x for x in jax.tree.leaves(state) if not (on_gpus and is_on_host(x.sharding))]
    total = sum(bytes_of(x.size, x.dtype) for x in held)
    if total <= memory * plan.mesh.size:
        return
    described = f"The state of {model} takes {format_bytes(total)}"
    if not on_gpus:
        raise ShardingError(
            f"{described}, more than this machine's memory. Train it on GPUs, cut it with "
            "--layers, or see how it would run with jshard inspect --hardware h100."
        )
    raise ShardingError(
        f"Out of memory. {described}, and {plan.mesh.size} devices have "
        f"{format_bytes(memory)} each. That alone needs {math.ceil(total / memory)} devices at "
        "--zero 3, and activations need more. --optimizer adafactor keeps the least, and --offload "
        "optimizer uses the host's memory. Try a larger cluster with "
        f"jshard inspect --hardware h100 --devices N.{narrower_weights(plan, option)}"
    )
