"""What a block does to its layer's NNX variables, carried out of a transform and done again."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jshard.utils.trees import PyTree, nodes_with_paths, variables_by_path


class Written(NamedTuple):
    """By a variable's path in its layer."""

    values: dict[str, PyTree]  # of those that it had
    sown: dict[str, nnx.Variable]  # those that it has gained, or that hold more than they did
    aux: PyTree = None  # what the block returned beside its carry


def watching(layer: PyTree) -> Callable[[], Written]:
    """A function that gives what has been written since."""
    # Flattened, since a variable may hold a dict that is changed in place.
    before: dict[str, Any] = {
        path: jax.tree.flatten(x.get_raw_value()) for path, x in variables_by_path(layer).items()
    }

    def written() -> Written:
        found = Written({}, {})
        for path, variable in variables_by_path(layer).items():
            leaves, structure = jax.tree.flatten(variable.get_raw_value())
            if path not in before or before[path][1] != structure:
                found.sown[path] = variable
            elif any(map(operator.is_not, leaves, before[path][0])):
                found.values[path] = variable.get_raw_value()
        return found

    return written


def write(layer: PyTree, written: Written) -> None:
    variables = variables_by_path(layer)
    for path, value in written.values.items():
        variables[path].set_raw_value(value)
    for path, variable in written.sown.items():
        if path in variables:
            variables[path].set_raw_value(variable.get_raw_value())
        else:
            *parents, name = path.split("/")
            owner = layer
            for parent in parents:
                owner = _children(owner)[parent]
            setattr(owner, name, variable)


def _children(node: PyTree) -> dict[str, Any]:
    return dict(nodes_with_paths(node, lambda x: x is not node))
