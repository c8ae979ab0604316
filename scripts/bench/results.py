"""What follows from the rows' times and losses, and the table that shows them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jshard.models.finetuning.job import Job
from jshard.scripts.bench.case import Row
from jshard.scripts.bench.timing import NEW_TOKENS
from jshard.utils.text import format_bytes, format_table, printable

MFU_CONVENTION = (
    "MFU is (6 N + 12 x layers x width x seq) x tokens/s over the dense bfloat16 peak. N leaves "
    "out the input embedding, and causal attention counts in full."
)
_LOSS_WINDOW = 20


def with_rates(row: Row, peak_flops: float | None) -> Row:
    """`peak_flops` is one device's."""
    if row.step_ms is None or row.status != "ok":
        return row
    job, steps_per_s = row.case.outline(), 1e3 / row.step_ms
    if row.prefill_ms:
        weights, cache = (size * steps_per_s / row.case.devices for size in _bytes_a_token(job))
        rates: Any = {"weight_bytes_per_s": weights, "read_bytes_per_s": weights + cache}
        return dataclasses.replace(row, tokens_per_s=job.batch * steps_per_s, **rates)
    rate, mfu = job.batch * job.seq * steps_per_s, None
    if peak_flops and job.plan.compute_dtype.itemsize == 2 and row.case.contender != "forward":
        mfu = rate * job.flops_per_token / (peak_flops * row.case.devices)
    return dataclasses.replace(row, tokens_per_s=rate, mfu=mfu)


def _bytes_a_token(job: Job) -> tuple[float, float]:
    """What a step of decoding must read: the weights but for lookups, and the cache's live part."""
    config: Any = job.config
    lookups = ("positions/",) if config.tied else ("positions/", "embed/")
    weights = sum(math.prod(p.shape) for p in job.plan.placements if not p.path.startswith(lookups))
    slot = 2 * config.layers * getattr(config, "kv_heads", config.heads) * config.head_dim
    itemsize = job.plan.compute_dtype.itemsize
    return weights * itemsize, job.batch * (job.seq + NEW_TOKENS / 2) * slot * itemsize


def compared(rows: Sequence[Row]) -> list[Row]:
    """Each row against the fastest baseline of its part. If one of those failed, against none."""

    def compare(row: Row) -> Row:
        part = [x for x in rows if x.case.part == row.case.part]
        if row.weight_bytes_per_s:
            best_copy = max(x.copy_bytes_per_s or 0 for x in part)
            row = dataclasses.replace(row, copy_share=row.weight_bytes_per_s / best_copy)
        baselines = [x for x in part if x.case.is_baseline]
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
    "prefill, ms": _shown("prefill_ms", "{:.1f}"),
    "read, GB/s": _shown("read_bytes_per_s", lambda rate: f"{rate / 1e9:,.1f}"),
    "weights / copy": _shown("copy_share", "{:.0%}"),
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
