"""A batch's gradient, summed over microbatches and devices as the ZeRO stage says."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.activations import check_overrides_matched
from jshard.batch import microbatch
from jshard.errors import ShardingError
from jshard.losses import divisor
from jshard.objective import Objective, replaced
from jshard.trees import PyTree
from jshard.zero.gathers import place_gathers
from jshard.zero.reductions import place_reductions
from jshard.zero.rows import follow_rows
from jshard.zero.tracing import trace
from jshard.zero.weights import Weight, weights_of


@dataclasses.dataclass(frozen=True)
class Gradients:
    values: list[jax.Array]  # for the trained leaves, laid out as those are stored
    means: dict[str, Any]
    changed: dict[int, jax.Array]


def compute_gradients(
    objective: Objective,
    leaves: Sequence[jax.Array],
    batch: PyTree,
    key: jax.Array | None,
    scale: jax.Array | None,
) -> Gradients:
    plan = objective.plan
    weights = weights_of(plan)
    trained = [weights[i] for i in plan.trained]
    count = plan.microbatches

    def inputs(index: Any) -> tuple[PyTree, jax.Array | None, jax.Array | None]:
        rows = microbatch(batch, index, count, plan.axes)
        return rows, None if key is None else jax.random.fold_in(key, index), scale

    # Fetched once, outside the loop over microbatches. The rest are fetched where they are used.
    held = {
        i: weights[i].gather(leaves[i])
        for i in plan.trained
        if count > 1 and (plan.zero < 3 or weights[i].is_small or not weights[i].is_gathered)
    }
    fetched = {i: weight for i, weight in enumerate(weights) if i not in held}
    run, partial, shapes = _rewritten(objective, leaves, weights, fetched, inputs(0))
    leaves = replaced(leaves, held)

    if count == 1:
        values, (means, changed) = run(leaves, *inputs(0))
    else:
        values, means, changed = _accumulate(
            lambda changed, index: run(replaced(leaves, changed), *inputs(index)),
            count,
            [_zeros(weight, is_partial=i in partial) for i, weight in enumerate(trained)],
            jax.tree.map(jnp.zeros_like, shapes[1][0]),
            {position: leaves[position] for position in shapes[1][1]},
        )
    values = [trained[i].reduce(x) if i in partial else x for i, x in enumerate(values)]
    return Gradients(values, means, changed)


def _rewritten(
    objective: Objective,
    leaves: Sequence[jax.Array],
    weights: Sequence[Weight],
    fetched: dict[int, Weight],
    inputs: tuple[Any, ...],
) -> tuple[Callable[..., Any], set[int], PyTree]:
    """`objective.gradients` with ZeRO's collectives, which results are partial, and its shapes."""
    plan = objective.plan
    used = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights]
    traced = trace(objective.gradients, used, *inputs)
    check_overrides_matched(plan, traced.names)
    if plan.remat not in (None, "none") and not traced.has_remat:
        raise ShardingError(
            f"remat={plan.remat!r} has no layers to apply to. Loop over the model's layers with "
            "jshard.run_layers, or use jax.checkpoint in the model and leave remat unset."
        )

    program = traced.program()
    batch_inputs = program.inputs[len(leaves) :][: len(jax.tree.leaves(inputs[0]))]
    rows = {x: 0 for x in batch_inputs if x.shape}
    follow_rows(program, rows)
    gradients = {i: weights[position] for i, position in enumerate(plan.trained)}
    once_a_step = plan.microbatches > 1 and plan.zero < 2
    deferred = {i for i, weight in gradients.items() if once_a_step or weight.is_small}
    partial = place_reductions(program, gradients, rows, deferred=deferred, overlap=plan.overlap)
    place_gathers(program, fetched, free=plan.zero == 3, overlap=plan.overlap)

    def run(*args: PyTree) -> PyTree:
        return traced.unflatten(program(*jax.tree.leaves(args)))

    return run, partial, traced.output_shapes


def _zeros(weight: Weight, *, is_partial: bool) -> jax.Array:
    axes, dtype = weight.axes, jnp.promote_types(weight.dtype, jnp.float32)
    if is_partial:
        return axes.pin(jnp.zeros((axes.batch_shards, *weight.shape), dtype), weight.partial_spec)
    return axes.pin(jnp.zeros(weight.shape, dtype), weight.stored)


def _accumulate(run: Callable[..., Any], count: int, *start: PyTree) -> tuple[Any, Any, Any]:
    """Average the microbatches' gradients, each weighted by its loss's count."""

    def add(carry: Any, index: jax.Array) -> tuple[Any, None]:
        sums, totals, changed = carry
        gradients, (means, changed) = run(changed, index)
        weight = divisor(means["loss"].count)
        sums = [s + g.astype(s.dtype) * weight for s, g in zip(sums, gradients, strict=True)]
        return (sums, jax.tree.map(jnp.add, totals, means), changed), None

    (sums, means, changed), _ = jax.lax.scan(add, start, jnp.arange(count, dtype=jnp.uint32))
    return [s / divisor(means["loss"].count) for s in sums], means, changed
