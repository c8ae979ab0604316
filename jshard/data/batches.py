"""A dataset's batches, of which a host can read only its own rows, from any position on."""

import bisect
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grain
import numpy as np

from jshard.data.course import BatchSizes, Mixture, Weights
from jshard.data.sequences import Batch
from jshard.utils.errors import ShardingError


class Batches(grain.MapDataset):
    """A *place* counts the sequences that a run has taken. `index` says which one is there."""

    def __init__(
        self,
        sequence: Callable[[Any], Batch],
        index: Callable[[int], Any],
        sizes: BatchSizes,
        stop: int | None,
        keys: list[str],
    ) -> None:
        super().__init__()
        self._sequence, self._index, self._stop, self._keys = sequence, index, stop, keys
        self.sizes, self._step, self._first = sizes, 0, 0
        self._rows: Callable[[int], Sequence[int]] = range
        self.identity: dict[str, Any] = {}  # what a resumed run must share, if they are to train on
        self.notes: dict[str, Any] = {}

    def __len__(self) -> int:
        return -(-((self._stop or sys.maxsize) - self._first) // self.sizes.last)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        step = self._step + index % len(self)
        places = (self._start_of(step) + row for row in self._rows(self.sizes.at(step)))
        found = [self._sequence(self._index_at(place)) for place in places]
        return {key: np.stack([sequence[key] for sequence in found]) for key in self._keys}

    def part(
        self, rows: Callable[[int], Sequence[int]], step: int, position: Mapping[str, Any]
    ) -> "Batches":
        """Those after `step` steps, which ended at `position`. Each has the `rows` of its size."""
        own = copy.copy(self)
        own._rows, own._step, own._first = rows, step, position.get("sequences", 0)
        return own

    def position(self, step: int) -> dict[str, Any]:
        """After `step` steps, as JSON holds it."""
        return {"sequences": self._start_of(step)}

    def _start_of(self, step: int) -> int:
        return self._first + self.sizes.before(step) - self.sizes.before(self._step)

    def _index_at(self, place: int) -> Any:
        return self._index(place)


class MixedBatches(Batches):
    """Endless ones from sources that each have an order, and a weight from each of some steps."""

    def mix(self, orders: Sequence[Any], sources: Sequence[str], at: Mapping[int, Weights]) -> None:
        self._sources, self._weights = tuple(sources), dict(sorted(at.items()))
        self._order = functools.cache(lambda mixture: mixture.order(orders))
        self._follow(Mixture(0, at[0], (0,) * len(sources), self._sources))

    def part(
        self, rows: Callable[[int], Sequence[int]], step: int, position: Mapping[str, Any]
    ) -> Batches:
        own: Any = super().part(rows, step, position)
        if stored := position.get("mixture"):
            sources = (*self._sources, *[""] * len(stored["taken"]))[: len(stored["taken"])]
            own._follow(Mixture.from_json({"sources": sources, **stored}))
        elif own._first and len(self._sources) > 1:
            raise ShardingError(
                "The run began with no --data-weights, so where each of its sources has got to is "
                "not known. Leave them out, or choose a new folder."
            )
        return own

    def position(self, step: int) -> dict[str, Any]:
        mixture = self._mixture_at(max(self._start_of(step) - 1, 0))
        return super().position(step) | {"mixture": dataclasses.asdict(mixture)}

    def _follow(self, mixture: Mixture) -> None:
        now = max(step for step in self._weights if step <= self._step)
        self._mixtures = [mixture]
        for step in (step for step in self._weights if step >= now):
            place, last = self._start_of(max(step, self._step)), self._mixtures[-1]
            self._mixtures.append(last.changed(place, self._weights[step], self._sources))

    def _mixture_at(self, place: int) -> Mixture:
        return self._mixtures[bisect.bisect(self._mixtures, place, key=lambda x: x.since) - 1]

    def _index_at(self, place: int) -> Any:
        mixture = self._mixture_at(place)
        return self._order(mixture)[place - mixture.since]
