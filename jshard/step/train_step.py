"""The train step under a Plan."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jshard.ir.tracing import trace
from jshard.passes.offload import stream_state
from jshard.passes.weights import weights_of
from jshard.sharding.offload import DEVICE_MEMORY, is_on_host
from jshard.sharding.plan import Plan
from jshard.sharding.plan.planner import float_dtype
from jshard.sharding.plan.stages import warn_of_bubble
from jshard.sharding.scope import following
from jshard.sharding.user_code import trace_model
from jshard.step.batch import cast_batch, check_batch, constrain_batch
from jshard.step.gradients import Gradients, compute_gradients
from jshard.step.loss_scale import next_scale
from jshard.step.losses import Mean, is_metric
from jshard.step.objective import AFTER_STEP, FlatLoss, Inputs, microbatch_inputs, replaced
from jshard.step.optimizer_update import handles_nonfinite, update
from jshard.step.pipeline.ticks import pipelined_gradients
from jshard.step.replicas import from_first_replica
from jshard.step.rounding import rounded_like, widened, widened_state
from jshard.step.state import TrainState, state_shardings
from jshard.utils.errors import ShardingError, require_count, require_positive
from jshard.utils.statics import split_arrays
from jshard.utils.trees import PyTree, global_norm

Step = Callable[..., tuple[TrainState, dict[str, Any]]]

_FROM_PLAN: Any = object()


def make_train_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    plan: Plan,
    *,
    microbatches: int | None = None,
    compute_dtype: Any = _FROM_PLAN,
    rng: jax.Array | None = None,
    skip_nonfinite: bool = True,
    skip_above: float | None = None,
) -> Step:
    """A pure function `step(state, batch) -> (state, metrics)`, to jit with `donate_argnums=0`.

    `step(state, batch, **extras)` passes the extras, pytrees of arrays, to `loss_fn` as keywords.
    They are never split into microbatches, cast or differentiated.

    Args:
      loss_fn: `loss_fn(params, batch)`, returning a mean loss, a `Mean` or an `Output`. It means
        what it would on one device, given a whole microbatch.
      tx: any optax optimizer. It sees the parameter tree with None for each untrained leaf.
      plan: the layout, the ZeRO stage, and the defaults of the next two.
      microbatches: how many parts of the batch to run one after another (gradient accumulation).
      compute_dtype: as for `make_plan`, or None to cast nothing.
      rng: if given, `loss_fn` gets a third argument: a new key for each step and microbatch.
      skip_nonfinite: whether a loss or gradient that is not finite leaves the state as it was, on
        every device. `metrics` then has `skipped` and `gradient_norm`. Float16 always skips, and
        otherwise `optax.apply_if_finite` and `optax.zero_nans` are left to do their own job.
      skip_above: a gradient whose norm is above this is skipped in the same way.
    """
    if microbatches is not None:
        require_count("microbatches", microbatches)
        plan = dataclasses.replace(plan, microbatches=microbatches)
        warn_of_bubble(plan)
    if compute_dtype is not _FROM_PLAN:
        plan = dataclasses.replace(plan, compute_dtype=float_dtype("compute_dtype", compute_dtype))
    if skip_above is not None:
        require_positive("skip_above", skip_above)
    if not plan.trained:
        raise ShardingError("No parameter is trainable. Name some in make_plan's trainable=.")

    def train_step(
        state: TrainState, batch: PyTree, **extras: PyTree
    ) -> tuple[TrainState, dict[str, Any]]:
        check_batch(batch, plan.axes, plan.microbatches)
        return step_under(plan, state, batch, extras)

    def step_under(plan: Plan, state: TrainState, batch: PyTree, extras: PyTree) -> Any:
        with following(plan):
            batch = cast_batch(constrain_batch(batch, plan.axes), plan.compute_dtype)
            key = None if rng is None else jax.random.fold_in(rng, state.step)
            params, statics = plan.statics.split(state.params)
            arrays, static_extras = split_arrays(extras)
            objective = FlatLoss(loss_fn, plan, jax.tree.structure(params), statics, static_extras)
            inputs = Inputs(batch, jax.tree.map(plan.axes.adopt, arrays), key)
            scale = state.loss_scale if plan.compute_dtype == jnp.float16 else None
            compute = pipelined_gradients if plan.axes.stages else compute_gradients
            result = compute(objective, plan.flatten(state.params), inputs._replace(scale=scale))
            result = _with_late_updates(result, plan, plan.flatten(state.params))
            if any(plan.placements[i].is_copy for i in result.changed):
                return step_under(_uncast(plan, result.changed), state, batch, extras)
            result, shardings = _alike_on_replicas(result, plan), state_shardings(state, plan)

            def advance(opt_state: optax.OptState) -> tuple[TrainState, dict[str, Any]]:
                old = state.replace(opt_state=opt_state)
                new, metrics = _advance(
                    old, result, objective, tx, inputs, skip_nonfinite, skip_above
                )
                # The same dtypes and layouts go out as came in, so one compilation serves a run.
                return jax.tree.map(_like, new, old, shardings), metrics

            if "optimizer" in plan.offload:
                return _offloaded(advance, state.opt_state, shardings)
            return advance(state.opt_state)

    return train_step


def _with_late_updates(result: Gradients, plan: Plan, leaves: Sequence[jax.Array]) -> Gradients:
    means, changed = dict(result.means), dict(result.changed)
    for i, late in means.pop(AFTER_STEP, {}).items():
        p, new = plan.placements[i], late.update(changed.get(i, leaves[i]), late.value)
        if jnp.shape(new) != p.shape:
            raise ShardingError(
                f"An AfterStep changes the shape of {p.path} from {p.shape} to {jnp.shape(new)}."
            )
        changed[i] = jnp.asarray(new, p.dtype)
    return Gradients(result.values, means, changed)


def _uncast(plan: Plan, changed: Collection[int]) -> Plan:
    """A copy that the loss updates, as a moving average, would lose its small changes if cast."""
    placements = tuple(
        dataclasses.replace(p, cast=None, is_copy=False) if p.is_copy and i in changed else p
        for i, p in enumerate(plan.placements)
    )
    return dataclasses.replace(plan, placements=placements)


def _alike_on_replicas(result: Gradients, plan: Plan) -> Gradients:
    def alike(position: int, x: jax.Array) -> jax.Array:
        return from_first_replica(x, plan.placements[position], plan.axes)

    values = [alike(i, x) for i, x in zip(plan.trained, result.values, strict=True)]
    return Gradients(values, result.means, {i: alike(i, x) for i, x in result.changed.items()})


def _like(new: jax.Array, old: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    sharding = sharding.with_memory_kind(DEVICE_MEMORY) if is_on_host(sharding) else sharding
    return jax.lax.with_sharding_constraint(jnp.asarray(new, jax.typeof(old).dtype), sharding)


def _offloaded(
    advance: Callable[..., Any], opt_state: optax.OptState, shardings: TrainState
) -> Any:
    """`advance(opt_state)`, where some of that is in host memory before and after."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), opt_state)
    traced = trace(advance, shapes)
    inputs, outputs = (
        [i for i, x in enumerate(jax.tree.leaves(tree)) if is_on_host(x)]
        for tree in (shardings.opt_state, shardings)
    )
    program = stream_state(traced.program(), inputs, outputs)
    return traced.unflatten(program(*jax.tree.leaves(opt_state)))


