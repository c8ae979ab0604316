"""Any function of the parameters, such as evaluation, under a Plan."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jshard.ir.tracing import trace
from jshard.passes.order import run_passes
from jshard.passes.signature import Signature
from jshard.passes.weights import weights_of
from jshard.sharding.plan import Plan
from jshard.sharding.scope import following
from jshard.training.batch import cast_floats
from jshard.training.objective import assemble
from jshard.utils.trees import PyTree


def apply(fn: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    """`fn(params, ...)` with the plan's casts, gathers and constraints, to jit or differentiate.

    Floating arrays among the other arguments are cast as a batch's are.
    """

    @functools.wraps(fn)
    def applied(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = plan.flatten(params), jax.tree.structure(params)
        weights = weights_of(plan)
        with following(plan):
            arguments = jax.tree.map(plan.axes.adopt, (args, kwargs))
            args, kwargs = cast_floats(arguments, plan.compute_dtype)
            traced = trace(
                lambda used: fn(assemble(plan, structure, used), *args, **kwargs),
                [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights],
            )
            return traced.unflatten(run_passes(traced.program(), Signature(plan))(*leaves))

    return applied
