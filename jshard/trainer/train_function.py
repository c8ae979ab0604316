"""`jshard.trainer.train`."""

import contextlib
import dataclasses
import functools
import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.sharding import PartitionSpec

from jshard.sharding.plan import Plan
from jshard.step.state import TrainState, abstract_state, init_state
from jshard.step.train_step import make_train_step
from jshard.step.xla_options import jit_step
from jshard.trainer import fingerprints
from jshard.trainer.extras import as_given, extras_at
from jshard.trainer.feeds import feed_of
from jshard.trainer.folder import RunFolder
from jshard.trainer.identity import identity_of, parameter_count
from jshard.trainer.metrics import require_free_names
from jshard.trainer.progress import figure_names
from jshard.trainer.run import require_same_settings, run_task
from jshard.trainer.settings import Callback, Caller, Settings
from jshard.trainer.task import Extras, Step, Task
from jshard.trainer.validation import Validation, values_of
from jshard.utils.current_mesh import no_mesh
from jshard.utils.defaults import KEEP
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.files import disk
from jshard.utils.log import silenced
from jshard.utils.runtime import compile_cache, processes, watchdog
from jshard.utils.trees import PyTree


def train(
    loss_fn: Callable[..., Any],
    params: PyTree | Callable[[], PyTree],
    tx: optax.GradientTransformation,
    plan: Plan,
    batches: Any,
    *,
    steps: int,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    keep: int = KEEP,
    save_frozen: bool | None = None,
    identity: Mapping[str, Any] | None = None,
    rng: jax.Array | None = None,
    extras: Extras | Callable[[int], Extras] | None = None,
    validation: Any = None,
    validate_every: int | None = None,
    callbacks: Sequence[Callback] = (),
    callback_every: int = 1,
    learning_rate: optax.Schedule | None = None,
    tokens_per_step: int | None = None,
    flops_per_token: float | None = None,
    max_skipped: int = 10,
    tensorboard: bool = True,
    profile: bool = False,
    hang_timeout: float = watchdog.DEFAULT_SECONDS,
) -> TrainState:
    """Train for `steps` steps in all, resuming from `out`, and return the last state.

    SIGTERM and Ctrl-C make it save, and then take their usual effect. On many hosts, every process
    makes the same call.

    Args:
      loss_fn: as for `make_train_step`. Its metrics go in the logs.
      params: the parameters, which are copied, or a function of no arguments that builds them.
      tx: any optax optimizer.
      plan: the layout.
      batches: a function from the step's number, counted from 0, to the global batch, or a Grain
        `MapDataset` or `IterDataset` of global batches.
      steps: the step to end at.
      out: the folder for checkpoints and logs. With none, nothing is written.
      save_every: steps between checkpoints, or 0 for none. By default, every 15 minutes.
      keep: how many checkpoints to keep. A resumed run remembers it.
      save_frozen: whether checkpoints hold the untrained weights that are still as in `params`,
        or only their checksums. By default they do unless most weights are frozen, as under LoRA.
      identity: JSON values, such as the data's name, that a resumed run must share.
      rng: if given, `loss_fn` gets a third argument: a new key for each step and microbatch.
      extras: keywords for `loss_fn`, or a function from the step's number to them.
      validation: a list or Grain dataset of batches to average `loss_fn` over, or a function from
        the parameters to a dict of metrics.
      validate_every: steps between validations. By default, a tenth of `steps`.
      callbacks: functions of the state and its row of the logs. One that returns True ends the run.
      callback_every: steps between their calls.
      learning_rate: the schedule in `tx`, only to be logged.
      tokens_per_step: to log tokens/s in place of steps/s.
      flops_per_token: to log MFU too.
      max_skipped: stop after this many steps in a row that are not finite.
      tensorboard: whether to write TensorBoard's logs in `out`.
      profile: whether to trace a few steps into `profile/` in `out`.
      hang_timeout: seconds without progress after which the process prints its threads and exits
        with status 1, or 0 for never.
    """
    plan.axes.require_devices()
    settings = Settings(
        caller=Caller.PYTHON,
        steps=steps,
        out=None if out is None else disk.named_path("out", out),
        save_every=save_every,
        save_frozen=_is_mostly_trained(plan) if save_frozen is None else save_frozen,
        max_skipped=max_skipped,
        tensorboard=tensorboard,
        profile=profile,
        validate_every=validate_every,
        callbacks=[callbacks] if callable(callbacks) else list(callbacks),
        callback_every=callback_every,
    )
    require_count("keep", keep)
    if tokens_per_step is not None or flops_per_token is not None:
        require_count("tokens_per_step", tokens_per_step)
    if validate_every and validation is None:
        raise ShardingError("validate_every= needs validation=, the batches to validate on.")
    if learning_rate is not None and not callable(learning_rate):
        raise ShardingError("learning_rate= is only logged, and takes the schedule given to tx.")
    if not 0 <= hang_timeout <= watchdog.MAX_SECONDS:
        raise ShardingError(f"hang_timeout={hang_timeout} must be a number of seconds, or 0.")

    # The caller's functions run under the caller's mesh, which need not be the plan's.
    as_called = functools.partial(_under_mesh, jax.sharding.get_mesh())
    with contextlib.ExitStack() as stack:
        stack.enter_context(watchdog.watching(hang_timeout, "hang_timeout="))
        stack.enter_context(no_mesh())
        if not processes.is_first():
            stack.enter_context(silenced())
        stack.enter_context(compile_cache.only_if_shared(plan.axes.device))
        settings = dataclasses.replace(settings, callbacks=[*map(as_called, settings.callbacks)])
        rng = None if rng is None else _on_no_mesh(rng)
        state = abstract_state(params, tx, plan)
        taken = figure_names(tokens_per_step) | ({"learning_rate"} if learning_rate else set())
        step = make_train_step(loss_fn, tx, plan, rng=rng)
        task = Task(
            plan=plan,
            abstract_state=state,
            initial_state=lambda: _like(state, init_state(params, tx, plan)),
            compile=functools.partial(_compile, step, plan, state, taken),
            feed=feed_of(as_called(batches) if callable(batches) else batches, plan, steps),
            description=f"{parameter_count(state):,} parameters",
            extras=extras_at(as_called(extras) if callable(extras) else extras, plan),
            validate=_validator(validation, as_called, loss_fn, plan, rng),
            learning_rate=learning_rate,
            tokens_per_step=tokens_per_step,
            flops_per_token=flops_per_token,
        )
        whose = identity_of(state, rng, identity)
        shared = ("steps", "out", "save_every", "save_frozen", "validate_every", "callback_every")
        agreed = {f"{name}=": getattr(settings, name) for name in shared}
        agreed |= {"having callbacks": bool(settings.callbacks), "validating": bool(task.validate)}
        require_same_settings(plan, {**agreed, **whose}, "arguments")
        folder = None
        if settings.out:
            folder = stack.enter_context(RunFolder(settings.out, keep, whose, Caller.PYTHON))
            folder.describe({}, {"optimizer": fingerprints.of_optimizer(tx, state, plan)}, {})
        outcome = run_task(task, settings, folder)
    if outcome.signal:
        _pass_on(signal.Signals(outcome.signal))
    return outcome.state


