"""A Report for the terminal."""

import collections
import math
import string
import textwrap
from collections.abc import Sequence

import numpy as np

from jshard.inspection.compiled.collectives import KINDS
from jshard.inspection.records import Holder, ReportData, Span
from jshard.inspection.replay import STREAMS
from jshard.sharding.mesh import describe_sizes
from jshard.sharding.pipeline_schedule import Schedule
from jshard.sharding.prediction import describe_range
from jshard.utils.text import format_bytes, format_table, printable

_COLUMNS = 80
_BARS = " ▁▂▃▄▅▆▇█"
_MOST_ROWS = 24
_MOST_PLACES = 4
_MOST_HOLDERS = 8

_MOST_STAGES = 16


def format_report(report: ReportData) -> str:
    devices = f"{math.prod(report.mesh.values())} x {report.device}"
    sections = [
        printable(f"{devices}, {describe_sizes(report.mesh)}, jax {report.jax_version}"),
        _memory(report),
        _holders(report),
        _collectives(report),
        _time(report),
        _pipeline(report),
        _findings(report),
        _list("Not understood, so the step may take longer than predicted", report.not_understood),
        _list("Notes", report.notes),
    ]
    return "\n\n".join(filter(None, sections))


def _section(title: str, body: str) -> str:
    return f"{title}\n{textwrap.indent(body, '  ')}"


def _list(title: str, lines: Sequence[str]) -> str:
    return _section(title, "\n".join(map(printable, lines))) if lines else ""


def _memory(report: ReportData) -> str:
    title = f"Will it fit (compiled): {format_bytes(report.peak_bytes)} on each device"
    if report.device_bytes:
        title += f", of {format_bytes(report.device_bytes)}. {'Yes' if report.fits else 'No'}."
    rows = [[kind.replace("_", " "), format_bytes(size)] for kind, size in report.memory.items()]
    if report.host_bytes:
        rows.append(["and in host memory", format_bytes(report.host_bytes)])
    return _section(title, format_table(rows, right={1}))


def grouped_holders(holders: Sequence[Holder]) -> list[tuple[str, str, str, int]]:
    """Each kind and origin with its layers in words, and its bytes, the largest first."""
    groups = collections.defaultdict(list)
    for holder in holders:
        groups[holder.kind, holder.origin].append(holder)
    rows = []
    for key, own in groups.items():
        layers = sorted({x.layer for x in own if x.layer is not None})
        words = ", ".join(map(str, layers))
        if len(layers) > 3:
            some = "" if len(layers) > layers[-1] - layers[0] else f"{len(layers)} of "
            words = f"{some}{layers[0]} to {layers[-1]}"
        rows.append((*key, words, sum(x.bytes for x in own)))
    return sorted(rows, key=lambda row: -row[3])


def _holders(report: ReportData) -> str:
    if not report.holders:
        return ""
    kinds = collections.Counter[str]()
    for holder in report.holders:
        kinds[holder.kind] += holder.bytes
    totals = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in kinds.most_common())
    largest = [row for row in grouped_holders(report.holders) if row[1]][:_MOST_HOLDERS]
    rows = [[format_bytes(size), *names] for *names, size in largest]
    table = format_table([["size", "kind", "made at", "layers"], *rows], right={0})
    return _section("What the temporaries hold at their peak (compiled)", f"{totals}\n{table}")


def _collectives(report: ReportData) -> str:
    if not report.collectives:
        return "What travels (compiled): nothing."
    rows = [["kind", "dtype", "size", "axes", "count", "received", "exposed*", "cause"]]
    for c in report.collectives[:_MOST_ROWS]:
        rows.append(
            [
                c.kind,
                c.dtype,
                format_bytes(c.bytes),
                "?" if c.axes is None else "+".join(c.axes),
                str(c.count),
                format_bytes(c.received_bytes),
                "" if c.exposed_ms is None else f"{c.exposed_ms:.2f} ms",
                c.origin + f" and {c.arrays - 1} more" * (c.arrays > 1),
            ]
        )
    lines = [format_table(rows, right={2, 4, 5, 6})]
    if (hidden := len(report.collectives) - _MOST_ROWS) > 0:
        lines.append(f"... and {hidden} smaller rows, which the JSON form has")
    totals = [f"{k} {format_bytes(n)}" for k in KINDS if (n := report.received_bytes(k))]
    lines += [f"A device receives in a step: {', '.join(totals)}", "* predicted"]
    return _section("What travels (compiled)", "\n".join(lines))


