"""Paths into any pytree, and what Flax knows of its leaves."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

from jshard.utils.errors import ShardingError

PyTree = Any

# Flax's scans record a layer axis only as a name in an annotation, or in a Linen module's name.
_LAYER_AXIS_NAME = re.compile(r"layer|scan|stack|depth|block", re.IGNORECASE)
_LINEN_SCAN = re.compile(r"(.*/)?Scan[A-Z_]\w*_\d+/")


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: str
    shape: tuple[int, ...]
    dtype: Any
    trainable: bool
    stacked: bool
    annotation: tuple[Any, ...] | None  # axis names, one for each dimension
    tied_to: str | None  # the first path of an NNX variable that is shared


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def is_box(node: Any) -> bool:
    return isinstance(node, nnx.Variable | linen.meta.AxisMetadata)


def _is_linen_variables(node: Any) -> bool:
    return isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)


def _is_flax_model(node: Any) -> bool:
    return isinstance(node, nnx.Module | nnx.State) or _is_linen_variables(node)


def _join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def nodes_with_paths(
    tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> list[tuple[str, Any]]:
    return [
        (jax.tree_util.keystr(keys, simple=True, separator="/"), node)
        for keys, node in jax.tree.leaves_with_path(tree, is_leaf)
    ]


def variables_by_path(tree: PyTree) -> dict[str, nnx.Variable]:
    return {path: node for path, node in nodes_with_paths(tree, is_variable) if is_variable(node)}


def _boxed_leaves(tree: PyTree) -> list[tuple[str, Any, Any]]:
    """The path, value and box of each leaf. A box's own `value` key is left out of the path."""
    found = []
    for path, node in nodes_with_paths(tree, is_box):
        if not is_box(node):
            found.append((path, node, None))
            continue
        found += [
            (_join(path, inner.partition("/")[2]), x, node) for inner, x in nodes_with_paths(node)
        ]
    return found


def leaves_with_paths(tree: PyTree) -> list[tuple[str, Any]]:
    """Each leaf with its path, in the order of `jax.tree.leaves`."""
    return [(path, value) for path, value, _ in _boxed_leaves(tree)]


def describe_leaves(tree: PyTree) -> list[Leaf]:
    leaves: dict[str, Leaf] = {}
    first_paths: dict[tuple[int, int], str] = {}
    for prefix, unit in nodes_with_paths(tree, lambda node: _is_flax_model(node) or is_box(node)):
        for inner, value, box in _boxed_leaves(unit):
            path = _join(prefix, inner)
            if path in leaves:
                raise ShardingError(f"Two parameters have the path {path}. Rename one of them.")
            shape, dtype = _shape_and_dtype(path, value)
            if is_variable(box) or isinstance(unit, nnx.Module | nnx.State):
                trainable = isinstance(box, nnx.Param)
            else:
                trainable = not _is_linen_variables(unit) or inner.startswith("params/")
            first = first_paths.setdefault((id(box), id(value)), path) if is_variable(box) else path
            names, rules = _annotation(box, value)
            leaves[path] = Leaf(
                path,
                shape,
                dtype,
                trainable=trainable and jnp.issubdtype(dtype, jnp.inexact),
                stacked=bool(shape) and _marked_as_stacked(path, box, names),
                annotation=names and tuple(rules.get(name, name) for name in names),
                tied_to=None if first == path else first,
            )
    return _with_stacked_siblings(list(leaves.values()))


def _shape_and_dtype(path: str, value: Any) -> tuple[tuple[int, ...], Any]:
    if isinstance(value, bool | int | float | complex):
        value = np.asarray(value)
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        raise ShardingError(
            f"The parameter {path or 'tree'} is a {type(value).__name__}, not an array. Pass a "
            "pytree of arrays, or a function of no arguments that builds one."
        )
    return tuple(value.shape), jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)


def _annotation(box: Any, value: Any) -> tuple[tuple[Any, ...] | None, dict[Any, Any]]:
    """A box's axis names or an array's Explicit ones, and the map from logical names to axes."""
    if is_variable(box):
        metadata = box.get_metadata()
        names, rules = metadata.get("out_sharding"), metadata.get("sharding_rules")
        names = getattr(names, "spec", names)
    else:
        names, rules = getattr(box, "names", None), getattr(box, "rules", None)
    sharding = jax.typeof(value).sharding if isinstance(value, jax.Array) else None
    if not names and sharding and any(sharding.spec):
        names = sharding.spec
    # In Flax the first rule for a name wins.
    return tuple(names) if names else None, dict(
        reversed([*(rules or ()), *linen.get_logical_axis_rules()])
    )


def _marked_as_stacked(path: str, box: Any, names: tuple[Any, ...] | None) -> bool:
    if is_variable(box) and box.get_metadata().get("stacked"):
        return True
    if names and isinstance(names[0], str) and _LAYER_AXIS_NAME.search(names[0]):
        return True
    return bool(_LINEN_SCAN.match(path))


def _with_stacked_siblings(leaves: list[Leaf]) -> list[Leaf]:
    """Mark the unannotated leaves, such as biases, of a module that a scan has stacked."""
    stacks = set()
    for leaf in leaves:
        if not (leaf.stacked and leaf.annotation):
            continue
        for slash in re.finditer("/", leaf.path):
            prefix = leaf.path[: slash.end()]
            if prefix in stacks or all(
                other.shape[:1] == leaf.shape[:1] and (other.stacked or not other.annotation)
                for other in leaves
                if other.path.startswith(prefix)
            ):
                stacks.add(prefix)
                break
    return [
        dataclasses.replace(leaf, stacked=True) if leaf.path.startswith(tuple(stacks)) else leaf
        for leaf in leaves
    ]


def is_scales(path: str) -> bool:
    """Whether these scale the groups of a quantized `kernel` beside them."""
    return path.endswith("/scales")


def bytes_of(size: int, dtype: Any) -> int:
    """Of `size` elements on a device, where two of int4 share a byte."""
    return -(-size // 2) if dtype in (jnp.int4, jnp.uint4) else size * dtype.itemsize


def global_norm(tree: PyTree) -> jax.Array:
    """The norm of all the leaves, finite if they are: unlike optax's, its sum cannot overflow."""
    leaves = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in jax.tree.leaves(tree)]
    # The very sum that optax clips by, so that XLA reads the leaves once for all three.
    plain = optax.tree.norm(leaves)
    limits = jnp.finfo(plain.dtype)
    scale = 2.0 ** (-5 * limits.maxexp // 8)
    # The minimum changes nothing, but without it XLA may square first and scale afterwards.
    scaled = optax.tree.norm([jnp.minimum(jnp.abs(x * scale), limits.max) for x in leaves])
    large = jnp.where(jnp.isfinite(scaled), jnp.minimum(scaled / scale, limits.max), scaled)
    return jnp.where(jnp.isfinite(plain), plain, large)


def share_variables(tree: PyTree, tied_to: Mapping[str, str]) -> PyTree:
    """`tree` with each tied NNX variable one object again, which unflattening undoes."""
    if not tied_to:
        return tree
    nodes = dict(nodes_with_paths(tree, is_variable))
    shared = [nodes.get(tied_to.get(path, path), x) for path, x in nodes.items()]
    return jax.tree.unflatten(jax.tree.structure(tree, is_variable), shared)
