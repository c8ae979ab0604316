"""Megatron's tensor and sequence parallelism: each process's weights, and the collectives."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch.distributed import _functional_collectives as collectives  # those that compile

# The dimension to split, by the end of a path. Each process has all of any other weight.
_SPLIT_DIMS = {
    **dict.fromkeys(("q/kernel", "k/kernel", "v/kernel", "gate/kernel", "up/kernel"), 1),
    **dict.fromkeys(("q/bias", "k/bias", "v/bias", "up/bias", "o/kernel", "down/kernel"), 0),
    "embed/embedding": 0,
    "lm_head/kernel": 1,
}


def is_split(path: str) -> bool:
    return path.endswith(tuple(_SPLIT_DIMS))


@dataclasses.dataclass(frozen=True)
class Split:
    """This process's place in a tensor-parallel group. The default is to be alone.

    Between a `scatter` and the next `gather`, each process has its own run of the batch's tokens,
    as `[tokens, width]`. With the split on the first dimension, no collective needs a copy.
    """

    group: Any = None
    size: int = 1
    rank: int = 0
    seq: int = 0

    def weight(self, path: str, array: np.ndarray) -> np.ndarray:
        if self.size == 1 or not is_split(path):
            return array
        dim = next(dim for end, dim in _SPLIT_DIMS.items() if path.endswith(end))
        if array.shape[dim] % self.size:
            raise ValueError(f"{self.size} processes cannot split {path}, of shape {array.shape}.")
        return np.split(array, self.size, dim)[self.rank].copy()

    def own(self, x: torch.Tensor) -> torch.Tensor:
        """Of `[batch, seq, width]` that every process has."""
        return x if self.size == 1 else x.flatten(0, 1).chunk(self.size)[self.rank]

    def scatter(self, partial_sums: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return partial_sums
        return collectives.reduce_scatter_tensor(partial_sums.flatten(0, 1), "sum", 0, self.group)

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return x
        return collectives.all_gather_tensor(x, 0, self.group).unflatten(0, (-1, self.seq))

    def stack(self, x: torch.Tensor) -> torch.Tensor:
        """Every process's `x`, along a new first dimension."""
        return x[None] if self.size == 1 else collectives.all_gather_tensor(x[None], 0, self.group)


ALONE = Split()
