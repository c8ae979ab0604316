"""What may change as a run goes on: the size of its batch, and the mixture of its sources."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

Weights = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    last: int
    ramp: tuple[tuple[int, int], ...] = ()  # before that: each size, and for how many steps

    def at(self, step: int) -> int:
        return self.before(step + 1) - self.before(step)

    def before(self, step: int) -> int:
        """How many sequences so many steps take."""
        total = 0
        for size, steps in self.ramp:
            total, step = total + size * min(steps, step), max(0, step - steps)
        return total + self.last * step

    def steps_for(self, sequences: int) -> int:
        """The fewest that take so many."""
        total = 0
        for size, steps in self.ramp:
            taken = min(steps, max(0, -(-sequences // size)))
            total, sequences = total + taken, sequences - size * taken
        return total + max(0, -(-sequences // self.last))


@dataclasses.dataclass(frozen=True)
class Mixture:
    """From one place in a run's sequences on, each source goes on from where it had got to."""

    since: int
    weights: Weights
    taken: tuple[int, ...]  # of each source, before that place
    sources: tuple[str, ...]  # their digests

    def order(self, orders: Sequence[Any]) -> Any:
        """Grain's mixture of what is left of each source's endless order."""
        import grain

        left = zip(orders, self.taken, self.weights, strict=True)
        parts, weights = zip(
            *((_From(x, n), weight) for x, n, weight in left if weight), strict=True
        )
        endless = [grain.MapDataset.range(sys.maxsize).map(part) for part in parts]
        return grain.MapDataset.mix(endless, weights) if len(parts) > 1 else endless[0]

    def changed(self, place: int, weights: Weights, sources: tuple[str, ...]) -> "Mixture":
        """A source that is new there starts from its beginning."""
        pairs = zip(weights, self.weights, strict=False)
        if sources == self.sources and all(abs(x - y) < 1e-9 for x, y in pairs):
            return dataclasses.replace(self, weights=weights)
        reached = dict(zip(enumerate(self.sources), self._taken_before(place), strict=True))
        taken = tuple(reached.get(source, 0) for source in enumerate(sources))
        return Mixture(place, weights, taken, sources)

    def _taken_before(self, place: int) -> list[int]:
        """Grain does not say, so this looks back for the last that each source gave."""
        order, taken = self.order([_Named(i) for i in range(len(self.taken))]), list(self.taken)
        unseen = {i for i, weight in enumerate(self.weights) if weight}
        for index in reversed(range(place - self.since)):
            source, number = order[index]
            taken[source] = max(taken[source], number + 1)
            unseen.discard(source)
            if not unseen:
                break
        return taken

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Mixture":
        return cls(stored["since"], *(tuple(stored[x]) for x in ("weights", "taken", "sources")))


@dataclasses.dataclass(frozen=True)
class _From:
    order: Any
    start: int

    def __call__(self, index: int) -> Any:
        return self.order[self.start + index]


@dataclasses.dataclass(frozen=True)
class _Named:
    source: int

    def __getitem__(self, number: int) -> tuple[int, int]:
        return self.source, number
