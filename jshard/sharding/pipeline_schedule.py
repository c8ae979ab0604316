"""Which microbatch each stage of a pipeline works on, tick by tick. See docs/pipelines.md.

The layers are cut into `stages x virtual_stages` chunks, dealt to the stages in turn. In a tick,
every stage runs one chunk backward and one forward. Microbatches enter in rounds of one for each
stage, and each stage does the work before and after the layers for one of them.
"""

import dataclasses
import functools
import heapq
import itertools
import re
from typing import NamedTuple

import numpy as np

from jshard.utils.errors import ShardingError


class Work(NamedTuple):
    """Arrays `[tick, stage]` for one direction."""

    is_real: np.ndarray  # where it is not, the stage's results are dropped
    microbatch: np.ndarray
    chunk: np.ndarray  # which of the stage's own


class Phase(NamedTuple):
    """A part of a tick, that only some ticks have."""

    kind: str
    ticks: range
    idle: float  # the share of its time in which the busiest stage's results are dropped
    run: int = 1  # how many ticks in a row have it, from each of `ticks`

    def is_due(self, tick: int) -> bool:
        return any(tick - i in self.ticks for i in range(self.run))

    @property
    def name(self) -> str:
        """For its loop's scope, which outlives compilation."""
        when = f"{self.ticks.start},{self.ticks.stop},{self.ticks.step},{self.run}"
        return f"phase[{self.kind},{when},{self.idle:.6f}]"

    @classmethod
    def named(cls, name: str) -> "Phase | None":
        if not (found := re.search(r"phase\[(\w+),([\d,]+),([\d.]+)\]/while$", name)):
            return None
        *ticks, run = map(int, found[2].split(","))
        return cls(found[1], range(*ticks), float(found[3]), run)


@dataclasses.dataclass(frozen=True)
class Schedule:
    stages: int
    virtual_stages: int
    microbatches: int

    @property
    def name(self) -> str:
        return f"pipeline[{self.stages},{self.virtual_stages},{self.microbatches}]"

    @classmethod
    def named(cls, name: str) -> "Schedule | None":
        found = re.search(
            r"pipeline\[(\d+),(\d+),(\d+)\](?:/unhidden\[\w+:\])?/while(?:$|\")", name
        )
        return found and cls(*map(int, found.groups()))

    @property
    def chunks(self) -> int:
        """In all. It is also how many ticks a round takes to enter."""
        return self.stages * self.virtual_stages

    @property
    def rounds(self) -> int:
        return -(-self.microbatches // self.stages)

    @property
    def crossing(self) -> int:
        """The ticks from when a round starts to enter until it has all left."""
        return self.chunks + self.stages

    @property
    def ticks(self) -> int:
        return self.round_ticks(2)[-1] + 1

    def round_ticks(self, crossings: int) -> range:
        """When each round is about to enter (0), has reached the head (1), or is back (2)."""
        first = crossings * self.crossing
        return range(first, first + self.rounds * self.chunks, self.chunks)

    def busy_ticks(self, *, backward: bool) -> range:
        """Those in which any stage has work in that direction."""
        last = self.rounds * self.chunks - self.stages + (self.microbatches - 1) % self.stages
        return range(backward * self.crossing, backward * self.crossing + last + self.stages)

    @property
    def bubble(self) -> float:
        """The share of its layers' time that a stage idles, if all chunks take as long."""
        return 1 - self.microbatches * self.virtual_stages / len(self.busy_ticks(backward=False))

    def work(self, *, backward: bool) -> Work:
        stages = np.arange(self.stages)
        delays = self.crossing + stages[::-1] if backward else stages
        index = np.arange(self.ticks)[:, None] - delays
        microbatch = index // self.chunks * self.stages + index % self.stages
        chunk = index % self.chunks // self.stages
        is_real = (index >= 0) & (microbatch < self.microbatches)
        return Work(is_real, microbatch, self.virtual_stages - 1 - chunk if backward else chunk)

    @property
    def buffers(self) -> int:
        """How many chunks' activations a stage keeps. More than one round all take the same."""
        in_flight = self.chunks + 2 * self.stages - 1
        return in_flight if self.rounds > 1 else self.microbatches * self.virtual_stages + 1

    @functools.cached_property
    def buffer_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Which buffer each forward pass writes, and each backward pass reads: `[tick, stage]`."""
        forward, backward = self.work(backward=False), self.work(backward=True)
        written, read = np.zeros((2, self.ticks, self.stages), np.int32)
        for stage in range(self.stages):
            free, held = list(range(self.buffers)), dict[tuple[int, int], int]()
            for at in zip(range(self.ticks), itertools.repeat(stage)):
                if backward.is_real[at]:
                    read[at] = held.pop((backward.microbatch[at], backward.chunk[at]))
                    heapq.heappush(free, int(read[at]))
                if forward.is_real[at]:
                    written[at] = heapq.heappop(free)
                    held[forward.microbatch[at], forward.chunk[at]] = int(written[at])
                else:
                    written[at] = free[0]
        return written, read

    def layers_by_chunk(self, layers: int) -> list[range]:
        """Chunk `k` is on stage `k % stages`, so the stages differ by at most one layer."""
        if layers < self.chunks:
            virtual = f" x {self.virtual_stages} virtual stages" if self.virtual_stages > 1 else ""
            raise ShardingError(
                f"{self.stages} stages{virtual} need at least {self.chunks} layers, and the model "
                f"has {layers}. Use fewer, and give the other devices to data."
            )
        size, spare = divmod(layers, self.chunks)
        starts = [k * size + min(k, spare) for k in range(self.chunks + 1)]
        return [range(*pair) for pair in itertools.pairwise(starts)]
