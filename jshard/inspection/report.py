"""The Report that `inspect` returns."""

import dataclasses
from typing import Any

from jshard.inspection.findings import Finding


@dataclasses.dataclass(frozen=True)
class Collective:
    """Collectives that are alike, such as one weight's gather in every layer."""

    kind: str
    dtype: str
    bytes: int  # of the whole arrays, in one call
    arrays: int  # more than one is a bucket, named after one of them
    axes: tuple[str, ...] | None
    origin: str  # a parameter, or a source line
    count: int  # in a step, loops included
    received_bytes: int  # by one device, in a step
    ms: float | None  # predicted, in a step
    exposed_ms: float | None


@dataclasses.dataclass(frozen=True)
class Span:
    stream: str
    kind: str
    name: str
    start_ms: float
    ms: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Memory and collectives are read from the compiled step. Every time is predicted.

    The times are None where there is no profile of the device, as for a CPU.
    """

    device: str
    mesh: dict[str, int]
    jax_version: str
    memory: dict[str, int]
    device_bytes: int | None
    collectives: tuple[Collective, ...]
    step_ms: float | None
    exposed_ms: float | None
    compute_ms: dict[str, float] | None  # by kind of kernel
    findings: tuple[Finding, ...]
    not_understood: tuple[str, ...]
    notes: tuple[str, ...]
    timeline: tuple[Span, ...]
    hlo: str

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool | None:
        return None if self.device_bytes is None else self.peak_bytes <= self.device_bytes

    def received_bytes(self, kind: str) -> int:
        """What one device receives in a step through collectives of `kind`, like "all-gather"."""
        return sum(c.received_bytes for c in self.collectives if c.kind == kind)

    def to_dict(self) -> dict[str, Any]:
        """All but the timeline and the HLO, for JSON."""
        fields = dataclasses.asdict(dataclasses.replace(self, timeline=()))
        del fields["timeline"], fields["hlo"]
        basis = {"memory": "compiled", "collectives": "compiled", "times": "predicted"}
        return {"basis": basis, "peak_bytes": self.peak_bytes, "fits": self.fits, **fields}

    def to_trace(self) -> dict[str, Any]:
        """The timeline in the Trace Event format. Perfetto opens it, saved as JSON."""
        streams = ["compute", "waiting", "collectives"]
        process = {"name": f"Predicted, not measured: one {self.device}"}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": process}
        ]
        events += [
            {
                "ph": "M",
                "name": "thread_name",
                "pid": 1,
                "tid": i,
                "args": {"name": f"{x} (predicted)"},
            }
            for i, x in enumerate(streams, start=1)
        ]
        for span in self.timeline:
            # Whole nanoseconds, so that rounding cannot make neighbours overlap.
            start, end = round(span.start_ms * 1e6), round((span.start_ms + span.ms) * 1e6)
            place = {"pid": 1, "tid": streams.index(span.stream) + 1}
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"ph": "X", "name": span.name, "cat": span.kind, **place, **times})
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def __repr__(self) -> str:
        from jshard.inspection.report_text import format_report

        return format_report(self)
