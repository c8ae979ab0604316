"""Walk the compiler's schedule as the runtime will: on its streams, with the host launching."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jshard.hardware import costs
from jshard.hardware.gpu import Hardware
from jshard.hardware.overflow import OverflowLoop
from jshard.inspection.compiled.collectives import Transfer, kind_of, read_transfer
from jshard.inspection.compiled.hlo import Computation, Instruction, Module
from jshard.inspection.compiled.kernels import FREE, Kernel, read_kernel
from jshard.inspection.compiled.thunks import MAIN_STREAM, Dispatch, RuntimePlan
from jshard.ir.tracing import PallasKernel
from jshard.sharding.pipeline_schedule import Phase, Schedule

# Past this many events, a loop's later iterations are taken to repeat the one before.
_MAX_EVENTS = 200_000
STREAMS = ("compute", "waiting", "collectives", "network", "to host", "from host")
# What the runtime does by default, for a collective that is not in its plan.
_ONE_STREAM = Dispatch("communication_stream[0]")

_COPIES = ("copy", "slice", "dynamic-slice", "dynamic-update-slice")
_WRAPPERS = ("async", "fusion")


@dataclasses.dataclass(frozen=True)
class Event:
    stream: str  # one of STREAMS
    kind: str
    start: float
    seconds: float
    instruction: Instruction


class HostCopy(NamedTuple):
    direction: str  # "to host" or "from host"
    bytes: int


class Replay:
    """The streams do not slow each other here, as they do on a GPU, so it is optimistic."""

    def __init__(
        self,
        module: Module,
        mesh: Mapping[str, int],
        hardware: Hardware,
        imbalance: float = 1,
        plan: RuntimePlan | None = None,
        pallas: Sequence[PallasKernel] = (),
    ) -> None:
        self.module, self._mesh, self._hardware = module, mesh, hardware
        self._imbalance, self._plan, self._pallas = imbalance, plan or {}, pallas
        self.events: list[Event] = []
        self.kernels: dict[Instruction, Kernel] = {}
        self.transfers: dict[Instruction, Transfer] = {}
        self.counts: dict[Instruction, float] = collections.defaultdict(int)
        self.waits: dict[Instruction, float] = collections.defaultdict(float)
        self.loops: dict[Instruction, None] = {}
        self.assumed: dict[Instruction, str] = {}  # what was not understood, and what was assumed
        self.unpriced: dict[Instruction, None] = {}  # those that may take any time at all
        self.syncs: dict[Instruction, float] = collections.defaultdict(float)  # with the host
        self.collective_streams: set[str] = set()
        self.host_copies: dict[Instruction, HostCopy | None] = {}
        self.overflows: set[OverflowLoop] = set()
        self.now = self.bubble = self.kernel_count = 0.0
        self.launching = 0.0  # for how long the GPU idles between kernels, or for the host
        self._host = 0.0  # when the host has launched all that came so far
        self._free: dict[str, float] = collections.defaultdict(float)  # links and streams
        self._in_flight: dict[Instruction, tuple[Instruction, str, float]] = {}
        self._tick = 0  # of a pipeline
        self._run(module.entry, 1)

    @property
    def overlapped(self) -> float:
        """For how long collectives run beside kernels."""
        each = self.transfers.items()
        return max(0, sum(self.counts[x] * t.seconds - self.waits.get(x, 0) for x, t in each))

    def _run(self, computation: Computation, repeats: float) -> None:
        """`repeats` is how many runs this one stands for in the totals."""
        for x in computation.instructions:
            if x.opcode in FREE or x.opcode.endswith("-update"):
                continue
            self._launch(x, repeats)
            if x.opcode.endswith("-done"):
                self._finish(_start_of(x), repeats)
            elif collective := self._collective_in(x):
                self._send(x, collective, repeats)
            elif copy := self._host_copy(x):
                seconds = costs.host_copy_seconds(self._hardware, copy.bytes)
                stream = self._plan.get(x.name, Dispatch()).stream
                self._carry(x, x, "copy", (copy.direction,), stream, seconds, repeats)
            elif x.opcode == "while":
                self._loop(x, repeats)
            elif x.opcode in ("call", "async-start", "fusion-start", "conditional"):
                self._call(x, repeats)
            else:
                self._compute(x, repeats)

    def _launch(self, x: Instruction, repeats: float) -> None:
        """The host runs ahead of the GPU, which waits for it only behind short kernels."""
        if dispatch := self._plan.get(x.name):
            self.kernel_count += dispatch.kernels * repeats
            self._host += dispatch.launches * costs.HOST_LAUNCH_SECONDS
            gap = dispatch.kernels * costs.KERNEL_GAP_SECONDS * (dispatch.stream == MAIN_STREAM)
            self._idle_until(max(self.now + gap, self._host), repeats)

    def _decide(self, x: Instruction, repeats: float) -> None:
        """A branch, or the test of a loop of unknown length. The host waits to read the answer."""
        condition = self.module.condition(x)
        for y in condition.instructions if condition else ():
            self._launch(y, repeats)
        if self._plan.get(x.name, Dispatch()).asks_host:
            self.syncs[x] += repeats
            self._host = self.now + costs.HOST_SYNC_SECONDS
            self._idle_until(self._host, repeats)

    def _idle_until(self, time: float, repeats: float) -> None:
        self.launching += (time - self.now) * repeats
        self.now = time

    def _collective_in(self, x: Instruction) -> Instruction | None:
        if kind_of(x):
            return x
        if x.opcode not in ("async-start", "fusion", "fusion-start"):
            return None
        inside = (y for called in self.module.called(x) for y in called.instructions)
        return next(filter(None, map(self._collective_in, inside)), None)

    def _host_copy(self, x: Instruction) -> HostCopy | None:
        if x not in self.host_copies:
            self.host_copies[x] = read_host_copy(self.module, x)
        return self.host_copies[x]

    def _send(self, start: Instruction, collective: Instruction, repeats: float) -> None:
        if collective not in self.transfers:
            self.transfers[collective] = read_transfer(collective, self._mesh, self._hardware)
            if self.transfers[collective].axes is None:
                self.assumed[collective] = "its groups are unread; priced as one of all devices"
        transfer = self.transfers[collective]
        stream = self._plan.get(start.name, _ONE_STREAM).stream
        self.collective_streams.add(stream)
        kind, links, seconds = transfer.kind, transfer.links, transfer.seconds
        self._carry(start, collective, kind, links, stream, seconds, repeats)

    def _carry(
        self,
        start: Instruction,
        x: Instruction,
        kind: str,
        links: Sequence[str],
        stream: str,
        seconds: float,
        repeats: float,
    ) -> None:
        self.counts[x] += repeats
        needed = links if stream == MAIN_STREAM else (*links, stream)
        begin = max(self.now, *(self._free[name] for name in needed))
        self._free.update(dict.fromkeys(needed, begin + seconds))
        row = "collectives" if "host" in links else links[0]
        self.events.append(Event(row, kind, begin, seconds, x))
        self._in_flight[start] = x, kind, begin + seconds
        if not start.opcode.endswith("-start") or start.find(r'"is_sync":\s*(true)'):
            self._finish(start, repeats)

    def _finish(self, start: Instruction, repeats: float) -> None:
        collective, kind, end = self._in_flight.pop(start, (start, "", 0))
        if end > self.now:
            self.events.append(Event("waiting", kind, self.now, end - self.now, collective))
            self.waits[collective] += (end - self.now) * repeats
            self.now = end

    def _compute(self, x: Instruction, repeats: float) -> None:
        if x not in self.kernels:
            kernel = self.kernels[x] = read_kernel(self.module, x, self._hardware, self._pallas)
            if kernel.kind == "unknown":
                self.assumed[kernel.hero or x] = "priced by its bytes alone"
                self.unpriced[kernel.hero or x] = None
        kernel = self.kernels[x]
        self.counts[x] += repeats
        self.events.append(Event("compute", kernel.kind, self.now, kernel.seconds, x))
        self.now += kernel.seconds

    def _loop(self, x: Instruction, repeats: float) -> None:
        self.loops[x] = None
        [body], left = self.module.called(x), x.trip_count
        if left is None:
            self._decide(x, repeats)
        if phase := Phase.named(x.op_name):
            return self._phase(phase, x, body, repeats)
        if schedule := Schedule.named(x.op_name):
            return self._ticks(schedule, x, body, repeats)
        if left is None and (usual := x.find(r'iterations\[([\d.]+)\]\)*/while"')):
            return self._average_loop(x, body, float(usual), repeats)
        if left is None and (most := x.find(r'at_most\[(\d+)\]\)*/while"')):
            left = int(most)
        if left is None and (overflow := OverflowLoop.named(x.op_name)):
            self.overflows.add(overflow)
            left = overflow.rounds(self._imbalance)
        if left is None:
            self.assumed[x], left = "its trip count is unknown; counted once", 1
            self.unpriced[x] = None
        while left:
            iterations = left if len(self.events) > _MAX_EVENTS else 1
            self._repeat(x, body, repeats, iterations)
            left -= iterations

    def _iterate(self, x: Instruction, body: Computation, repeats: float) -> None:
        self._run(body, repeats)
        if x.trip_count is None:
            self._decide(x, repeats)

    def _repeat(self, x: Instruction, body: Computation, repeats: float, iterations: float) -> None:
        began, host_began = self.now, self._host
        self._iterate(x, body, repeats * iterations)
        if skipped := (self.now - began) * (iterations - 1):
            self.events.append(Event("compute", "other", self.now, skipped, x))
            self.now += skipped
            self._host = min(self.now, self._host + (self._host - host_began) * (iterations - 1))

    def _ticks(self, schedule: Schedule, x: Instruction, body: Computation, repeats: float) -> None:
        """The stages run one program in step, so one replay is that of all. Like ticks run once."""
        phases = [phase for y in body.instructions if (phase := Phase.named(y.op_name))]
        alike = collections.defaultdict(list)
        for tick in range(schedule.ticks):
            alike[tuple(phase.is_due(tick) for phase in phases)].append(tick)
        for ticks in alike.values():
            self._tick = ticks[0]
            self._repeat(x, body, repeats, len(ticks))

    def _phase(self, phase: Phase, x: Instruction, body: Computation, repeats: float) -> None:
        if phase.is_due(self._tick):
            began = self.now
            self._iterate(x, body, repeats)
            self.bubble += (self.now - began) * phase.idle * repeats

    def _average_loop(
        self, x: Instruction, body: Computation, count: float, repeats: float
    ) -> None:
        """A loop of attention's, whose name says how often it runs on average."""
        began, events = self.now, len(self.events)
        if count:
            self._repeat(x, body, repeats, count)
            self.events[events:] = [Event("compute", "attention", began, self.now - began, x)]

    def _call(self, x: Instruction, repeats: float) -> None:
        if x.opcode == "fusion-start":
            return self._compute(dataclasses.replace(x, opcode="fusion"), repeats)
        if x.opcode == "conditional":
            self.assumed[x] = "its branch is unknown; the one with the most bytes is counted"
            self._decide(x, repeats)
        branch = max(self.module.called(x), key=lambda c: sum(y.bytes for y in c.instructions))
        return self._run(branch, repeats)


def _start_of(done: Instruction) -> Instruction:
    start = done.operands[0]
    return _start_of(start) if start.opcode.endswith("-update") else start


def read_host_copy(module: Module, x: Instruction) -> HostCopy | None:
    """`x` may start such a copy, or wrap one."""
    opcode = x.opcode.removesuffix("-start")
    read = [array for operand in x.operands for array in operand.arrays]
    if opcode not in (*_COPIES, *_WRAPPERS) or not any(a.is_on_host for a in (*read, *x.arrays)):
        return None
    if opcode == "copy":
        return HostCopy("from host" if read[0].is_on_host else "to host", read[0].bytes)
    if opcode == "dynamic-update-slice":
        return HostCopy("to host", read[1].bytes)
    if opcode in _COPIES:  # A start's result repeats its operands, and then has the slice.
        return HostCopy("from host", x.arrays[len(read) * (opcode != x.opcode)].bytes)
    inside = (y for called in module.called(x) for y in called.instructions)
    return next(filter(None, (read_host_copy(module, y) for y in inside)), None)
