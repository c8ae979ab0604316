"""What follows from the rows' times and losses, and the table that shows them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jshard.scripts.bench.case import Row
from jshard.text import format_bytes, format_table, printable

MFU_CONVENTION = (
    "MFU is (6 N + 12 x layers x width x seq) x tokens/s over the dense bfloat16 peak. N leaves "
    "out the input embedding, and causal attention counts in full."
)
_LOSS_WINDOW = 20


def with_rates(row: Row, peak_flops: float | None) -> Row:
    """`peak_flops` is one device's."""
    if row.step_ms is None or row.status != "ok" or row.tokens_per_s:
        return row
    job = row.case.outline()
    rate = job.batch * job.seq / row.step_ms * 1e3
    is_half = job.plan.compute_dtype.itemsize == 2
    peak = peak_flops * row.case.devices if peak_flops and is_half else None
    return dataclasses.replace(
        row, tokens_per_s=rate, mfu=peak and rate * job.flops_per_token / peak
    )


def compared(rows: Sequence[Row]) -> list[Row]:
    """Each row against the fastest baseline of its part. If one of those failed, against none."""

    def compare(row: Row) -> Row:
        baselines = [x for x in rows if x.case.part == row.case.part and x.case.is_baseline]
        if not baselines or not all(x.tokens_per_s for x in [row, *baselines]):
            return row
        best: Any = max(baselines, key=lambda x: x.tokens_per_s or 0)
        gap = None if row is best else loss_gap(row.losses, best.losses)
        return dataclasses.replace(row, speedup=row.tokens_per_s / best.tokens_per_s, loss_gap=gap)

    return [compare(row) for row in rows]


def loss_gap(losses: Sequence[Any] | None, reference: Sequence[Any] | None) -> float | None:
    """The largest relative difference between two curves, each averaged over 20 steps."""
    if not losses or not reference or None in [*losses, *reference]:
        return None
    window = np.ones(min(_LOSS_WINDOW, len(losses)))
    ours, theirs = (np.convolve(curve, window, "valid") for curve in (losses, reference))
    return float(np.abs(ours / theirs - 1).max())


def _shown(field: str, form: str | Callable[[Any], str]) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        value = getattr(row, field)
        return "" if value is None else form.format(value) if isinstance(form, str) else form(value)

    return cell


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "step, ms": _shown("step_ms", "{:.1f}"),
    "10% to 90%": lambda r: f"{r.step_ms_p10:.1f} to {r.step_ms_p90:.1f}" if r.step_ms_p10 else "",
    "tokens/s": _shown("tokens_per_s", "{:,.0f}"),
    "ratio": _shown("speedup", "{:.2f}x"),
    "MFU": _shown("mfu", "{:.1%}"),
    "memory": _shown("peak_bytes", format_bytes),
    "compile, s": _shown("compile_s", "{:.0f}"),
    "start, s": _shown("start_s", "{:.1f}"),
    "last loss": _shown("losses", lambda x: "not finite" if x[-1] is None else f"{x[-1]:.4f}"),
    "loss gap": _shown("loss_gap", "{:.2%}"),
}


def format_results(title: str, rows: Sequence[Row]) -> str:
    columns = {name: cell for name, cell in _COLUMNS.items() if any(map(cell, rows))}
    cells = [
        [row.case.part, row.case.name, row.status, *(cell(row) for cell in columns.values())]
        for row in rows
    ]
    table = format_table([["part", "contender", "status", *columns], *cells], range(3, 99))
    notes = [f"{row.case.part}, {row.case.name}: {row.error[:500]}" for row in rows if row.error]
    if "ratio" in columns:
        notes.append("A ratio is of tokens/s, to the fastest of its part's baselines.")
    if "MFU" in columns:
        notes.append(MFU_CONVENTION)
    return "\n\n".join([printable(title), table, "\n".join(map(printable, notes))]).rstrip()
