"""A run from start to end: resume or begin, compile, and take the steps that are left."""

import contextlib
import dataclasses
import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import PartitionSpec

from jshard.sharding.mesh import describe_sizes
from jshard.sharding.plan import Plan
from jshard.step.batch import shard_batch
from jshard.step.state import TrainState, abstract_state, init_state
from jshard.step.train_step import make_train_step
from jshard.step.xla_options import jit_step
from jshard.trainer.cluster import require_same_settings
from jshard.trainer.extras import as_given
from jshard.trainer.feeds import feed_of
from jshard.trainer.folder import Position, RunFolder
from jshard.trainer.loop import Loop
from jshard.trainer.memory import Fit
from jshard.trainer.reporting.metrics import require_free_names
from jshard.trainer.reporting.progress import figure_names
from jshard.trainer.reporting.tracker import Tracker
from jshard.trainer.run import Run
from jshard.utils.errors import ShardingError
from jshard.utils.log import log
from jshard.utils.runtime import processes, watchdog
from jshard.utils.runtime.dispatch import paced
from jshard.utils.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Model:
    """What is trained, and how."""

    loss_fn: Callable[..., Any]
    params: PyTree
    load_params: Callable[[], PyTree] | None
    tx: optax.GradientTransformation
    rng: jax.Array | None
    like: TrainState  # its shapes
    skip_above: float | None

    def initial_state(self, plan: Plan) -> TrainState:
        state = init_state(self.load_params() if self.load_params else self.params, self.tx, plan)
        # A model that is built twice may hold a new lambda each time, which makes it another tree.
        return jax.tree.unflatten(jax.tree.structure(self.like), jax.tree.leaves(paced(state)))

    def jitted_step(self, plan: Plan, like: TrainState) -> Any:
        step = make_train_step(
            self.loss_fn, self.tx, plan, rng=self.rng, skip_above=self.skip_above
        )

        def train_step(state: TrainState, batch: PyTree, /, **extras: PyTree) -> Any:
            return step(state, batch, **as_given(extras))

        # Replicated, a metric of any shape can be read by every process.
        shardings = jax.tree.map(lambda x: x.sharding, like), plan.axes.sharding(PartitionSpec())
        return jit_step(train_step, plan, out_shardings=shardings)


def run_steps(
    run: Run, model: Model, batches: Any, keep: int, stack: contextlib.ExitStack
) -> tuple[TrainState, Loop]:
    """The last state, and the loop that made it. The folder stays claimed until `stack` closes."""
    started, state, position, plan = time.perf_counter(), None, Position(), run.plan
    feed = feed_of(batches, plan, run.steps, {})
    _require_agreement(run)
    folder = stack.enter_context(RunFolder(run, run.out, keep)) if run.out else None

    def initial_state() -> TrainState:
        with watchdog.computing():
            initial = model.initial_state(plan)
        if folder and not run.save_frozen:
            folder.leave_out_frozen(initial)
        return initial

    def lower(other: Plan, shapes: PyTree) -> jax.stages.Lowered:
        like, extras = abstract_state(model.params, model.tx, other), run.extras(position.step)
        return model.jitted_step(other, like).lower(like, shard_batch(shapes, other), **extras)

    fit = stack.enter_context(Fit(plan, run.description, lower))
    if folder:
        with watchdog.computing():
            state, position = folder.restore(model.like, initial_state)
            feed = feed_of(batches, plan, run.steps, position.data)
            feed.require_same_data(position.data)
    if folder and state is not None and position.step >= run.steps:
        steps = run.description.option("steps")
        log(f"{run.out} has reached step {position.step}. For more, raise {steps}.")
        folder.begin(position.step, is_done=True)
        return state, Loop(run, feed, position, folder)

    log(_described(run))
    if feed.reads_state:
        state = feed.state = initial_state() if state is None else state
    with contextlib.closing(feed.start(position.step, position.data)) as remaining:
        with watchdog.computing():  # A dataset may have a long way to go to its position.
            first = next(remaining, None)
        if first is None:
            raise ShardingError(
                f"The data has no batch for step {position.step + 1}. Give more, or repeat it."
            )
        if folder:
            feed.position()  # One that cannot be saved is refused now.
        step = model.jitted_step(plan, model.like)
        largest = feed.largest(first)
        lowered = step.lower(model.like, largest, **run.extras(position.step))
        taken = figure_names(run.tokens_per_step) | (
            {"learning_rate"} if run.learning_rate else set()
        )
        require_free_names(lowered.out_info[1], taken)
        fit.check(lowered.compile(), largest)  # `step` finds that, and takes other shapes too.
        state = initial_state() if state is None else state
        log(f"Set up and compiled in {time.perf_counter() - started:.0f} s.")
        if folder:
            folder.begin(position.step, is_done=False)
        tracker = None
        if run.tracker and processes.is_first():
            run_id = folder.run_id if folder else secrets.token_hex(8)
            title = run.out.name if run.out else str(run.description.model)
            tracker = Tracker(run.tracker, run_id, title, _settings(run))
            stack.callback(tracker.close)
        loop = Loop(run, feed, position, folder, tracker)
        return loop.train(step, state, itertools.chain([first], remaining)), loop


def _require_agreement(run: Run) -> None:
    shared: tuple[str, ...] = (
        "steps",
        "out",
        "save_every",
        "save_frozen",
        "validate_every",
        "callback_every",
    )
    shared += ("validate_first", "patience", "keep_every", "keep_best", "branch")
    agreed = {f"{name}=": getattr(run, name) for name in shared}
    agreed |= {"having callbacks": bool(run.callbacks), "validating": bool(run.validate)}
    require_same_settings(run.plan, agreed | (run.description.identity or {}), "arguments")


def _settings(run: Run) -> dict[str, Any]:
    plan, about = run.plan, run.description
    own = {"model": about.model, "steps": run.steps, "mesh": describe_sizes(dict(plan.mesh.shape))}
    own |= {name: getattr(plan, name) for name in ("zero", "microbatches", "compute_dtype")}
    given = (about.identity or {}).get("identity=", {})
    named = {key: given[f"[{key!r}]"] for key in given.get("keys", ())}
    return own | named | dict(about.flags or {})


def _described(run: Run) -> str:
    plan, device = run.plan, run.plan.axes.device
    kind = "simulated CPU" if device.platform == "cpu" else device.device_kind
    spread = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    facts = [describe_sizes(dict(plan.mesh.shape)), f"ZeRO {plan.zero}"]
    if plan.compute_dtype is not None:
        facts.append(str(plan.compute_dtype))
    if (flags := run.description.flags) and {"batch", "seq"} <= flags.keys():
        facts.append(f"{flags['batch']} x {flags['seq']} tokens a step")
    return (
        f"Training {run.description.model} on {plan.mesh.size} {kind} devices{spread}: "
        f"{', '.join(facts)}."
    )
