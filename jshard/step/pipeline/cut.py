"""A traced loss, cut into what comes before its layers, the layers, and what comes after."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jshard.ir.program import Program, Value
from jshard.ir.tracing import Traced
from jshard.sharding.plan import Plan
from jshard.step.objective import Inputs
from jshard.step.pipeline.layer_loop import LayerLoop, refusal
from jshard.utils.errors import ShardingError


class Cut:
    """`traced` is `Objective.evaluate`, on the plan's leaves and on arrays like `inputs`."""

    def __init__(self, traced: Traced, plan: Plan, inputs: Inputs) -> None:
        _check(traced, plan)
        self._program = program = traced.program(keeps_marks=True)
        if any(op.has_effects for op in program.walk()):
            raise refusal(
                "it has a side effect, such as jax.debug.print, and idle stages run too",
                "Return the value as a metric",
            )
        if traced.has_leaked_tracer:
            raise leak_refusal()
        self._leaves = program.inputs[: len(plan.placements)]
        self.inputs = program.inputs[len(plan.placements) :]
        self.means, changed = traced.unflatten(program.outputs)
        self.loop = loop = LayerLoop(program, plan, changed)
        self.state = {i: x for i, x in changed.items() if i not in loop.renewed}

        # What the layers share goes with each microbatch, unless it is the same for them all.
        extras = jax.tree.leaves(jax.tree.unflatten(jax.tree.structure(inputs), self.inputs).extras)
        by_training = program.following(self._leaves[i] for i in plan.trained)
        by_microbatch = {*self.inputs, *(self._leaves[i] for i in self.state)} - set(extras)
        varying = by_training | program.following(by_microbatch)
        shared = dict.fromkeys(x for k in loop.kinds for x in (k.shared | k.stacked).values())
        self.fixed = [x for x in shared if x not in varying]
        self.travelling = [*loop.first, *(x for x in shared if x in varying)]
        self.differentiable = [
            i
            for i, x in enumerate(self.travelling)
            if jnp.issubdtype(x.dtype, jnp.inexact) and (i < len(loop.first) or x in by_training)
        ]

    def part(
        self, outputs: Sequence[Value], given: Sequence[Value] = ()
    ) -> tuple[Program, list[int]]:
        """A program of some leaves, the inputs and `given`, and which leaves those are."""
        program = self._program.part([*self._leaves, *self.inputs, *given], outputs)
        if not set(self.loop.calls[0].outputs).isdisjoint(
            x for op in program.ops for x in op.outputs
        ):
            raise refusal(
                "it reads a layer's result other than the last one's",
                "Pass that along in run_layers' x",
            )
        read = {*outputs, *(x for op in program.ops for x in op.inputs)}
        leaves = [i for i, x in enumerate(self._leaves) if x in read]
        program.inputs[: len(self._leaves)] = [self._leaves[i] for i in leaves]
        return program, leaves


def leak_refusal() -> ShardingError:
    cause = "a layer hands an array out through a Python side effect"
    return refusal(cause, "Pass it along in run_layers' x")


def _check(traced: Traced, plan: Plan) -> None:
    if not traced.has_marks:
        raise ShardingError(
            f"{plan.axes.describe(plan.axes.stages)} splits a model's layers, and this loss has no "
            "loop over layers that jshard can find. Loop over them with jshard.run_layers, or give "
            "those devices to data."
        )
    if traced.auto_mesh:
        raise refusal("the model is written for Explicit axes", "Use sharding constraints in it")
