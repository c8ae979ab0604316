"""Call any optax optimizer, with the extra arguments that it needs."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jshard.trees import PyTree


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
    raise errors[0]
