"""What a device holds at each moment of a step, as a linear function of the choices."""

from collections.abc import Hashable, Sequence

import numpy as np

from jshard.solver.ilp.links import Choice
from jshard.solver.ilp.live_ranges import KINDS, LiveRange, ReshardBuffer
from jshard.solver.ilp.options import Option


class Timeline:
    """Intervals in groups of one size, which either a class's option or a link's changes set."""

    def __init__(self) -> None:
        self.by_option: dict[int, tuple[int, np.ndarray]] = {}  # a class, and each option's bytes
        self.by_change: dict[int, ReshardBuffer] = {}
        self._kinds: list[str] = []
        self._groups: dict[Hashable, int] = {}
        self._intervals: list[tuple[int, int, int]] = []

    def add(self, live: LiveRange, owner: int, options: Sequence[Option]) -> None:
        group = self._add((owner, live.key), live.kind, live.start, live.end)
        if group not in self.by_option:
            self.by_option[group] = owner, np.ceil([live.size(option) for option in options])

    def add_buffer(self, buffer: ReshardBuffer) -> None:
        group = self._add((buffer.link, buffer.size), "activations", buffer.start, buffer.end)
        self.by_change[group] = buffer

    def _add(self, key: Hashable, kind: str, start: int, end: int) -> int:
        group = self._groups.setdefault((kind, key), len(self._kinds))
        if group == len(self._kinds):
            self._kinds.append(kind)
        self._intervals.append((group, start, end))
        return group

    def close(self) -> None:
        self._group, self._start, self._end = np.array(self._intervals, int).reshape(-1, 3).T

    def counts(self, moment: int) -> np.ndarray:
        """How many of each group's intervals hold `moment`."""
        is_live = (self._start <= moment) & (moment <= self._end)
        return np.bincount(self._group[is_live], minlength=len(self._kinds))

    def _chosen(self, choice: Choice) -> np.ndarray:
        held = np.zeros(len(self._kinds))
        for group, (owner, sizes) in self.by_option.items():
            held[group] = sizes[choice[owner]]
        for group, buffer in self.by_change.items():
            held[group] = sum(buffer.size(*change) for change in buffer.link.changes(choice))
        return held

    def peak(self, choice: Choice) -> tuple[int, int]:
        """The most bytes ever held, and when."""
        return self._most(self._chosen(choice))

    def _most(self, by_group: np.ndarray) -> tuple[int, int]:
        sizes, length = by_group[self._group], self._end.max() + 2
        taken = np.bincount(self._start, sizes, length)
        held = np.cumsum(taken - np.bincount(self._end + 1, sizes, length))
        return int(held.max()), int(held.argmax())

    def floor(self) -> float:
        """No choice has a lower peak than this."""
        least = np.zeros(len(self._kinds))
        for group, (_, sizes) in self.by_option.items():
            least[group] = sizes.min()
        return self._most(least)[0]

    def by_kind(self, choice: Choice) -> dict[str, int]:
        held = self._chosen(choice) * self.counts(self.peak(choice)[1])
        return {kind: int(held[np.array(self._kinds) == kind].sum()) for kind in KINDS}
