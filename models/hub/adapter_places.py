"""Where the factors of jshard's LoRA lie in those that PEFT keeps for a whole module.

PEFT's A has a column for each of the module's inputs, and its B a row for each output. A weight of
jshard's may have only some of those, or have them in another order, as its `Tensor` says.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from jshard.models.family import Tensor
from jshard.models.layers.decoder import Decoder
from jshard.models.layers.linear import Matrix
from jshard.models.layers.stacks import any_layer, layers_of
from jshard.models.lora import expert_dims, input_dims, matrices_of, owner_of
from jshard.models.places import module_of, tensors_of
from jshard.utils.errors import ShardingError
from jshard.utils.trees import Leaf

WEIGHTS, PREFIX, HEAD = "adapter_model.safetensors", "base_model.model.", "lm_head"


@dataclasses.dataclass(frozen=True)
class AdaptedMatrix:
    """One of the model's matrices, or a stack of them."""

    leaf: Leaf
    input_dims: int
    experts: tuple[int, ...]  # how many, for a stack of experts
    is_parameter: bool  # PEFT's target_parameters reach it, and not its target_modules.
    tensors: list[Tensor]  # as transformers holds it, in each layer of a stack
    on_the_hub: list[Tensor]

    @property
    def modules(self) -> list[str]:
        """PEFT's name for it in each layer."""
        return [x.name if self.is_parameter else module_of(x.name) for x in self.tensors]

    @property
    def is_table(self) -> bool:
        return self.leaf.path.endswith("/embedding")

    @property
    def shape(self) -> tuple[int, ...]:
        """For one layer and one expert."""
        return self.leaf.shape[self.leaf.stacked + len(self.experts) :]


@dataclasses.dataclass(frozen=True)
class Indices:
    """For each of a weight's inputs and outputs, bar padding, which of its module's it is."""

    inputs: np.ndarray
    outputs: np.ndarray
    module_inputs: int
    module_outputs: int
    is_transposed: bool  # as a Linear stores it, and not GPT-2's Conv1D


def matrices_in_checkpoint(model: Decoder) -> list[AdaptedMatrix]:
    leaves, found = matrices_of(model), []
    on_the_hub = tensors_of(leaves, model.config)
    for leaf in leaves:
        pairs = zip(layers_of(leaf, model.config) or [0], on_the_hub[leaf.path], strict=True)
        held = [
            dataclasses.replace(x.otherwise, name=x.otherwise.name.format(i)) if x.otherwise else x
            for i, x in pairs
        ]
        experts = leaf.shape[leaf.stacked :][: expert_dims(model, leaf)]
        is_module = held[0].name.endswith("proj.weight")  # as Gemma 4's router is
        is_parameter = isinstance(owner_of(model, leaf.path), Matrix) and not is_module
        found.append(
            AdaptedMatrix(
                leaf, input_dims(model, leaf), experts, is_parameter, held, on_the_hub[leaf.path]
            )
        )
    return found


def factor_names(module: str, is_table: bool) -> tuple[str, str]:
    endings = ("embedding_A", "embedding_B") if is_table else ("A.weight", "B.weight")
    return f"{module}.lora_{endings[0]}", f"{module}.lora_{endings[1]}"


def wrapper_of(parameter: str, is_adapted: Callable[[str], bool]) -> str:
    """The module that has its factors. PEFT wraps the experts' gate_up_proj, and then down_proj."""
    module, _, name = parameter.rpartition(".")
    is_inner = name == "gate_up_proj" and is_adapted(f"{module}.down_proj")
    return f"{module}.base_layer" if is_inner else module


def as_peft_stores(down: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From `[experts, rank, inputs]` and `[experts, outputs, rank]`."""
    return down.reshape(-1, down.shape[2]), up.transpose(1, 2, 0).reshape(up.shape[1], -1)


def by_expert(down: np.ndarray, up: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
    """The reverse of `as_peft_stores`."""
    return down.reshape(experts, -1, down.shape[1]), up.reshape(len(up), -1, experts).transpose(
        2, 0, 1
    )


def indices_of(matrix: AdaptedMatrix, tensor: Tensor) -> Indices:
    """Found by reading, in place of the weight, the number of each element's row and column."""
    shape, stored = matrix.shape, tensor.shape[-2:]

    def read(axis: int) -> np.ndarray:
        numbers = np.expand_dims(np.arange(stored[axis], dtype=np.int32), 1 - axis)
        found = tensor.inward(np.broadcast_to(numbers, (1,) * (len(tensor.shape) - 2) + stored))
        is_padded = found.size != math.prod(shape)
        return found if is_padded else found.reshape(math.prod(shape[: matrix.input_dims]), -1)

    rows, columns = read(0), read(1)
    is_transposed = bool(rows[0, 0] != rows[0, -1] or columns[0, 0] != columns[-1, 0])
    by_input, by_output = (columns, rows.T) if is_transposed else (rows, columns.T)
    sizes = stored[::-1] if is_transposed else stored
    for numbers, size in zip((by_input, by_output), sizes, strict=True):
        first = numbers[:, 0]
        if not (np.array_equal(first, numbers[:, -1]) and np.isin(first, np.arange(size)).all()):
            raise ShardingError(
                f"{any_layer(matrix.leaf)} is not rows and columns of {tensor.name}, so PEFT's "
                "LoRA cannot stand for its own. Merge the adapter instead."
            )
    inputs, outputs = (x[:, 0].astype(int) for x in (by_input, by_output))
    return Indices(inputs, outputs, sizes[0], sizes[1], is_transposed)
