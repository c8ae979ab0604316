"""Any function of the parameters, such as evaluation, under a Plan."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jshard.passes.guards.host_slices import refuse_unguarded_gradients
from jshard.passes.order import run_passes
from jshard.passes.signature import Signature
from jshard.recognition.rewrite import recognized
from jshard.sharding.plan import Plan
from jshard.sharding.plan.stages import without_pipeline
from jshard.sharding.scope import following
from jshard.sharding.user_code import trace_model
from jshard.step.batch import cast_batch
from jshard.step.objective import assemble
from jshard.utils.statics import split_arrays
from jshard.utils.trees import PyTree


def apply(fn: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    """`fn(params, ...)` with the plan's casts, gathers and constraints, to jit or differentiate.

    Floating arrays among the other arguments are cast as a batch's are.
    """
    plan = without_pipeline(plan)

    @functools.wraps(fn)
    def applied(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        leaves, (arrays, statics) = plan.flatten(params), plan.statics.split(params)
        structure = jax.tree.structure(arrays)
        with following(plan):
            given = cast_batch(jax.tree.map(plan.axes.adopt, (args, kwargs)), plan.compute_dtype)
            # What is known now stays so, as `fn` may branch on it.
            inputs, known = split_arrays(given, lambda x: isinstance(x, jax.core.Tracer))

            def call(used: list[jax.Array], inputs: PyTree) -> Any:
                args, kwargs = known.merge(inputs)
                return fn(assemble(plan, structure, statics, used), *args, **kwargs)

            traced = trace_model(functools.partial(recognized, call, plan), plan, inputs)
            program = run_passes(traced.program(), Signature(plan))
            arguments = [*leaves, *jax.tree.leaves(inputs)]
            if "activations" in plan.offload:
                arguments = refuse_unguarded_gradients(program, plan.axes, arguments)
            return traced.unflatten(program(*arguments))

    return applied
