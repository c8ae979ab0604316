"""A loss function's loss and metrics over batches that are not trained on."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.sharding import PartitionSpec

from jshard.sharding.plan import Plan
from jshard.step.applied import apply
from jshard.step.batch import check_batch
from jshard.step.losses import Mean, Output, combined, is_metric, read_result
from jshard.step.xla_options import compiler_options
from jshard.trainer.extras import as_given
from jshard.trainer.feeds import sharded
from jshard.trainer.run import Extras
from jshard.utils.errors import ShardingError
from jshard.utils.runtime import watchdog
from jshard.utils.trees import PyTree

_MAX_BATCHES = 2**20  # Grain gives a dataset that repeats for ever a length far above this.


class Validation:
    """Called on some parameters, it averages `loss_fn` and its metrics over `batches`.

    Dropout is off. `batches` is a list or a Grain dataset, and `rng` is for a loss with a key.
    """

    def __init__(
        self, loss_fn: Callable[..., Any], plan: Plan, batches: Any, rng: jax.Array | None = None
    ) -> None:
        if not isinstance(batches, Iterable) or isinstance(batches, Iterator | Mapping | str):
            raise ShardingError(
                f"validation= is a {type(batches).__name__}. Give a list or a Grain dataset of "
                "batches, which can be read again and again, or a function of the parameters."
            )
        if isinstance(batches, Sized) and not 0 < len(batches) <= _MAX_BATCHES:
            raise ShardingError(
                f"validation= has {len(batches):,} batches, and takes 1 to {_MAX_BATCHES:,}. If it "
                "repeats for ever, take a slice."
            )
        try:
            for batch in _samples(batches):
                check_batch(batch, plan.axes, 1)
        except ShardingError as error:
            raise ShardingError(f"validation= has a batch that does not fit. {error}") from None
        self._batches, self._plan = batches, dataclasses.replace(plan, microbatches=1)
        keys = () if rng is None else (rng,)

        def totals(params: PyTree, batch: PyTree, extras: Extras) -> PyTree:
            # Closed over, the extras reach the loss as they do in a step: whole, and not cast.
            given = as_given(extras)

            def evaluated(params: PyTree, batch: PyTree) -> Any:
                with linen.intercept_methods(_without_dropout):
                    return loss_fn(_in_evaluation_mode(params), batch, *keys, **given)

            loss = apply(evaluated, self._plan)
            rows = next((len(x) for x in jax.tree.leaves(batch) if x.ndim), 1)
            return read_result(_weighted(loss(params, batch), rows))[0]

        self._totals = jax.jit(
            totals,
            out_shardings=plan.axes.sharding(PartitionSpec()),
            compiler_options=compiler_options(plan),
        )

    def __call__(self, params: PyTree, extras: Extras | None = None) -> dict[str, Any]:
        totals, (arrays, _) = None, self._plan.statics.split(params)
        for batch in sharded(self._batches, self._plan):
            found = self._totals(arrays, batch, extras or {})
            found = jax.tree.map(_widened, jax.device_get(found))
            totals = found if totals is None else combined(totals, found, np)
            watchdog.note_progress()
        if totals is None:
            raise ShardingError("validation= gave no batch. Give it at least one.")
        return values_of(totals)


def _in_evaluation_mode(params: PyTree) -> PyTree:
    """`apply` has made this tree anew, so its modules can be changed."""
    for module in _modules(params, nnx):
        module.eval()
    equinox = sys.modules.get("equinox")  # A model of its own has imported it.
    return equinox.nn.inference_mode(params) if equinox and _modules(params, equinox) else params


def _modules(params: PyTree, library: Any) -> list[Any]:
    nodes = jax.tree.leaves(params, lambda node: isinstance(node, library.Module))
    return [node for node in nodes if isinstance(node, library.Module)]


def _without_dropout(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Linen's modules are not in the parameters, so their calls are caught."""
    module = context.module
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    if isinstance(module, linen.Dropout):
        return args[0] if args else kwargs["inputs"]
    if isinstance(module, linen.MultiHeadDotProductAttention):
        object.__setattr__(module, "dropout_rate", 0.0)  # It is a bound copy, and frozen.
    return method(*args, **kwargs)


def values_of(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Each `Mean`, `Sum` or `Max` as its value."""
    return jax.tree.map(lambda x: x.value if is_metric(x) else x, dict(metrics), is_leaf=is_metric)


def _samples(batches: Any) -> list[PyTree]:
    """Those that are quick to read. A dataset's last is the one that may be short."""
    if isinstance(batches, list | tuple):
        return list(batches)
    if isinstance(batches, Sized) and hasattr(batches, "__getitem__"):
        return [batches[0], batches[len(batches) - 1]]
    return []


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.result_type(x, np.int64))  # Floats become float64, and counts stay whole.


def _weighted(result: Any, rows: int) -> Output:
    """A plain mean counts by its batch's size, so that a short last batch weighs less."""
    output = result if isinstance(result, Output) else Output(result)
    loss, metrics = jax.tree.map(
        lambda x: x if is_metric(x) else Mean(x * jnp.float32(rows), rows),
        (output.loss, output.metrics),
        is_leaf=is_metric,
    )
    return Output(loss, metrics)
