"""A batch's gradient, summed over microbatches and devices as the ZeRO stage says."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.ir.batch_dims import follow_rows
from jshard.ir.tracing import Traced, trace
from jshard.nn.activations import check_overrides_matched
from jshard.passes.constraints import add_constraints, has_weight_constraints
from jshard.passes.fp8 import quantize_matmuls
from jshard.passes.gathers import place_gathers
from jshard.passes.lookups import delay_zeros
from jshard.passes.reductions import place_reductions
from jshard.passes.views import follow_weights
from jshard.passes.weights import Weight, weights_of
from jshard.sharding.plan import Plan
from jshard.training.batch import microbatch_inputs
from jshard.training.losses import divisor
from jshard.training.objective import Objective, replaced
from jshard.utils.errors import ShardingError
from jshard.utils.trees import PyTree


class NoLayersError(ShardingError):
    """A plan asks for remat, and the loss has nothing for it to apply to."""


class Gradients(NamedTuple):
    values: list[jax.Array]  # of the trained leaves
    means: dict[str, Any]
    changed: dict[int, jax.Array]  # untrained leaves, by position


class _Inputs(NamedTuple):
    batch: PyTree
    key: jax.Array | None
    scale: jax.Array | None


def compute_gradients(
    objective: Objective,
    leaves: Sequence[jax.Array],
    batch: PyTree,
    key: jax.Array | None,
    scale: jax.Array | None,
) -> Gradients:
    """The gradient of the batch's mean loss times `scale`, laid out as the weights are stored."""
    plan = objective.plan
    weights = weights_of(plan)
    if scale is None and any(weight.fp8 for weight in weights):
        scale = jnp.float32(1)  # FP8 tells gradients from activations by what depends on this.

    def inputs(index: Any) -> _Inputs:
        return _Inputs(*microbatch_inputs(batch, key, index, plan), scale)

    first = inputs(0)
    used = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights]
    traced = trace(objective.gradients, used, *first)
    check_trace(traced, plan)
    batch_arrays = len(jax.tree.leaves(batch))
    if plan.microbatches == 1:
        run = _Microbatch(traced, plan, weights, batch_arrays)
        return run.reduced(run(leaves, first)[0])

    # What outlives a microbatch is fetched once: small arrays now, and at stages 1 and 2 the rest
    # behind the first microbatch, which is taken out of the loop for that.
    large = {i for i in plan.trained if weights[i].is_gathered and not weights[i].is_small}
    early = {i: weights[i].gather(leaves[i]) for i in plan.trained if i not in large}
    kept = sorted(large) if plan.zero < 3 else []
    leaves = replaced(leaves, early)
    run = _Microbatch(traced, plan, weights, batch_arrays, fetched={*early, *kept})
    sums = run.zeros(leaves)
    if kept:
        run_first = _Microbatch(traced, plan, weights, batch_arrays, fetched=early, returned=kept)
        result, gathered = run_first(leaves, first)
        sums, leaves = _add(sums, result), replaced(leaves, gathered)

    def turn(sums: Gradients, index: jax.Array) -> tuple[Gradients, None]:
        return _add(sums, run(replaced(leaves, sums.changed), inputs(index))[0]), None

    # The barrier keeps a loop of one turn, which XLA unrolls, from running beside the first.
    indices = jnp.arange(bool(kept), plan.microbatches, dtype=jnp.uint32)
    sums, indices = jax.lax.optimization_barrier((sums, indices))
    if plan.zero < 2 and plan.overlap and run.can_hide_late_sums:
        # The step's one reduction can hide only behind a backward pass that is out of the loop.
        sums, _ = jax.lax.scan(turn, sums, indices[:-1])
        sums, _ = turn(*jax.lax.optimization_barrier((sums, indices[-1])))
    else:
        sums, _ = jax.lax.scan(turn, sums, indices)
    count = divisor(sums.means["loss"].count)
    return run.reduced(sums._replace(values=[total / count for total in sums.values]))


def check_trace(traced: Traced, plan: Plan) -> None:
    check_overrides_matched(plan, traced.names)
    if plan.remat not in (None, "none") and not traced.has_remat:
        raise NoLayersError(
            f"remat={plan.remat!r} has no layers to apply to. Loop over the model's layers with "
            "jshard.run_layers, or use jax.checkpoint in the model and leave remat unset."
        )


def _add(sums: Gradients, new: Gradients) -> Gradients:
    """Each microbatch's gradient counts for as much as its loss does."""
    weight = divisor(new.means["loss"].count)
    values = [s + g.astype(s.dtype) * weight for s, g in zip(sums.values, new.values, strict=True)]
    return Gradients(values, jax.tree.map(jnp.add, sums.means, new.means), new.changed)


class _Microbatch:
    """The traced gradient with ZeRO's collectives in it.

    It takes its leaves as they are stored, but for those that are `fetched` already. It gives back
    the leaves in `returned` as it gathered them.
    """

    def __init__(
        self,
        traced: Traced,
        plan: Plan,
        weights: Sequence[Weight],
        batch_arrays: int,
        fetched: Collection[int] = (),
        returned: Sequence[int] = (),
    ) -> None:
        self._traced, self._returned = traced, returned
        self._trained = [weights[i] for i in plan.trained]
        program = self._program = traced.program(is_final=has_weight_constraints(plan))
        add_constraints(program, plan, plan.trained)
        follow_weights(program, weights)
        rows = {x: 0 for x in program.inputs[len(weights) :][:batch_arrays] if x.shape}
        follow_rows(program, rows)
        quantize_matmuls(program, weights, plan.trained, rows)

        once_a_step = plan.microbatches > 1 and plan.zero < 2
        gradients = dict(enumerate(self._trained))
        late = {i for i, weight in gradients.items() if once_a_step or weight.is_small}
        self._partial = place_reductions(program, gradients, rows, late, overlap=plan.overlap)
        delay_zeros(program)
        # NNX's transforms hand frozen weights back as they came, which must not gather them.
        untrained = {
            x: i
            for i, x in enumerate(program.inputs[: len(weights)])
            if not plan.placements[i].trainable
        }
        self._untouched = {k: untrained[x] for k, x in enumerate(program.outputs) if x in untrained}
        program.outputs = [x for x in program.outputs if x not in untrained]
        program.outputs += [program.inputs[i] for i in returned]
        stored = {i: weight for i, weight in enumerate(weights) if i not in fetched}
        place_gathers(program, stored, free=plan.zero == 3, overlap=plan.overlap)

    def __call__(
        self, leaves: Sequence[jax.Array], inputs: _Inputs
    ) -> tuple[Gradients, dict[int, jax.Array]]:
        outputs = self._program(*leaves, *jax.tree.leaves(inputs))
        for position, i in self._untouched.items():
            outputs.insert(position, leaves[i])
        count = len(outputs) - len(self._returned)
        values, (means, changed) = self._traced.unflatten(outputs[:count])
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
                shape, spec = (axes.size(axes.gradient), *shape), weight.partial_spec
            values.append(
                axes.constrain(jnp.zeros(shape, jnp.promote_types(weight.dtype, "float32")), spec)
            )
        _, (means, changed) = self._traced.output_shapes
        return Gradients(
            values, jax.tree.map(jnp.zeros_like, means), {i: leaves[i] for i in changed}
        )

    def reduced(self, result: Gradients) -> Gradients:
        """`result` with its partial sums added up across devices."""
        reduce = {i: self._trained[i].reduce(result.values[i]) for i in sorted(self._partial)}
        return result._replace(values=replaced(result.values, reduce))
