"""Call any optax optimizer, with the extra arguments that it needs."""

import re
from collections.abc import Callable
from typing import Any

import jax
import optax

from jshard.utils.trees import PyTree

_ABOUT_ARGUMENTS = re.compile(r"keyword|\b(value|obj|grad)_fn\b")
_GUARDS = (optax.ApplyIfFiniteState, optax.ZeroNansState)


def update(
    tx: optax.GradientTransformation,
    gradients: PyTree,
    opt_state: optax.OptState,
    params: PyTree,
    loss: jax.Array,
    loss_at: Callable[[PyTree], jax.Array],
) -> tuple[PyTree, optax.OptState]:
    """`tx.update`. `loss_at` gives this batch's loss at other parameters."""
    # An optimizer cannot be asked what it needs, and some reject what they do not need.
    offers: list[dict[str, Any]] = [
        {},
        {"value": loss, "grad": gradients, "value_fn": loss_at},
        {"obj_fn": loss_at},
        {"grad_fn": lambda params, _: jax.grad(loss_at)(params)},
    ]
    errors = []
    for extra in offers:
        try:
            return tx.update(gradients, opt_state, params, **extra)
        except (TypeError, ValueError) as error:
            errors.append(error)
    fault = next((error for error in errors if not _ABOUT_ARGUMENTS.search(str(error))), errors[0])
    for other in sorted({str(error) for error in errors} - {str(fault)}):
        fault.add_note(f"Called with other arguments, the optimizer said: {other}")
    raise fault


def handles_nonfinite(opt_state: optax.OptState) -> bool:
    """Whether the optimizer was built to deal with gradients that are not finite."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, _GUARDS))
    return any(isinstance(node, _GUARDS) for node in nodes)
