"""Which of a checkpoint's tensors each of a model's weights lies in."""

import dataclasses
from collections.abc import Collection

from jshard import ShardingError
from jshard.models.creation import find_family
from jshard.models.family import Tensor
from jshard.models.layers.decoder import Config
from jshard.models.lora import any_layer
from jshard.utils.trees import Leaf


def tensors_of(
    leaves: list[Leaf], config: Config, stored: Collection[str] = ()
) -> dict[str, list[Tensor]]:
    """By path: a tensor for each layer of a stack, or else the one. `stored` settles the layout."""
    table, found = find_family(config).tensors(config), {}
    for leaf in leaves:
        if (tensor := table.get(any_layer(leaf))) is None:
            raise ShardingError(
                f"A {config.model_type} checkpoint has no place for {leaf.path}. Add it to the "
                "family's tensors, or take it out of the model."
            )
        layers = range(config.layers) if leaf.stacked else [leaf.path.split("/")[1]]
        found[leaf.path] = [_in_layer(tensor, i, stored) for i in layers]
    return found


def _in_layer(tensor: Tensor, layer: int | str, stored: Collection[str]) -> Tensor:
    if tensor.otherwise and tensor.otherwise.name.format(layer) in stored:
        tensor = tensor.otherwise
    return dataclasses.replace(tensor, name=tensor.name.format(layer))
