"""Whether jshard's models leave tensor parallelism to the compiler, or do it by hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jshard.nn.activations import activation_spec
from jshard.nn.model_group import Group
from jshard.sharding.scope import current_scope
from jshard.utils.partition_specs import dims_of

_is_on = jax.make_user_context(False)  # Part of JAX's cache keys, as the plan's scope is.


def by_hand(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with any of jshard's models that it calls running on the manual operations.

    Give the result to `make_train_step` or `apply`. The plan and the weights are the same.
    """

    @functools.wraps(fn)
    def manual(*args: Any, **kwargs: Any) -> Any:
        with _is_on(True):
            return fn(*args, **kwargs)

    return manual


def manual_group(*split_sizes: int) -> Group | None:
    """The group to split over by hand, if that was asked for and it divides `split_sizes`."""
    scope = current_scope()
    group = Group.of(scope.axes) if scope and _is_on.value else None
    return group if group and not any(size % group.size for size in split_sizes) else None


def is_sequence_parallel(group: Group, shape: tuple[int, ...]) -> bool:
    """Whether the plan splits a residual stream of this shape by sequence."""
    scope = current_scope()
    spec = activation_spec(scope, "residual", shape) if scope else None
    return spec is not None and group.axis in dims_of(spec, len(shape))[1]
