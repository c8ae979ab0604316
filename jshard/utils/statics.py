"""Leaves that are not arrays, such as an Equinox model's activations, kept out of traced code."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jshard.utils.trees import PyTree, is_box, leaves_with_paths


@dataclasses.dataclass(frozen=True)
class Statics:
    structure: Any = None  # of the whole tree, in which None is a leaf: JAX puts markers there
    values: dict[int, Any] = dataclasses.field(default_factory=dict, hash=False)  # by position

    def split(self, tree: PyTree) -> tuple[PyTree, "Statics"]:
        """A tree like the one that these came from, with None for its own statics, and those."""
        if not self.values or tree is None:
            return tree, self
        nodes = self.structure.flatten_up_to(tree)
        arrays = (None if i in self.values else x for i, x in enumerate(nodes))
        found = {i: value if nodes[i] is None else nodes[i] for i, value in self.values.items()}
        return self.structure.unflatten(arrays), Statics(self.structure, found)

    def merge(self, arrays: PyTree) -> PyTree:
        if not self.values or arrays is None:
            return arrays
        nodes = self.structure.flatten_up_to(arrays)
        return self.structure.unflatten(self.values.get(i, x) for i, x in enumerate(nodes))

    @property
    def paths(self) -> list[str]:
        whole = self.structure.unflatten(range(self.structure.num_leaves)) if self.values else ()
        return [path for path, i in leaves_with_paths(whole) if i in self.values]


def find_statics(tree: PyTree) -> Statics:
    """A Python number is a scalar weight, unless it is in an Equinox module or beside a static."""
    leaves, structure = jax.tree.flatten(tree, _is_none)
    has_others = not all(x is None or _is_array(x) or _is_number(x) for x in leaves)
    is_static = [
        not (x is None or _is_array(x) or is_box(node)) and (has_others or _is_equinox(node))
        for node in jax.tree.leaves(tree, lambda x: x is None or is_box(x) or _is_equinox(x))
        for x in jax.tree.leaves(node, _is_none)
    ]
    values = {i: x for i, x in enumerate(leaves) if is_static[i]}
    return Statics(structure, values) if 0 < len(values) < len(jax.tree.leaves(tree)) else Statics()


def split_arrays(
    tree: PyTree, is_array: Callable[[Any], bool] | None = None
) -> tuple[PyTree, Statics]:
    """`tree` with None for each leaf that is not an array, Python numbers too, and those."""
    leaves, structure = jax.tree.flatten(tree, _is_none)
    values = {i: x for i, x in enumerate(leaves) if not (x is None or (is_array or _is_array)(x))}
    return Statics(structure, values).split(tree)


def _is_none(x: Any) -> bool:
    return x is None


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type)


def _is_number(x: Any) -> bool:
    return isinstance(x, bool | int | float | complex)


def _is_equinox(node: Any) -> bool:
    return any(kind.__module__.startswith("equinox.") for kind in type(node).__mro__)
