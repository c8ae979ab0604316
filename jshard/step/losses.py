"""What a loss function may return."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jshard.utils.errors import ShardingError
from jshard.utils.trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mean:
    """A mean kept as a sum and a count, so that microbatches of unequal weight add up exactly.

    The count is a constant to the gradient.

    >>> float(Mean(6.0, 4))
    1.5
    """

    total: ArrayLike
    count: ArrayLike

    @property
    def value(self) -> jax.Array:
        """`total / count`. A count of zero, as in a fully masked batch, divides by one."""
        return jnp.divide(self.total, divisor(self.count))

    def __float__(self) -> float:
        return float(self.value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MeanWithMetrics(Mean):
    """A loss that serves wherever a `Mean` does, and brings metrics as an `Output` would.

    A model does not know where it lies in the parameters, so each of its `updates` is for the leaf
    whose path ends so. It applies only if a weight beside that leaf trains.
    """

    metrics: Mapping[str, Any]
    updates: Mapping[str, "AfterStep"] = dataclasses.field(default_factory=dict)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """A metric that is added up over microbatches, such as a count of tokens."""

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AfterStep:
    """In an `Output`'s updates: once a step, the leaf becomes `update(leaf, total)`.

    `total` is `value` added up over the microbatches. So the result does not depend on their
    number, and a pipeline allows it.
    """

    value: ArrayLike
    update: Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(
        metadata={"static": True}
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Max:
    """A metric whose largest value over microbatches is kept, such as the largest logit."""

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """A loss with more to report.

    Attributes:
      loss: a scalar or a `Mean`.
      metrics: a dict. Over microbatches an array is averaged, a `Mean` is weighted by its count,
        a `Sum` is added up, and of a `Max` the largest is kept.
      updates: new values of untrained leaves, as a tree with the parameters' own paths. Each is
        an array, which the next microbatch sees, or an `AfterStep`.
    """

    loss: ArrayLike | Mean
    metrics: Mapping[str, Any] | None = None
    updates: PyTree = None


def divisor(count: ArrayLike) -> jax.Array:
    return jax.lax.stop_gradient(jnp.where(count == 0, 1, count))


def is_metric(node: Any) -> bool:
    return isinstance(node, Mean | Sum | Max)


def are_largest(metrics: PyTree) -> list[bool]:
    """For each leaf, whether it belongs to a `Max`. All others add up."""
    parts = jax.tree.leaves(metrics, is_metric)
    return [isinstance(part, Max) for part in parts for _ in jax.tree.leaves(part)]


def neutral(like: Any, is_largest: bool) -> jax.Array:
    """What leaves any value of that leaf as it is."""
    if not is_largest:
        return jnp.zeros(like.shape, like.dtype)
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return jnp.full(like.shape, -jnp.inf if is_float else jnp.iinfo(like.dtype).min, like.dtype)


def combined(totals: PyTree, new: PyTree, xp: Any = jnp) -> PyTree:
    """The metrics of two microbatches or batches together. `xp` is the array library."""
    leaves = zip(*map(jax.tree.leaves, (totals, new)), are_largest(new), strict=True)
    found = [xp.maximum(x, y) if is_largest else x + y for x, y, is_largest in leaves]
    return jax.tree.unflatten(jax.tree.structure(new), found)


def read_result(result: Any) -> tuple[dict[str, Any], PyTree]:
    """A loss function's metrics, `loss` among them and each in its wrapper, and its updates."""
    output = result if isinstance(result, Output) else Output(result)
    parts = (
        (output.loss.total, output.loss.count) if isinstance(output.loss, Mean) else [output.loss]
    )
    for part in parts:
        if not jnp.isscalar(part) or isinstance(part, str):
            found = f"shape {part.shape}" if hasattr(part, "shape") else f"a {type(part).__name__}"
            raise ShardingError(
                f"The loss must be a scalar, but the loss function returned {found}. Return a "
                "mean, jshard.Mean(total, count) or jshard.Output(loss, metrics=, updates=)."
            )
    metrics = {} if output.metrics is None else output.metrics
    if not isinstance(metrics, Mapping):
        raise ShardingError(f"Output's metrics must be a dict, not a {type(metrics).__name__}.")
    if isinstance(output.loss, MeanWithMetrics):
        metrics = {**output.loss.metrics, **metrics}
    means = jax.tree.map(_as_metric, {**metrics, "loss": output.loss}, is_leaf=is_metric)
    return means, output.updates


def as_total(value: ArrayLike) -> jax.Array:
    """A count stays whole, since float32 would round it past 2**24."""
    value = jnp.asarray(value)
    least = jnp.float32 if jnp.issubdtype(value.dtype, jnp.inexact) else jnp.int32
    return value.astype(jnp.promote_types(value.dtype, least))


def _as_metric(x: ArrayLike | Mean | Sum | Max) -> Mean | Sum | Max:
    if isinstance(x, Sum | Max):
        return type(x)(as_total(x.value))
    mean = x if isinstance(x, Mean) else Mean(x, 1)
    total, count = jnp.asarray(mean.total), jnp.asarray(mean.count)
    dtype = jnp.promote_types(total.dtype, jnp.float32)
    return Mean(total.astype(dtype), count.astype(dtype))