def _is_mostly_trained(plan: Plan) -> bool:
    sizes = [math.prod(p.shape) for p in plan.placements]
    return 2 * sum(sizes[i] for i in plan.trained) >= sum(sizes)


def _on_no_mesh(key: jax.Array) -> jax.Array:
    """A key belongs to the mesh that was current when it was made, and no other would take it."""
    data = jax.device_get(jax.random.key_data(key))
    is_typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)) if is_typed else data


def _like(abstract: TrainState, state: TrainState) -> TrainState:
    """A model that is built twice may hold a new lambda each time, which makes it another tree."""
    return jax.tree.unflatten(jax.tree.structure(abstract), jax.tree.leaves(state))


def _compile(
    step: Step, plan: Plan, state: TrainState, taken: set[str], batch: PyTree, /, **extras: PyTree
) -> Step:
    def train_step(state: TrainState, batch: PyTree, /, **extras: PyTree) -> Any:
        return step(state, batch, **as_given(extras))

    # Replicated, a metric of any shape can be read by every process.
    shardings = (jax.tree.map(lambda x: x.sharding, state), plan.axes.sharding(PartitionSpec()))
    jitted = jit_step(train_step, plan, out_shardings=shardings)
    lowered = jitted.lower(state, batch, **extras)
    require_free_names(lowered.out_info[1], taken)
    lowered.compile()
    processes.gather(None)  # The collectives of a process that compiled sooner would time out.
    return jitted  # It finds that compilation, and also takes batches of other shapes.


def _validator(
    validation: Any,
    as_called: Callable[[Any], Any],
    loss_fn: Callable[..., Any],
    plan: Plan,
    rng: jax.Array | None,
) -> Callable[[TrainState, Extras], Mapping[str, Any]] | None:
    if validation is None:
        return None
    if not callable(validation):
        return Validation(loss_fn, plan, validation, rng)

    def validate(state: TrainState, _: Extras) -> Mapping[str, Any]:
        with watchdog.computing():
            found = as_called(validation)(state.params)
        return values_of(found if isinstance(found, Mapping) else {"loss": found})

    return validate


def _under_mesh(mesh: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def called(*args: Any) -> Any:
        with jax.set_mesh(None if mesh.empty else mesh):
            return function(*args)

    return called


def _pass_on(number: signal.Signals) -> None:
    """A program must not go on, to export its model, say, as if the run had ended."""
    if not callable(signal.getsignal(number)):
        raise SystemExit(128 + number)
    signal.raise_signal(number)
