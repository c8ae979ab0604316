"""How often a mixture's loop over overflowing rows runs, which only the routing decides."""

import math
import re
from typing import NamedTuple


class OverflowLoop(NamedTuple):
    """Counts of the rows that one device sends to one expert, but for `experts`."""

    mean: float  # under even routing
    slots: int  # that need no round
    block: int  # in each round
    experts: int  # on each device
    most: int

    @property
    def name(self) -> str:
        """For the loop's scope, which outlives compilation."""
        return f"overflow[{','.join(map(str, self))}]"

    @classmethod
    def named(cls, name: str) -> "OverflowLoop | None":
        found = re.search(r"overflow\[([\d.e-]+),(\d+),(\d+),(\d+),(\d+)\]\)*/while$", name)
        return cls(float(found[1]), *map(int, found.groups()[1:])) if found else None

    def rounds(self, imbalance: float) -> int:
        """If the experts that are used at all each get `imbalance` times the mean load."""
        load = min(max(1, self.mean * imbalance), self.most)
        used = math.ceil(self.experts * self.mean / load)
        return used * math.ceil(max(0, load - self.slots) / self.block)
