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

from jshard.sharding.plan import Plan
from jshard.step.state import TrainState, abstract_state
from jshard.trainer.extras import extras_at
from jshard.trainer.feeds import are_own
from jshard.trainer.identity import identity_of, of_optimizer, parameter_count
from jshard.trainer.reporting.tracker import TrackerName, require_tracker
from jshard.trainer.run import Callback, Description, Extras, Run
from jshard.trainer.starting import Model, run_steps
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
    keep_every: int | None = None,
    keep_best: int | None = None,
    branch: str | os.PathLike[str] | None = None,
    branch_step: int | None = None,
    save_frozen: bool | None = None,
    identity: Mapping[str, Any] | None = None,
    rng: jax.Array | None = None,
    extras: Extras | Callable[[int], Extras] | None = None,
    validation: Any = None,
    validate_every: int | None = None,
    validate_first: bool = False,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    callback_every: int = 1,
    learning_rate: optax.Schedule | None = None,
    tokens_per_step: int | Callable[[int], int] | None = None,
    flops_per_token: float | None = None,
    max_skipped: int = 10,
    skip_above: float | None = None,
    tensorboard: bool = True,
    tracker: TrackerName | None = None,
    profile: bool = False,
    hang_timeout: float = watchdog.DEFAULT_SECONDS,
    load_params: Callable[[], PyTree] | None = None,
    on_end: Callable[[dict[str, Any]], Any] | None = None,
    description: Description | None = None,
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
        `MapDataset` or `IterDataset` of global batches. A function whose second parameter is
        `state` also gets the state that the batch is for.
      steps: the step to end at.
      out: the folder or bucket's URL for checkpoints and logs. With none, nothing is written.
      save_every: steps between checkpoints, or 0 for none. By default, every 15 minutes.
      keep: how many checkpoints to keep. A resumed run remembers it.
      keep_every: also save and keep the steps that this divides. It is remembered too.
      keep_best: also save and keep this many steps with the lowest validation loss.
      branch, branch_step: another run's folder, and which of its checkpoints, by default the
        newest. While `out` has none of its own, the run goes on from that one.
      save_frozen: whether checkpoints hold the untrained weights that are still as in `params`,
        or only their checksums. By default they do unless most weights are frozen, as under LoRA.
      identity: JSON values, such as the data's name, that a resumed run must share.
      rng: if given, `loss_fn` gets a third argument: a new key for each step and microbatch.
      extras: keywords for `loss_fn`, or a function from the step's number to them.
      validation: a list or Grain dataset of batches to average `loss_fn` over, or a function from
        the parameters to a dict of metrics.
      validate_every: steps between validations. By default, a tenth of `steps`.
      validate_first: whether to validate before the first step too. That step's row then has the
        metrics, as `initial_validation_loss` and so on.
      patience: end the run after this many validations in a row with no lower loss.
      callbacks: functions of the state and its row of the logs. One that returns True ends the run.
      callback_every: steps between their calls.
      learning_rate: the schedule in `tx`, only to be logged.
      tokens_per_step: a number, or a function of the step's, to log tokens/s in place of steps/s.
      flops_per_token: to log MFU too.
      max_skipped: stop after this many steps in a row that are skipped.
      skip_above: skip a step whose gradient's norm is above this, as one that is not finite is.
      tensorboard: whether to write TensorBoard's logs in `out`.
      tracker: "wandb" or "mlflow", to send it the settings and every row.
      profile: whether to trace a few steps into `profile/` in `out`.
      hang_timeout: seconds without progress after which the process prints its threads and exits
        with status 1, or 0 for never.
      load_params: reads the first weights from a disk, if they are needed. `params` then gives only
        their shapes.
      on_end: a function of the run's summary: its losses, its speed and any signal that stopped it.
      description: for a program that is built on this function.
    """
    plan.axes.require_devices()
    require_count("keep", keep)
    if tracker:
        require_tracker(tracker)
    if branch is None and branch_step is not None:
        raise ShardingError("branch_step= needs branch=, the folder of the run to go on from.")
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
        rng = None if rng is None else _on_no_mesh(rng)
        like, about = abstract_state(params, tx, plan), description or Description()
        if about.identity is None:
            optimizer = {"optimizer": of_optimizer(tx, like, plan)} if out else {}
            whose, notes = identity_of(like, rng, identity), {**optimizer, **about.notes}
            about = dataclasses.replace(about, identity=whose, notes=notes)
        run = Run(
            plan=plan,
            description=_with_what_is_known(about, like, batches),
            steps=steps,
            out=None if out is None else disk.named_path("out", out),
            save_every=save_every,
            keep_every=keep_every,
            keep_best=keep_best,
            branch=None if branch is None else (disk.named_path("branch", branch), branch_step),
            tracker=tracker,
            save_frozen=_is_mostly_trained(plan) if save_frozen is None else save_frozen,
            max_skipped=max_skipped,
            tensorboard=tensorboard,
            profile=profile,
            extras=extras_at(as_called(extras), plan),
            validate=_validator(as_called(validation), loss_fn, plan, rng),
            validate_every=validate_every,
            validate_first=validate_first,
            patience=patience,
            callbacks=list(map(as_called, [callbacks] if callable(callbacks) else callbacks)),
            callback_every=callback_every,
            learning_rate=learning_rate,
            tokens_per_step=tokens_per_step,
            flops_per_token=flops_per_token,
        )
        model = Model(loss_fn, params, load_params, tx, rng, like, skip_above)
        state, loop = run_steps(run, model, as_called(batches), keep, stack)
        if on_end:
            with watchdog.computing():
                on_end(loop.summary())
    if loop.signal:
        _pass_on(signal.Signals(loop.signal))
    return state


def _with_what_is_known(about: Description, like: TrainState, batches: Any) -> Description:
    """jshard's own models and datasets say enough of themselves for a run to be read later."""
    identity, notes = dict(about.identity or {}), {}
    if describe := getattr(type(like.params), "describe_for_run", None):
        notes["model"] = describe(like.params)
    if are_own(batches):
        identity["dataset"] = batches.identity
        notes |= batches.notes
    model = about.model or f"{parameter_count(like):,} parameters"
    return dataclasses.replace(about, model=model, identity=identity, notes=notes | {**about.notes})