def _advance(
    state: TrainState,
    result: Gradients,
    objective: FlatLoss,
    tx: optax.GradientTransformation,
    inputs: Inputs,
    skip_nonfinite: bool,
    skip_above: float | None,
) -> tuple[TrainState, dict[str, Any]]:
    plan, structure = objective.plan, objective.structure
    leaves = plan.flatten(state.params)
    masters = [widened(plan, leaves[i]) for i in plan.trained]
    scale = state.loss_scale if plan.compute_dtype == jnp.float16 else None

    metrics = jax.tree.map(lambda metric: metric.value, result.means, is_leaf=is_metric)
    values = [g.astype(master.dtype) for g, master in zip(result.values, masters, strict=True)]
    gradients = plan.trained_tree(structure, [g if scale is None else g / scale for g in values])

    params = plan.trained_tree(structure, masters)
    loss_at = functools.partial(_loss_at, objective, leaves, inputs)
    opt_state = widened_state(plan, tx, state.opt_state, params)
    updates, opt_state = update(tx, gradients, opt_state, params, metrics["loss"], loss_at)
    old = plan.trained_tree(structure, [leaves[i] for i in plan.trained]), state.opt_state
    new = optax.apply_updates(params, updates), opt_state
    params, opt_state = rounded_like(plan, new, old, state.step)
    trained = jax.tree.leaves(params)
    leaves = objective.with_trained(replaced(leaves, result.changed), trained)
    leaves = [leaves[plan.positions[p.tied_to or p.path]] for p in plan.placements]
    params = objective.statics.merge(structure.unflatten(leaves))
    new_state = state.replace(params=params, opt_state=opt_state)

    if (
        scale is not None
        or skip_above
        or (skip_nonfinite and not handles_nonfinite(state.opt_state))
    ):
        norm = global_norm(gradients)
        is_finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
        is_taken = is_finite & (norm <= skip_above) if skip_above else is_finite
        new_state = jax.tree.map(functools.partial(_chosen, is_taken), new_state, state)
        metrics = {"skipped": ~is_taken, "gradient_norm": norm, **metrics}
    if scale is not None:
        new_state = new_state.replace(loss_scale=next_scale(scale, state.step, is_finite))
        metrics.update(loss_scale=scale, skipped=~is_taken)
    return new_state.replace(step=state.step + 1), metrics


def _chosen(is_finite: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return old if new is old else jnp.where(is_finite, new, old)


def _loss_at(
    objective: FlatLoss, leaves: Sequence[jax.Array], inputs: Inputs, trained: PyTree
) -> jax.Array:
    """This batch's loss at other weights, for a line search."""
    plan = objective.plan
    leaves = objective.with_trained(leaves, jax.tree.leaves(trained))
    used = [weight.gather(x) for weight, x in zip(weights_of(plan), leaves, strict=True)]

    def loss(index: jax.Array) -> Mean:
        part = microbatch_inputs(inputs, index, plan)
        traced = trace_model(lambda x, *rest: objective.evaluate(x, Inputs(*rest))[0], plan, *part)
        return traced.unflatten(traced.program()(*used, *jax.tree.leaves(part)))["loss"]

    return jax.tree.map(jnp.sum, jax.lax.map(loss, jnp.arange(plan.microbatches))).value
