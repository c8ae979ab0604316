"""The Report that `inspect` returns, and the ways to show it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jshard.inspection.page import format_page
from jshard.inspection.records import ReportData
from jshard.inspection.replay import STREAMS
from jshard.inspection.report_text import format_report


@dataclasses.dataclass(frozen=True, repr=False)
class Report(ReportData):
    """Memory and collectives are read from the compiled step. Every time is predicted.

    The times are None where there is no profile of the device, as for a CPU.
    """

    def to_dict(self) -> dict[str, Any]:
        """All but the timeline, the memory's curve and the HLO, for JSON."""
        fields = dataclasses.asdict(dataclasses.replace(self, timeline=()))
        del fields["timeline"], fields["memory_curve"], fields["hlo"]
        basis = {"memory": "compiled", "collectives": "compiled", "times": "predicted"}
        return {"basis": basis, "peak_bytes": self.peak_bytes, "fits": self.fits, **fields}

    def to_trace(self) -> dict[str, Any]:
        """The timeline in the Trace Event format. Perfetto opens it, saved as JSON."""
        streams = [
            x for i, x in enumerate(STREAMS) if i < 3 or any(s.stream == x for s in self.timeline)
        ]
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

    def to_html(
        self,
        title: str = "A step",
        lines: Sequence[str] = (),
        layouts: Sequence[Sequence[str]] = (),
    ) -> str:
        """One page that needs no network. `lines` go under its title, and `layouts` is a table."""
        return format_page(self, title, lines, layouts)

    def __repr__(self) -> str:
        return format_report(self)
