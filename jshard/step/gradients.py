"""A batch's gradient, summed over microbatches and devices as the ZeRO stage says."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.ir.tracing import Traced
from jshard.nn.activations import check_overrides_matched
from jshard.passes.constraints import has_weight_constraints
from jshard.passes.fp8 import can_come_in_fp8
from jshard.passes.order import run_passes
from jshard.passes.quantizing import largest_of
from jshard.passes.signature import Signature
from jshard.passes.weights import weights_of
from jshard.sharding.plan import Plan
from jshard.step.losses import are_largest, combined, divisor, neutral
from jshard.step.objective import FlatLoss, Inputs, microbatch_inputs, replaced
from jshard.utils.errors import ShardingError


class NoLayersError(ShardingError):
    """A plan asks for remat, and the loss has nothing for it to apply to."""


class Gradients(NamedTuple):
    values: list[jax.Array]  # of the trained leaves
    means: dict[str, Any]
    changed: dict[int, jax.Array]  # untrained leaves, by position


def compute_gradients(objective: FlatLoss, leaves: Sequence[jax.Array], whole: Inputs) -> Gradients:
    """The gradient of the batch's mean loss times its scale, laid out as the weights are stored."""
    plan = objective.plan
    weights = weights_of(plan)
    if whole.scale is None and any(weight.fp8 for weight in weights):
        # FP8 tells gradients from activations by what depends on this.
        whole = whole._replace(scale=jnp.float32(1))

    def inputs(index: Any) -> Inputs:
        return microbatch_inputs(whole, index, plan)

    first = inputs(0)
    traced = objective.trace_gradients(*first)
    check_trace(traced, plan)
    arrays, largest = len(jax.tree.leaves(first.batch)), _largest_magnitudes(traced, plan, leaves)
    signature = functools.partial(Signature, plan, plan.trained, arrays, largest=largest)
    if plan.microbatches == 1:
        run = _Microbatch(traced, signature())
        return run.reduced(run(leaves, first)[0])

    # What outlives a microbatch is fetched once: small arrays now, and at stages 1 and 2 the rest
    # behind the first microbatch, which is taken out of the loop for that.
    large = {i for i in plan.trained if weights[i].is_gathered and not weights[i].is_small}
    early = {i: weights[i].gather(leaves[i]) for i in plan.trained if i not in large}
    kept = sorted(large) if plan.zero < 3 else []
    leaves = replaced(leaves, early)
    run = _Microbatch(traced, signature(fetched={*early, *kept}))
    sums = run.zeros(leaves)
    if kept:
        run_first = _Microbatch(traced, signature(fetched=early, returned=kept))
        result, gathered = run_first(leaves, first)
        sums, leaves = _add(sums, result), replaced(leaves, gathered)

    def iterate(sums: Gradients, index: jax.Array) -> tuple[Gradients, None]:
        return _add(sums, run(replaced(leaves, sums.changed), inputs(index))[0]), None

    # The barrier keeps a loop of one iteration, which XLA unrolls, from running beside the first.
    indices = jnp.arange(bool(kept), plan.microbatches, dtype=jnp.uint32)
    sums, indices = jax.lax.optimization_barrier((sums, indices))
    if plan.zero < 2 and plan.overlap and run.can_hide_late_sums:
        # The step's one reduction can hide only behind a backward pass that is out of the loop.
        sums, _ = jax.lax.scan(iterate, sums, indices[:-1])
        sums, _ = iterate(*jax.lax.optimization_barrier((sums, indices[-1])))
    else:
        sums, _ = jax.lax.scan(iterate, sums, indices)
    count = divisor(sums.means["loss"].count)
    return run.reduced(sums._replace(values=[total / count for total in sums.values]))


def _largest_magnitudes(
    traced: Traced, plan: Plan, leaves: Sequence[jax.Array]
) -> dict[int, jax.Array]:
    """Of the weights that are gathered in FP8. It is found once a step, from their shards."""
    signature = Signature(plan, plan.trained)
    if not any(weight.fp8 and weight.is_gathered for weight in signature.weights):
        return {}
    program = traced.program(is_final=_is_final(traced, plan))
    weights = {i: signature.weights[i] for i in can_come_in_fp8(program, signature)}
    return {
        i: largest_of(leaves[i], by_layer=w.is_stack).astype(w.dtype)
        for i, w in weights.items()
        if w.is_gathered
    }


def _is_final(traced: Traced, plan: Plan) -> bool:
    return has_weight_constraints(plan) or traced.auto_mesh is not None


def check_trace(traced: Traced, plan: Plan) -> None:
    check_overrides_matched(plan, traced.names)
    if plan.remat not in (None, "none") and not traced.has_remat:
        raise NoLayersError(
            f"remat={plan.remat!r} has no layers to apply to, that jshard can find. Loop over them "
            "with jshard.run_layers, or use jax.checkpoint in the model and leave remat unset."
        )


def _add(sums: Gradients, new: Gradients) -> Gradients:
    """Each microbatch's gradient counts for as much as its loss does."""
    weight = divisor(new.means["loss"].count)
    values = [s + g.astype(s.dtype) * weight for s, g in zip(sums.values, new.values, strict=True)]
    return Gradients(values, combined(sums.means, new.means), new.changed)


class _Microbatch:
    """The traced gradient of one microbatch, with its collectives in it."""

    def __init__(self, traced: Traced, signature: Signature) -> None:
        self._traced, self._plan, self._returned = traced, signature.plan, signature.returned
        self._trained = [signature.weights[i] for i in signature.gradients]
        is_final = _is_final(traced, signature.plan)
        self._program = run_passes(traced.program(is_final=is_final), signature)
        self._partial = self._program.partial_outputs

    def __call__(
        self, leaves: Sequence[jax.Array], inputs: Inputs
    ) -> tuple[Gradients, dict[int, jax.Array]]:
        outputs = self._program(*leaves, *jax.tree.leaves(inputs))
        count = len(outputs) - len(self._returned)
        values, (means, changed) = self._traced.unflatten(outputs[:count])
        if (axes := self._plan.axes).can_misplace_rows:  # Or ZeRO's layout spreads into the model.
            used = {i: self._plan.placements[i].used for i in changed}
            changed = {i: axes.constrain(x, used[i]) for i, x in changed.items()}
        gathered = dict(zip(self._returned, outputs[count:], strict=True))
        return Gradients(values, means, changed), gathered

    @property
    def can_hide_late_sums(self) -> bool:
        """Whether there are partial sums, and they are ready one by one rather than from a scan."""
        return bool(self._partial) and all(op.name != "scan" for op in self._program.ops)

    def zeros(self, leaves: Sequence[jax.Array]) -> Gradients:
        """What its results are summed into."""
        values = []
        for i, weight in enumerate(self._trained):
            axes, shape, spec = weight.axes, weight.shape, weight.stored
            if i in self._partial:
                shape, spec = (axes.size(weight.summed), *shape), weight.partial_spec
            values.append(
                axes.constrain(jnp.zeros(shape, jnp.promote_types(weight.dtype, "float32")), spec)
            )
        _, (means, changed) = self._traced.output_shapes
        shapes, structure = jax.tree.flatten(means)
        means = jax.tree.unflatten(structure, map(neutral, shapes, are_largest(means)))
        return Gradients(values, means, {i: leaves[i] for i in changed})

    def reduced(self, result: Gradients) -> Gradients:
        """`result` with its partial sums added up across devices."""
        reduce = {i: self._trained[i].reduce(result.values[i]) for i in sorted(self._partial)}
        return result._replace(values=replaced(result.values, reduce))
