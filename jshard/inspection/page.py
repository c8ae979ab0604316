"""A Report as one page of HTML and SVG, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from jshard.inspection.records import ReportData
from jshard.inspection.replay import STREAMS
from jshard.inspection.report_text import busy_shares, grouped_holders
from jshard.utils.text import format_bytes, printable

_COLORS = {
    **dict.fromkeys(("weights", "compute"), "#4477aa"),
    **dict.fromkeys(("gathered weights", "collectives", "network"), "#228833"),
    "optimizer state": "#88bbdd",
    "activations": "#ee7733",
    "gradients": "#aa3377",
    "waiting": "#cc3311",
}
_SLICES, _MOST_DEVICES, _MOST_ROWS = 450, 256, 12


def format_page(
    report: ReportData, title: str, lines: Sequence[str], layouts: Sequence[Sequence[str]]
) -> str:
    """`lines` go under the title, and `layouts` is a table whose first row is its heading."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_shown, trim_blocks=True
    )
    environment.filters["bytes"] = format_bytes
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        report=report,
        title=title,
        lines=lines,
        layouts=layouts,
        devices=math.prod(report.mesh.values()),
        mesh=_mesh(report.mesh),
        memory=_memory(report),
        holders=grouped_holders(report.holders)[:_MOST_ROWS],
        streams=_streams(report),
        slices=_SLICES,
        collectives=sorted(report.collectives, key=lambda x: -(x.exposed_ms or 0))[:_MOST_ROWS],
    )


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _mesh(sizes: dict[str, int]) -> list[dict[str, Any]]:
    """For each axis, which of the first devices talk with device 0 along it."""
    count, rows = min(math.prod(sizes.values()), _MOST_DEVICES), []
    for i, (name, size) in enumerate(sizes.items()):
        stride = math.prod(list(sizes.values())[i + 1 :])
        if size > 1 or len(sizes) == 1:
            group = [x % stride == 0 and x < size * stride for x in range(count)]
            rows.append({"name": name, "size": size, "group": group})
    return rows


def _memory(report: ReportData) -> dict[str, Any]:
    """Bands that lie on each other, in a box of 1 by 1 whose top is 0."""
    device = report.device_bytes if (report.device_bytes or 0) < 2 * report.peak_bytes else None
    curve, top = report.memory_curve, 1.04 * max(report.peak_bytes, device or 0, 1)
    places = [0, *(curve.places if curve else ()), 1]
    bands = {
        kind.replace("_", " "): np.full(len(places), size)
        for kind, size in report.memory.items()
        if size > top / 1000 and not (curve and kind == "temporaries")
    }
    bands |= {kind: np.pad(x, 1, "edge") for kind, x in (curve.bytes if curve else {}).items()}
    found, below = [], np.zeros(len(places))
    for name, sizes in bands.items():
        edge = [
            *zip(places, below + sizes, strict=True),
            *zip(places[::-1], below[::-1], strict=True),
        ]
        points = " ".join(f"{x:.4f},{1 - y / top:.4f}" for x, y in edge)
        color = _COLORS.get(name, "#bbbbbb")
        found.append({"name": name, "color": color, "points": points, "most": int(sizes.max())})
        below = below + sizes
    levels = {"allocated": report.peak_bytes, "the device": device}
    return {"bands": found, "levels": [(k, x, 1 - x / top) for k, x in levels.items() if x]}


def _streams(report: ReportData) -> list[dict[str, Any]]:
    found = []
    for i, stream in enumerate(STREAMS):
        spans = [span for span in report.timeline if span.stream == stream]
        if report.step_ms and (spans or i < 3):
            shares = busy_shares(spans, report.step_ms, _SLICES).clip(0, 1)
            path = "".join(f"M{x} 1v-{y:.3f}h1V1z" for x, y in enumerate(shares) if y > 1e-3)
            color = _COLORS.get(stream, "#888888")
            found.append(
                {"name": stream, "path": path, "color": color, "ms": sum(x.ms for x in spans)}
            )
    return found
