"""A run from start to end: resume or begin, compile, and take the steps that are left."""

import contextlib
import dataclasses
import hashlib
import itertools
import time
from collections.abc import Mapping
from typing import Any

import jax

from jshard.sharding.mesh import describe_sizes
from jshard.sharding.plan import Plan
from jshard.step.state import TrainState
from jshard.trainer.folder import Position, RunFolder
from jshard.trainer.loop import Loop
from jshard.trainer.settings import Settings
from jshard.trainer.task import Task
from jshard.utils.errors import ShardingError
from jshard.utils.log import log
from jshard.utils.runtime import processes, watchdog
from jshard.utils.runtime.dispatch import paced


@dataclasses.dataclass(frozen=True)
class Outcome:
    state: TrainState
    summary: dict[str, Any]
    signal: int = 0  # one that was caught


def run_task(task: Task, settings: Settings, folder: RunFolder | None) -> Outcome:
    started, state, position = time.perf_counter(), None, Position()
    if folder:
        with watchdog.computing():
            state, position = folder.restore(task, save_frozen=settings.save_frozen)
            task.feed.require_same_data(position.data)
    if folder and state is not None and position.step >= settings.steps:
        steps = settings.caller.option(settings.steps_option)
        log(f"{settings.out} has reached step {position.step}. For more, raise {steps}.")
        folder.begin(position.step, is_done=True, tensorboard=settings.tensorboard)
        return Outcome(state, Loop(task, settings, position, folder).summary())

    log(_described(task))
    with contextlib.closing(task.feed.start(position.step, position.data)) as batches:
        with watchdog.computing():  # A dataset may have a long way to go to its position.
            first = next(batches, None)
        if first is None:
            raise ShardingError(
                f"The data has no batch for step {position.step + 1}. Give more, or repeat it."
            )
        if folder:
            task.feed.position()  # One that cannot be saved is refused now.
        step = task.compile(first, **task.extras(position.step))
        if state is None:
            with watchdog.computing():
                state = paced(task.initial_state())
            if folder and not settings.save_frozen:
                folder.leave_out_frozen(state, task)
        log(f"Set up and compiled in {time.perf_counter() - started:.0f} s.")
        if folder:
            folder.begin(position.step, is_done=False, tensorboard=settings.tensorboard)
        loop = Loop(task, settings, position, folder)
        state = loop.train(step, state, itertools.chain([first], batches))
    return Outcome(state, loop.summary(), loop.signal)


def require_same_settings(plan: Plan, settings: Mapping[str, Any], what: str) -> None:
    """Processes that differ in these would wait for each other for ever, or learn nonsense."""
    if jax.process_count() == 1:
        return
    if len({device.process_index for device in plan.mesh.devices.flat}) < jax.process_count():
        raise ShardingError("The mesh leaves a process with no device. Set one axis to -1.")
    mine = {name: str(x) for name, x in settings.items()}
    mine["the plan"] = hashlib.sha256(plan.to_json().encode()).hexdigest()[:8]
    first, *others = processes.gather(mine)
    for i, other in enumerate(others, start=1):
        for name in (name for name in first if first[name] != other.get(name)):
            raise ShardingError(
                f"Process 0 has {first[name]} for {name}, and process {i} has {other.get(name)}. "
                f"Give them all the same {what}."
            )


def _described(task: Task) -> str:
    plan, device = task.plan, task.plan.axes.device
    kind = "simulated CPU" if device.platform == "cpu" else device.device_kind
    spread = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    facts = [describe_sizes(dict(plan.mesh.shape)), f"ZeRO {plan.zero}"]
    facts += [str(x) for x in (plan.compute_dtype, task.batch_description) if x is not None]
    return (
        f"Training {task.description} on {plan.mesh.size} {kind} devices{spread}: "
        f"{', '.join(facts)}."
    )
