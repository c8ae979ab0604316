"""Parameters as the caller gave them: a tree, its shapes, or a function that builds it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh

from jshard.ir.tracing import Traced, trace
from jshard.sharding.axes import Axes
from jshard.sharding.user_code import first_that_traces
from jshard.utils.current_mesh import NO_MESH, abstract_mesh
from jshard.utils.errors import ShardingError
from jshard.utils.statics import Statics, find_statics
from jshard.utils.trees import Leaf, PyTree, describe_leaves


@dataclasses.dataclass(frozen=True)
class AbstractParams:
    structure: Any  # with None for each of the statics
    statics: Statics
    leaves: list[Leaf]
    existing: dict[int, Any]  # by position: arrays, or bare shapes
    build: Callable[[], dict[int, Any]]  # computes all the other leaves
    activation_names: tuple[str, ...] | None  # if the model declares them
    attention_heads: tuple[int, int, int] | None = None  # likewise: heads, KV heads and head_dim


def abstract_params(
    params: PyTree | Callable[[], PyTree], axes: Axes | None = None
) -> AbstractParams:
    """Describe `params` without allocating anything. A function may need the mesh of `axes`."""
    if isinstance(params, AbstractParams):
        return params
    is_leaf = jax.tree_util.all_leaves([params]) and not isinstance(params, nnx.Module)
    if not (callable(params) and is_leaf) and not isinstance(params, jax.tree_util.Partial):
        return _of_tree(params, traced=False)[0]

    # NNX takes a module's array attribute for data, but a traced one, like a mask or a table of
    # positions made in __init__, for static. It would then be missing from the tree, and leak.
    for tracer in jax.core.Tracer.__subclasses__():
        nnx.register_data_type(tracer)
    seen = []

    def attempt(mesh: AbstractMesh, is_eager: bool) -> Traced:
        def build() -> dict[int, Any]:
            abstract, computed = _of_tree(params(), traced=True)
            seen.append(abstract)
            return computed

        switch = contextlib.nullcontext() if is_eager else nnx.use_eager_sharding(False)
        with abstract_mesh(mesh), switch:
            return trace(build)

    current = jax.sharding.get_abstract_mesh()
    first = current if axes and current.shape_tuple == axes.mesh.shape_tuple else NO_MESH
    meshes = [first, *([axes.mesh.abstract_mesh, *axes.explicit_twins] if axes else [current])]
    # An annotated NNX variable shards itself when made, and raises if it finds no mesh. Turning
    # that off is not the first try because the switch is recorded in every variable's metadata.
    ways = [(first, True), *((mesh, False) for mesh in meshes)]
    traced = first_that_traces(functools.partial(attempt, *way) for way in ways)
    return dataclasses.replace(seen[-1], build=traced.evaluate)


def _of_tree(whole: PyTree, *, traced: bool) -> tuple[AbstractParams, dict[int, Any]]:
    tree, statics = find_statics(whole).split(whole)
    values, structure = jax.tree.flatten(tree)
    if not values:
        raise ShardingError("There are no parameters. Pass a pytree of arrays.")
    computed = {i: x for i, x in enumerate(values) if traced and isinstance(x, jax.core.Tracer)}
    existing = {i: x for i, x in enumerate(values) if i not in computed}
    names = getattr(type(tree), "activation_names", None)
    leaves = describe_leaves(tree)
    heads = tree.attention_heads if names and hasattr(type(tree), "attention_heads") else None
    return AbstractParams(structure, statics, leaves, existing, dict, names, heads), computed