def _time(report: ReportData) -> str:
    if not report.step_ms or report.exposed_ms is None or report.compute_ms is None:
        return ""
    title = (
        f"What waits (predicted): {report.exposed_ms:.1f} ms exposed in a step of "
        f"{report.step_ms:.1f} ms ({report.exposed_ms / report.step_ms:.2%})"
    )
    used = {"compute", "collectives", "waiting", *(span.stream for span in report.timeline)}
    lines = [
        f"{stream:<12}|{_bars([s for s in report.timeline if s.stream == stream], report.step_ms)}|"
        for stream in sorted(used, key=lambda x: (x == "waiting", STREAMS.index(x)))
    ]
    kernels = ", ".join(f"{kind} {ms:.1f} ms" for kind, ms in report.compute_ms.items())
    lines.append(f"compute is {kernels}")
    if report.kernel_launches is not None:
        lines.append(
            f"{report.kernel_launches:,} kernels and {report.host_synchronizations:,} host "
            f"synchronizations (compiled) leave the GPU idle for {report.launch_ms:.1f} ms"
        )
    if sustained := report.sustained_step_ms:
        lines.append(f"Expect {describe_range(sustained)} in a long run.")
    else:
        lines.append("The step's time is unknown, and these figures are only a lower bound.")
    return _section(title, "\n".join(lines))


def _pipeline(report: ReportData) -> str:
    if not report.step_ms or not report.bubble_ms or not (schedule := Schedule.named(report.hlo)):
        return ""
    title = (
        f"What idles (predicted): the busiest stage, for {report.bubble_ms:.1f} ms "
        f"({report.bubble_ms / report.step_ms:.1%})"
    )
    return _section(title, draw_schedule(schedule, _COLUMNS))


def busy_shares(spans: Sequence[Span], step_ms: float, count: int) -> np.ndarray:
    """How busy a stream is in each of `count` slices of the step."""
    times = [0, *(t for span in spans for t in (span.start_ms, span.start_ms + span.ms))]
    busy = np.cumsum([0, *(ms for span in spans for ms in (0, span.ms))])
    edges = np.linspace(0, step_ms, count + 1)
    return np.diff(np.interp(edges, times, busy)) / (step_ms / count)


def _bars(spans: Sequence[Span], step_ms: float) -> str:
    """Any use at all shows."""
    shares = busy_shares(spans, step_ms, _COLUMNS)
    return "".join(_BARS[min(8, math.ceil(round(share * 8, 6)))] for share in shares)


def _findings(report: ReportData) -> str:
    if not report.findings:
        return "What is wrong: nothing found."
    parts = []
    for finding in report.findings:
        lines = list(finding.places[:_MOST_PLACES])
        if (hidden := len(finding.places) - _MOST_PLACES) > 0:
            lines.append(f"... and {hidden} more")
        fix = textwrap.wrap(f"Fix: {finding.fix}", 94)
        parts.append(_list(f"{finding.code}: {finding.problem}", lines + fix))
    return _section("What is wrong", "\n".join(parts))


def draw_schedule(schedule: Schedule, columns: int) -> str:
    """A long schedule is drawn without its middle, in which every stage is busy."""
    passes = (
        (schedule.work(backward=True), string.ascii_lowercase),
        (schedule.work(backward=False), string.ascii_uppercase),
    )
    lines = []
    for stage in range(min(schedule.stages, _MOST_STAGES)):
        row = "".join(
            letters[work.microbatch[tick, stage] % 26] if work.is_real[tick, stage] else "."
            for tick in range(schedule.ticks)
            for work, letters in passes
            if work.is_real[tick].any()
        )
        if len(row) > columns:
            row = f"{row[: columns // 2 - 1]} ~ {row[2 - columns // 2 :]}"
        lines.append(f"{f'stage {stage}':<12}|{row}|")
    return "\n".join(
        [*lines, "A is a microbatch's forward pass, a its backward pass, and . is idle."]
    )
