"""A segment of a loss (one layer, or what comes before or after the layers) and its gradient."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.ir.on_stages import for_each_stage, keep_shard_maps_local
from jshard.ir.program import Op, Program, Value
from jshard.ir.tracing import trace
from jshard.passes.fp8 import can_come_in_fp8
from jshard.passes.order import JOINT_PASSES, SEPARATE_PASSES, run_passes
from jshard.passes.quantizing import FORWARD
from jshard.passes.signature import Signature
from jshard.passes.weights import Weight
from jshard.sharding.layout import Placement
from jshard.sharding.plan import Plan
from jshard.step.pipeline.stack_kernels import (
    add_gradients,
    constrain_saved,
    in_row_order,
    read_weights,
    save_activations,
)
from jshard.utils.partition_specs import dims_of, spec_of

Arrays = list[jax.Array]


class Segment:
    """`function(weights, inputs)` gives a list. Its programs are for one stage and one microbatch.

    Gradients flow from the results at `seeds` to the trained weights and the inputs at `wanted`.
    """

    def __init__(
        self,
        plan: Plan,
        placements: Sequence[Placement],
        function: Callable[[Arrays, Arrays], Arrays],
        inputs: Sequence[Any],
        *,
        wanted: Sequence[int],
        seeds: Sequence[int],
        batch_arrays: int,
        is_layer: bool = False,
    ) -> None:
        plan = dataclasses.replace(plan, placements=tuple(placements))
        self.plan, self.trained = plan, plan.trained
        self._signature = Signature(plan, self.trained, batch_arrays, cotangents=len(seeds))
        self.weights = self._signature.weights
        self._is_held = [plan.zero < 3 or w.is_small or not w.is_gathered for w in self.weights]

        def both(weights: Arrays, inputs: Arrays, cotangents: Arrays) -> Arrays:
            def seeded(trained: Arrays, varied: Arrays) -> tuple[Arrays, Arrays]:
                own = _replaced(weights, self.trained, trained), _replaced(inputs, wanted, varied)
                results = function(*own)
                return [results[i] for i in seeds], results

            given = [weights[i] for i in self.trained], [inputs[i] for i in wanted]
            _, pull, results = jax.vjp(seeded, *given, has_aux=True)
            by_weights, by_inputs = pull(cotangents)
            return [*by_weights, *by_inputs, *results]

        shapes = [jax.ShapeDtypeStruct(w.shape, w.dtype) for w in self.weights]
        self.results = jax.eval_shape(function, shapes, list(inputs))
        traced = trace(both, shapes, list(inputs), [self.results[i] for i in seeds])
        program = keep_shard_maps_local(traced.program(is_final=True), plan.mesh, plan.axes.stages)
        # A layer's weight that is held is quantized once a step. These stand for the magnitudes.
        is_asked = is_layer and any(w.fp8 for w in self.weights)
        self._largest: dict[int, Any] = {
            i: jax.ShapeDtypeStruct((), self.weights[i].dtype)
            for i in (can_come_in_fp8(program, self._signature) if is_asked else ())
            if self._is_held[i]
        }
        signature = dataclasses.replace(self._signature, largest=self._largest)
        self._joint = run_passes(program, signature, JOINT_PASSES)
        self._joint.assign_once()
        self._gradient_count, self._input_count = len(self.trained) + len(wanted), len(inputs)

    def whole(self) -> Program:
        """From weights, inputs and cotangents to the gradients, and then the results."""
        return self.finished(self._joint)

    def forward_only(self) -> Program:
        inputs = self._joint.inputs[: len(self.weights) + self._input_count]
        return self.finished(self._joint.part(inputs, self._joint.outputs[self._gradient_count :]))

    def backward_only(self) -> Program:
        joint = self._joint
        return self.finished(joint.part(joint.inputs, joint.outputs[: self._gradient_count]))

    def apart(self, fixed: int, changing: Collection[int]) -> tuple[Program, Program]:
        """The forward pass, which also gives what it saves, and the backward pass.

        That takes the weights, the last `fixed` inputs, what was saved, and the cotangents.
        Whatever follows from those weights and inputs alone, it computes again.
        """
        joint, count = self._joint, len(self.weights)
        given, cotangents = _cut(joint.inputs, count + self._input_count)
        gradients, results = _cut(joint.outputs, self._gradient_count)
        weights, inputs = _cut(given, count)
        inputs, constants = _cut(inputs, len(inputs) - fixed)
        varying = joint.following([*inputs, *(weights[i] for i in changing)])
        made = [*given, *(x for op in joint.part(given, results).ops for x in op.outputs)]
        at_hand = [x for x in made if x in varying]
        rest = joint.part([*at_hand, *cotangents], gradients)
        read = {*gradients, *(x for op in rest.ops for x in op.inputs)}
        saved = [x for x in at_hand if x in read]
        lasting = [Value(x.shape) if x in varying else x for x in weights]
        backward = joint.part([*lasting, *constants, *saved, *cotangents], gradients)
        forward = joint.part(given, [*results, *saved])
        constrain_saved(forward, backward)
        return forward, backward

    def on_stacks(
        self, apart: tuple[Program, Program], beside: Sequence[Op] = ()
    ) -> tuple[Program, Program]:
        """Those two, ready to run, and writing into a stage's stacks.

        `beside` has an operation for each to run meanwhile, whose operands come after the stacks'
        and whose results come last.
        """
        forward, backward = (program.copy() for program in apart)
        save_activations(forward, len(self.results), self.plan)
        add_gradients(backward, self._trained_weights, self._joint.partial_outputs, self.plan)
        for program in forward, backward:
            read_weights(program, {program.inputs[i]: self.weights[i] for i in self._largest})
        for program, op in zip((forward, backward), beside, strict=False):
            program.ops.insert(0, op)
            program.inputs += op.inputs
            program.outputs += op.outputs
        return self.finished(forward), self.finished(backward)

    def finished(self, program: Program) -> Program:
        """Ready to run. Last, it takes the magnitudes of the weights that are in FP8."""
        held = {i for i, is_held in enumerate(self._is_held) if is_held}
        program = run_passes(program, Signature(self.plan, fetched=held), SEPARATE_PASSES)
        values = {id(constant): x for x, constant in program.constants.items()}
        program.inputs += [values.get(id(x), Value()) for x in self._largest.values()]
        return program

    def is_in_fp8(self, i: int) -> bool:
        """Whether weight `i` is quantized once a step."""
        return i in self._largest

    def fetcher(self, i: int) -> Callable[[jax.Array], jax.Array] | None:
        """What gathers weight `i`, if that is done once a step."""
        weight = self.weights[i]
        if self.is_in_fp8(i):
            weight = dataclasses.replace(weight, dtype=FORWARD)
        return weight.gather if self._is_held[i] and weight.is_gathered else None

    def zeros(self, *leading: int) -> Arrays:
        """What its gradients are added to: `[stage, *leading, ...]`."""
        axes, sums = self.plan.axes, []
        for k, weight in enumerate(self._trained_weights):
            partials = [axes.size(weight.summed)] if k in self._joint.partial_outputs else []
            shape = axes.size(axes.stages), *leading, *partials, *weight.shape
            with jax.named_scope(f"reduce[{weight.path}]"):
                zeros = jnp.zeros(shape, jnp.promote_types(weight.dtype, jnp.float32))
            sums.append(axes.constrain(zeros, self._spec_of_sum(k, len(leading))))
        return sums

    def _spec_of_sum(self, k: int, leading: int) -> PartitionSpec:
        weight = self._trained_weights[k]
        spec = weight.partial_spec if k in self._joint.partial_outputs else weight.stored
        return spec_of([self.plan.axes.stages, *[()] * leading, *dims_of(spec)])

    def means(self, sums: Arrays, count: jax.Array, *, by_layer: bool = False) -> Arrays:
        """Each stage's gradients, from `zeros` and all that was added: summed over its devices."""

        def mean(k: int, weight: Weight, total: jax.Array) -> jax.Array:
            if k in self._joint.partial_outputs:
                return weight.reduce(total / count)
            return (total / count).astype(weight.reduce_dtype)

        if by_layer:
            sums = [in_row_order(x, self._spec_of_sum(k, 1), self.plan) for k, x in enumerate(sums)]
        each = [functools.partial(mean, k, w) for k, w in enumerate(self._trained_weights)]
        each = [jax.vmap(f) if by_layer else f for f in each]
        stages = self.plan.axes.stages
        return [for_each_stage(f, stages)(x) for f, x in zip(each, sums, strict=True)]

    @property
    def _trained_weights(self) -> list[Weight]:
        return [self.weights[i] for i in self.trained]


def _cut(values: list[Value], count: int) -> tuple[list[Value], list[Value]]:
    return values[:count], values[count:]


def _replaced(values: Arrays, positions: Sequence[int], new: Arrays) -> Arrays:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, x) for i, x in enumerate(values)]
