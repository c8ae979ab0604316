"""Where any optimizer's state is stored, worked out from its shapes."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jshard.sharding.layout import Placement
from jshard.sharding.plan import Plan
from jshard.sharding.specs import shard_size, split_over_data
from jshard.utils.partition_specs import axes_in, dims_of, spec_of
from jshard.utils.trees import PyTree, leaves_with_paths


def optimizer_specs(opt_state: PyTree, plan: Plan) -> list[PartitionSpec]:
    """A spec for each leaf of `opt_state`, which may hold arrays or shapes."""
    trained = {plan.placements[i].path: plan.placements[i] for i in plan.trained}
    return [
        _spec(tuple(x.shape), _owner(path, trained), plan)
        for path, x in leaves_with_paths(opt_state)
    ]


def first_state(tx: optax.GradientTransformation, plan: Plan, params: PyTree) -> optax.OptState:
    """`tx.init`. With a `state_dtype`, that holds whatever is as large as its weight."""
    if plan.state_dtype is None:
        return tx.init(params)
    wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), params)
    state = tx.init(wide)
    trained = {plan.placements[i].path: plan.placements[i] for i in plan.trained}

    def stored(path: str, x: jax.Array) -> jax.Array:
        owner = _owner(path, trained)
        is_moment = owner and owner.shape and jnp.size(x) >= math.prod(owner.shape)
        return x.astype(plan.state_dtype) if is_moment and jax.typeof(x).dtype == "float32" else x

    leaves = [stored(*x) for x in leaves_with_paths(state)]
    return jax.tree.unflatten(jax.tree.structure(state), leaves)


def optimizer_bytes(tx: optax.GradientTransformation, plan: Plan) -> int:
    """The size of `tx`'s state on one device."""
    trained = [plan.placements[i] for i in plan.trained]
    shapes = [jax.ShapeDtypeStruct(p.shape, p.dtype) for p in trained]
    params = plan.trained_tree(plan.structure, shapes)
    state = jax.eval_shape(functools.partial(first_state, tx, plan), params)
    return sum(
        shard_size(x.shape, spec, plan.axes) * x.dtype.itemsize
        for x, spec in zip(jax.tree.leaves(state), optimizer_specs(state, plan), strict=True)
    )


def _owner(path: str, trained: Mapping[str, Placement]) -> Placement | None:
    """State mirrors the parameter tree, so its path holds its parameter's: usually at the end."""
    segments = path.split("/")
    for end in range(len(segments), 0, -1):
        for start in range(end):
            if owner := trained.get("/".join(segments[start:end])):
                return owner
    return trained.get("")


def _spec(shape: tuple[int, ...], owner: Placement | None, plan: Plan) -> PartitionSpec:
    axes = plan.axes
    if owner is None:
        whole = spec_of([()] * len(shape))
        return split_over_data(shape, whole, axes) if plan.zero else whole
    if shape == owner.shape:
        return owner.stored

    # Factored state has lost dimensions and a history has gained some: pair the rest by size.
    has_layer_axis = owner.stacked and shape[:1] == owner.shape[:1]
    rest = shape[has_layer_axis:]
    unpaired = list(zip(owner.shape, dims_of(owner.stored), strict=True))[has_layer_axis:]
    dims = []
    for size in reversed(rest):
        pair = next((i for i in reversed(range(len(unpaired))) if unpaired[i][0] == size), None)
        dims.append(() if pair is None else unpaired.pop(pair)[1])
    spec = spec_of(reversed(dims))
    if not (set(axes.storage) - set(axes_in(owner.used))).isdisjoint(axes_in(owner.stored)):
        spec = split_over_data(rest, spec, axes)
    return spec_of([()] * has_layer_axis + list(dims_of(spec)))
