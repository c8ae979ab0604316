"""Where the factors of jshard's LoRA lie in those that PEFT keeps for a whole module.

PEFT's A has a column for each of the module's inputs, and its B a row for each output. A weight of
jshard's may have only some of those, or have them in another order, as its `Tensor` says.
"""

import dataclasses
import math

import numpy as np

from jshard.models.family import Tensor
from jshard.models.hub.places import tensors_of
from jshard.models.layers.decoder import Decoder
from jshard.models.lora import any_layer, input_dims, matrices_of
from jshard.utils.errors import ShardingError
from jshard.utils.trees import Leaf

WEIGHTS, PREFIX, HEAD = "adapter_model.safetensors", "base_model.model.", "lm_head"


@dataclasses.dataclass(frozen=True)
class AdaptedMatrix:
    """One of the model's matrices, or a stack of them."""

    leaf: Leaf
    input_dims: int
    modules: list[str]  # transformers' name for it, in each layer of a stack
    tensor: Tensor

    @property
    def is_table(self) -> bool:
        return self.leaf.path.endswith("/embedding")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.shape[self.leaf.stacked :]


@dataclasses.dataclass(frozen=True)
class Indices:
    """For each of a weight's inputs and outputs, bar padding, which of its module's it is."""

    inputs: np.ndarray
    outputs: np.ndarray
    module_inputs: int
    module_outputs: int
    is_transposed: bool  # as a Linear stores it, and not GPT-2's Conv1D


def matrices_in_checkpoint(model: Decoder) -> list[AdaptedMatrix]:
    leaves = matrices_of(model)
    tensors = tensors_of(leaves, model.config)
    return [
        AdaptedMatrix(x, input_dims(model, x), [module_of(t.name) for t in found], found[0])
        for x in leaves
        if (found := tensors[x.path])
    ]


def module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def factor_names(module: str, is_table: bool) -> tuple[str, str]:
    endings = ("embedding_A", "embedding_B") if is_table else ("A.weight", "B.weight")
    return f"{module}.lora_{endings[0]}", f"{module}.lora_{endings[1]}"


def indices_of(matrix: AdaptedMatrix) -> Indices:
    """Found by reading, in place of the weight, the number of each element's row and column."""
    tensor, shape = matrix.tensor, matrix.shape

    def read(axis: int) -> np.ndarray:
        numbers = np.expand_dims(np.arange(tensor.shape[axis], dtype=np.int32), 1 - axis)
        found = tensor.inward(np.broadcast_to(numbers, tensor.shape))
        is_padded = found.size != math.prod(shape)
        return found if is_padded else found.reshape(math.prod(shape[: matrix.input_dims]), -1)

    rows, columns = read(0), read(1)
    is_transposed = bool(rows[0, 0] != rows[0, -1] or columns[0, 0] != columns[-1, 0])
    by_input, by_output = (columns, rows.T) if is_transposed else (rows, columns.T)
    sizes = tensor.shape[::-1] if is_transposed else tensor.shape
    for numbers, size in zip((by_input, by_output), sizes, strict=True):
        first = numbers[:, 0]
        if not (np.array_equal(first, numbers[:, -1]) and np.isin(first, np.arange(size)).all()):
            raise ShardingError(
                f"{any_layer(matrix.leaf)} is not rows and columns of {tensor.name}, so PEFT's "
                "LoRA cannot stand for its own. Merge the adapter instead."
            )
    inputs, outputs = (x[:, 0].astype(int) for x in (by_input, by_output))
    return Indices(inputs, outputs, sizes[0], sizes[1], is_transposed)
