"""Which of a checkpoint's tensors each of a model's weights lies in."""

import dataclasses
from collections.abc import Container

from jshard import ShardingError
from jshard.models.family import Tensor
from jshard.models.layers.config import Config
from jshard.models.layers.stacks import any_layer, layers_of
from jshard.models.registry import find_family
from jshard.utils.trees import Leaf


def tensors_of(
    leaves: list[Leaf], config: Config, stored: Container[str] = ()
) -> dict[str, list[Tensor]]:
    """By path: a tensor for each layer of a stack, or else the one. `stored` settles the layout."""
    table, found = find_family(config).tensors(config), {}

    def of_layer(leaf: Leaf, layer: int) -> Tensor:
        path = any_layer(leaf)
        if (tensor := table.get(path.replace("*", str(layer), 1), table.get(path))) is None:
            raise ShardingError(
                f"A {config.model_type} checkpoint has no place for {leaf.path}. Add it to the "
                "family's tensors, or take it out of the model."
            )
        return _in_layer(tensor, layer, stored)

    for leaf in leaves:
        found[leaf.path] = [of_layer(leaf, layer) for layer in layers_of(leaf, config) or [0]]
    return found


def module_of(tensor: str) -> str:
    """transformers' name for what holds it. A stack of experts is a parameter, and has its own."""
    return tensor.removesuffix(".weight").removesuffix(".bias")


def _in_layer(tensor: Tensor, layer: int, stored: Container[str]) -> Tensor:
    if tensor.otherwise and tensor.otherwise.name.format(layer) in stored:
        tensor = tensor.otherwise
    return dataclasses.replace(tensor, name=tensor.name.format(layer))
