"""The keywords that a loss gets beside its batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jshard.sharding.plan import Plan
from jshard.trainer.run import Extras
from jshard.utils.errors import ShardingError
from jshard.utils.runtime.dispatch import paced
from jshard.utils.statics import Statics, find_statics
from jshard.utils.trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Split:
    """An extra that `jit` takes, though it be an Equinox model with functions for leaves."""

    arrays: PyTree
    statics: Statics = dataclasses.field(metadata={"static": True})


def as_given(extras: Extras) -> dict[str, PyTree]:
    """What `extras_at` gave, as the loss takes it. Call it inside `jit`."""
    return {name: x.statics.merge(x.arrays) for name, x in extras.items()}


def extras_at(extras: Any, plan: Plan) -> Callable[[int], Extras]:
    """A function of the step's number. A dict's arrays go to the devices only once."""
    if callable(extras):
        return functools.lru_cache(1)(lambda step: _on_mesh(extras(step), plan))
    constant = _on_mesh({} if extras is None else extras, plan)
    return lambda _: constant


def _on_mesh(extras: Any, plan: Plan) -> Extras:
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise ShardingError(
            f"extras= gave a {type(extras).__name__}. It takes a dict of keywords for the loss, "
            "or a function from the step's number to one."
        )
    everywhere = plan.axes.sharding(PartitionSpec())

    def placed(x: Any) -> Any:
        is_elsewhere = isinstance(x, jax.Array) and x.sharding.device_set != everywhere.device_set
        if not is_elsewhere and not isinstance(x, np.ndarray):
            return x
        if everywhere.is_fully_addressable:
            return paced(jax.device_put(x, everywhere))
        # device_put would compare the array between processes, which blocks.
        return jax.make_array_from_callback(x.shape, everywhere, lambda _: x)

    on_mesh = jax.tree.map(placed, dict(extras))
    for name, extra in on_mesh.items():
        if jax.tree_util.all_leaves([extra]) and (isinstance(extra, str) or callable(extra)):
            raise ShardingError(
                f"The extra {name!r} is a {type(extra).__name__}, and extras are arrays, numbers "
                "or trees of them. Bind it to the loss with functools.partial."
            )
    return {name: _Split(*find_statics(x).split(x)) for name, x in on_mesh.items()}
