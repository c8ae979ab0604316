"""Walk the compiler's schedule on one compute stream and one collective stream."""

import collections
import dataclasses
from collections.abc import Mapping

from jshard.hardware.gpu import Hardware
from jshard.inspection.collectives import Transfer, kind_of, read_transfer
from jshard.inspection.hlo import Computation, Instruction, Module
from jshard.inspection.kernels import FREE, Kernel, read_kernel

# Past this many events, a loop's later iterations are taken to repeat the one before.
_MAX_EVENTS = 200_000


@dataclasses.dataclass(frozen=True)
class Event:
    stream: str  # "compute", "collectives" or "waiting"
    kind: str
    start: float
    seconds: float
    instruction: Instruction


class Replay:
    """The streams do not slow each other here, as they do on a GPU, so it is optimistic."""

    def __init__(self, module: Module, mesh: Mapping[str, int], hardware: Hardware) -> None:
        self.module, self._mesh, self._hardware = module, mesh, hardware
        self.events: list[Event] = []
        self.kernels: dict[Instruction, Kernel] = {}
        self.transfers: dict[Instruction, Transfer] = {}
        self.counts: dict[Instruction, float] = collections.defaultdict(int)
        self.waits: dict[Instruction, float] = collections.defaultdict(float)
        self.loops: dict[Instruction, None] = {}
        self.assumed: dict[Instruction, str] = {}  # what was not understood, and what was assumed
        self.now = self._collectives_free = 0.0
        self._in_flight: dict[Instruction, tuple[Instruction, float]] = {}
        self._run(module.entry, 1)

    def _run(self, computation: Computation, repeats: float) -> None:
        """`repeats` is how many runs this one stands for in the totals."""
        for x in computation.instructions:
            if x.opcode in FREE or x.opcode.endswith("-update"):
                continue
            if x.opcode.endswith("-done"):
                self._finish(_start_of(x), repeats)
            elif collective := self._collective_in(x):
                self._send(x, collective, repeats)
            elif x.opcode == "while":
                self._loop(x, repeats)
            elif x.opcode in ("call", "async-start", "fusion-start", "conditional"):
                self._call(x, repeats)
            else:
                self._compute(x, repeats)

    def _collective_in(self, x: Instruction) -> Instruction | None:
        if kind_of(x):
            return x
        if x.opcode not in ("async-start", "fusion", "fusion-start"):
            return None
        inside = (y for called in self.module.called(x) for y in called.instructions)
        return next(filter(None, map(self._collective_in, inside)), None)

    def _send(self, start: Instruction, collective: Instruction, repeats: float) -> None:
        if collective not in self.transfers:
            self.transfers[collective] = read_transfer(collective, self._mesh, self._hardware)
            if self.transfers[collective].axes is None:
                self.assumed[collective] = "its groups are unread; priced as one of all devices"
        transfer = self.transfers[collective]
        self.counts[collective] += repeats
        begin = max(self.now, self._collectives_free)
        self._collectives_free = begin + transfer.seconds
        self.events.append(Event("collectives", transfer.kind, begin, transfer.seconds, collective))
        self._in_flight[start] = collective, self._collectives_free
        if not start.opcode.endswith("-start") or start.find(r'"is_sync":\s*(true)'):
            self._finish(start, repeats)

    def _finish(self, start: Instruction, repeats: float) -> None:
        collective, end = self._in_flight.pop(start, (start, 0))
        if end > self.now:
            kind = self.transfers[collective].kind
            self.events.append(Event("waiting", kind, self.now, end - self.now, collective))
            self.waits[collective] += (end - self.now) * repeats
            self.now = end

    def _compute(self, x: Instruction, repeats: float) -> None:
        if x not in self.kernels:
            kernel = self.kernels[x] = read_kernel(self.module, x, self._hardware)
            if kernel.kind == "unknown":
                self.assumed[kernel.hero or x] = "priced by its bytes alone"
        kernel = self.kernels[x]
        self.counts[x] += repeats
        self.events.append(Event("compute", kernel.kind, self.now, kernel.seconds, x))
        self.now += kernel.seconds

    def _loop(self, x: Instruction, repeats: float) -> None:
        self.loops[x] = None
        [body], left = self.module.called(x), x.trip_count
        if left is None and (usual := x.find(r'iterations\[([\d.]+)\]\)*/while"')):
            return self._average_loop(x, body, float(usual), repeats)
        if left is None:
            self.assumed[x], left = "its trip count is unknown; counted once", 1
        while left:
            iterations = left if len(self.events) > _MAX_EVENTS else 1
            began = self.now
            self._run(body, repeats * iterations)
            if skipped := (self.now - began) * (iterations - 1):
                self.events.append(Event("compute", "other", self.now, skipped, x))
                self.now += skipped
            left -= iterations

    def _average_loop(
        self, x: Instruction, body: Computation, count: float, repeats: float
    ) -> None:
        """A loop of attention's, whose name says how often it runs on average."""
        began, events = self.now, len(self.events)
        if count:
            self._run(body, repeats * count)
            seconds = (self.now - began) * count
            self.events[events:] = [Event("compute", "attention", began, seconds, x)]
            self.now = began + seconds

    def _call(self, x: Instruction, repeats: float) -> None:
        if x.opcode == "fusion-start":
            return self._compute(dataclasses.replace(x, opcode="fusion"), repeats)
        if x.opcode == "conditional":
            self.assumed[x] = "its branch is unknown; the one with the most bytes is counted"
        branch = max(self.module.called(x), key=lambda c: sum(y.bytes for y in c.instructions))
        return self._run(branch, repeats)


def _start_of(done: Instruction) -> Instruction:
    start = done.operands[0]
    return _start_of(start) if start.opcode.endswith("-update") else start