def _is_mostly_trained(plan: Plan) -> bool:
    sizes = [math.prod(p.shape) for p in plan.placements]
    return 2 * sum(sizes[i] for i in plan.trained) >= sum(sizes)


def _on_no_mesh(key: jax.Array) -> jax.Array:
    """A key belongs to the mesh that was current when it was made, and no other would take it."""
    data = jax.device_get(jax.random.key_data(key))
    is_typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)) if is_typed else data


def _validator(
    validation: Any, loss_fn: Callable[..., Any], plan: Plan, rng: jax.Array | None
) -> Callable[[TrainState, Extras], Mapping[str, Any]] | None:
    if validation is None:
        return None
    if not callable(validation):
        over_batches = Validation(loss_fn, plan, validation, rng)
        return lambda state, extras: over_batches(state.params, extras)

    def validate(state: TrainState, _: Extras) -> Mapping[str, Any]:
        with watchdog.computing():
            found = validation(state.params)
        return values_of(found if isinstance(found, Mapping) else {"loss": found})

    return validate


def _under_mesh(mesh: Any, function: Any) -> Any:
    """What is not a function is left as it is."""
    if not callable(function):
        return function

    @functools.wraps(function, assigned=(), updated=())
    def called(*args: Any) -> Any:
        with jax.set_mesh(None if mesh.empty else mesh):
            return function(*args)

    return called


def _pass_on(number: signal.Signals) -> None:
    """A program must not go on, to export its model, say, as if the run had ended."""
    if not callable(signal.getsignal(number)):
        raise SystemExit(128 + number)
    signal.raise_signal(number)
