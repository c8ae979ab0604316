"""When each collective starts and ends, among kernels whose order is fixed.

The runtime has one stream for collectives. It serves the one that is needed soonest. An activation
leaves as soon as it exists, and so does a gradient. A weight leaves as late as it can, for memory.
XLA never has two collectives over one axis in flight together, and it may delay the first of two
others until the second starts. So collectives that overlap each other start together here.
"""

import bisect
import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from jshard.ir.program import Op
from jshard.passes.scheduling.graph import Graph, role_of

# The most weights that are gathered ahead of their use.
WEIGHTS_AHEAD = 6
# How many kernels a gradient may stay whole for, before compute waits for its sum.
_GRADIENT_PATIENCE = 8
_QUEUE_READ = 32


class Event(NamedTuple):
    is_start: bool
    op: Op


class Timing:
    """Without `overlap`, nothing runs beside a collective.

    With `may_idle`, the stream is left idle for a collective that is about to be urgent. A kernel
    in `pauses` waits for the collectives in flight to end, so that another can start beside it.
    A collective in `hurried` is taken to be needed so many kernels sooner than it is.
    """

    def __init__(
        self,
        graph: Graph,
        kernels: list[Op],
        *,
        overlap: bool = True,
        may_idle: bool = True,
        pauses: frozenset[Op] = frozenset(),
        hurried: Mapping[Op, int] = MappingProxyType({}),
    ) -> None:
        self.graph, self.kernels, self.hurried = graph, kernels, hurried
        self._overlap, self.may_idle, self.pauses = overlap, may_idle, pauses
        self._elapsed = [0.0, *itertools.accumulate(graph.seconds[op] for op in kernels)]
        # For each collective, the first kernel that it may run beside, and the first that needs it.
        self._earliest, self._deadlines = self._windows()
        self._queue = sorted(graph.collectives, key=self._priority)
        self._in_flight: dict[Op, float] = {}
        self._ended: set[Op] = set()
        self._gathered: list[Op] = []
        self._position = 0
        self.seconds = 0.0
        self._busy_until = 0.0
        self.events: list[Event] = []
        for kernel in kernels:
            self._wait()
            self._run(kernel)
        self._wait()

    def _windows(self) -> tuple[dict[Op, int], dict[Op, int]]:
        graph, count = self.graph, len(self.kernels)
        deadlines = {op: i for i, op in enumerate(self.kernels)}
        earliest = {op: i + 1 for op, i in deadlines.items()}
        for op in graph.collectives:
            earliest[op] = max(map(earliest.__getitem__, graph.needs[op]), default=0)
        for op in reversed(graph.collectives):
            patience = _GRADIENT_PATIENCE * self._overlap if role_of(op) == "gradient" else count
            users = map(deadlines.__getitem__, graph.users[op])
            deadline = min(count, earliest[op] + patience, *users)
            deadlines[op] = max(earliest[op], deadline - self.hurried.get(op, 0))
        return earliest, deadlines

    def _priority(self, op: Op) -> tuple[int, float]:
        """The next layer's longest weight leaves first, since the last may find no kernel."""
        deadline = self._deadlines[op]
        is_next = deadline == len(self.kernels) and role_of(op) == "weight"
        return deadline, -self.graph.seconds[op] * is_next

    def _wait(self) -> None:
        """Send, and wait for, all that the next kernel needs."""
        while any(map(self._is_late, [*self._queue[:1], *self._in_flight])):
            late = itertools.takewhile(self._is_late, self._queue)
            for op in list(late):
                if self._ready([op]) and self._free <= self.seconds:
                    self._send(op)
            self._advance(min(self._in_flight.values()))

    def _run(self, kernel: Op) -> None:
        seconds = self.graph.seconds[kernel]
        is_alone = kernel in self.graph.use_the_stream
        if (is_alone or kernel in self.pauses) and self._in_flight:
            self._advance(max(self._in_flight.values()))
        end = self.seconds + seconds
        self._gathered = [op for op in self._gathered if not self._is_late(op)]
        while self._overlap and not is_alone and (op := self._next(end)):
            self._send(op)
        self.events += Event(True, kernel), Event(False, kernel)
        self._ended.add(kernel)
        self._position += 1
        self._advance(end)

    def _next(self, end: float) -> Op | None:
        """What to send beside the next kernel, which runs until `end`."""
        queue, may_gather = self._queue[:_QUEUE_READ], len(self._gathered) < WEIGHTS_AHEAD
        leaving = self._ready(queue) if self._free <= end else []
        has_weight = any(role_of(queue[i]) == "weight" for i in leaving)
        is_due = has_weight and may_gather and self._is_a_weight_due(queue)
        for i in leaving:
            op, first = queue[i], leaving[0]
            if role_of(op) == "weight" and not is_due:
                continue
            if not self._delays(op, queue[:i]):
                return op
            if may_gather and first < i and not self._must_wait(queue, first):
                return queue[first]
            if not self.may_idle:
                return op
        return None

    def _must_wait(self, queue: list[Op], i: int) -> bool:
        return self.may_idle and self._delays(queue[i], queue[:i])

    def _is_a_weight_due(self, queue: list[Op]) -> bool:
        """Whether something would be late, if no further weight left beside the next kernel."""
        time, weights = max(self._time_of(self._position + 1), self._busy_until), 0
        for op in queue:
            ready = self._time_of(self._earliest[op])
            # What finds the stream free is late in any case.
            is_held_up = role_of(op) == "weight" or time > ready
            time = max(time, ready)
            if role_of(op) == "weight":
                time, weights = self._next_departure(time), weights + 1
            time += self.graph.seconds[op]
            if weights and is_held_up and time > self._time_of(self._deadlines[op]):
                return True
            if weights == WEIGHTS_AHEAD:
                break
        return False

    def _delays(self, op: Op, sooner: list[Op]) -> bool:
        """Whether sending `op` now would make compute wait for one that is needed sooner."""
        without = self._free
        after = without + self.graph.seconds[op]
        for other in sooner:
            ready, seconds = self._time_of(self._earliest[other]), self.graph.seconds[other]
            without, after = max(without, ready) + seconds, max(after, ready) + seconds
            if after > max(without, self._time_of(self._deadlines[other])):
                return True
        return False

    def _time_of(self, position: int) -> float:
        """When that kernel starts, if nothing more is waited for."""
        return self.seconds + self._elapsed[position] - self._elapsed[self._position]

    def _next_departure(self, time: float) -> float:
        """A collective leaves only as a kernel starts, or once they have all ended."""
        positions = range(self._position, len(self.kernels))
        position = self._position + bisect.bisect_left(positions, time, key=self._time_of)
        return max(time, self._time_of(position))

    @property
    def _free(self) -> float:
        """When a collective that is sent now would start."""
        return max(self.seconds, self._busy_until)

    def _is_late(self, op: Op) -> bool:
        return self._deadlines[op] <= self._position

    def _ready(self, ops: list[Op]) -> list[int]:
        """The places of those that could start now, if the stream were free."""
        if self._in_flight and not self.events[-1].is_start:
            return []
        axes, needs, ended = self.graph.axes, self.graph.needs, self._ended
        busy = {axis for other in self._in_flight for axis in axes[other]}
        return [i for i, op in enumerate(ops) if needs[op] <= ended and busy.isdisjoint(axes[op])]

    def _send(self, op: Op) -> None:
        self._queue.remove(op)
        self._in_flight[op] = self._busy_until = self._free + self.graph.seconds[op]
        if role_of(op) == "weight":
            self._gathered.append(op)
        self.events.append(Event(True, op))

    def _advance(self, time: float) -> None:
        self.seconds = time
        for op in [op for op, end in self._in_flight.items() if end <= time]:
            del self._in_flight[op]
            self._ended.add(op)
            self.events.append(Event(False, op))
