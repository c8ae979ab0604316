"""A dataset's batches, of which a host can read only its own rows, from any sequence on."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import grain
import numpy as np

from jshard.data.sequences import Batch


class Batches(grain.MapDataset):
    """Each is the sequences from one of `starts` to the next."""

    def __init__(self, sequence: Callable[[int], Batch], starts: range, keys: list[str]) -> None:
        super().__init__()
        self._sequence, self._starts, self._keys = sequence, starts, keys
        self.batch_size = starts.step
        self._rows: Sequence[int] = range(self.batch_size)
        self.identity: dict[str, Any] = {}  # what a resumed run must share, if they are to train on
        self.notes: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        start = self._starts[index % len(self)]
        found = [self._sequence(start + row) for row in self._rows]
        return {key: np.stack([sequence[key] for sequence in found]) for key in self._keys}

    def part(self, rows: Sequence[int], position: int) -> "Batches":
        """Only these `rows` of each, and after `position` sequences."""
        own = copy.copy(self)
        own._rows, own._starts = rows, range(position, self._starts.stop, self.batch_size)
        return own
