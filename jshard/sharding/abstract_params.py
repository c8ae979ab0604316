"""Parameters as the caller gave them: a tree, its shapes, or a function that builds it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jshard.ir.tracing import trace
from jshard.utils.errors import ShardingError
from jshard.utils.trees import Leaf, PyTree, describe_leaves


@dataclasses.dataclass(frozen=True)
class AbstractParams:
    structure: Any
    leaves: list[Leaf]
    existing: dict[int, Any]  # by position: arrays, or bare shapes
    build: Callable[[], dict[int, Any]]  # computes all the other leaves
    activation_names: tuple[str, ...] | None  # if the model declares them


def abstract_params(params: PyTree | Callable[[], PyTree]) -> AbstractParams:
    """Describe `params` without allocating anything."""
    if isinstance(params, AbstractParams):
        return params
    is_leaf = jax.tree_util.all_leaves([params]) and not isinstance(params, nnx.Module)
    if not (callable(params) and is_leaf) and not isinstance(params, jax.tree_util.Partial):
        return _of_tree(params, traced=False)[0]
    try:
        return _of_function(params)
    except ShardingError:
        raise
    except ValueError:
        # An annotated NNX variable shards itself when made, and raises if it finds no mesh. This
        # is not the first try because the switch is recorded in every variable's metadata.
        with nnx.use_eager_sharding(False):
            return _of_function(params)


def _of_function(function: Callable[[], PyTree]) -> AbstractParams:
    # NNX takes a module's array attribute for data, but a traced one, like a mask or a table of
    # positions made in __init__, for static. It would then be missing from the tree, and leak.
    for tracer in jax.core.Tracer.__subclasses__():
        nnx.register_data_type(tracer)
    seen = []

    def build() -> dict[int, Any]:
        abstract, computed = _of_tree(function(), traced=True)
        seen.append(abstract)
        return computed

    traced = trace(build)
    return dataclasses.replace(seen[0], build=traced.evaluate)


def _of_tree(tree: PyTree, *, traced: bool) -> tuple[AbstractParams, dict[int, Any]]:
    values, structure = jax.tree.flatten(tree)
    if not values:
        raise ShardingError("There are no parameters. Pass a pytree of arrays.")
    computed = {i: x for i, x in enumerate(values) if traced and isinstance(x, jax.core.Tracer)}
    existing = {i: x for i, x in enumerate(values) if i not in computed}
    names = getattr(type(tree), "activation_names", None)
    return AbstractParams(structure, describe_leaves(tree), existing, dict, names), computed
