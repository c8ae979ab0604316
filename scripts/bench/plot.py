"""The results as a picture: a panel of bars for each part, and any long run's loss curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jshard.scripts.bench.case import Row

_CURVE_STEPS = 100


def save_plot(title: str, rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # It is slow to import, and no other command needs it.

    parts = {row.case.part: [x for x in rows if x.case.part == row.case.part] for row in rows}
    curves = [row for row in rows if len(row.losses or ()) >= _CURVE_STEPS]
    heights = [0.9 + 0.3 * len(part) for part in parts.values()] + [2.5] * bool(curves)
    figure = Figure((9, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for panel, (name, part) in zip(panels, parts.items(), strict=False):
        _draw_bars(panel, name, part)
    for row in curves:
        panels[-1].plot(row.losses, label=f"{row.case.part}: {row.case.name}", linewidth=1)
        panels[-1].set(xlabel="step", ylabel="loss")
        panels[-1].legend()
    figure.savefig(path, dpi=120)


def _draw_bars(panel: Any, name: str, rows: Sequence[Row]) -> None:
    is_start = any(row.start_s for row in rows)
    values = [(row.start_s if is_start else row.tokens_per_s) or 0 for row in rows]
    colors = ["tab:gray" if row.case.is_baseline else "tab:blue" for row in rows]
    bars = panel.barh([row.case.name for row in rows], values, color=colors)
    labels = [
        f"{value:,.{is_start:d}f}" if value else row.status
        for row, value in zip(rows, values, strict=True)
    ]
    panel.bar_label(bars, labels, padding=3)
    panel.set_title(name, loc="left")
    panel.set(xlabel="seconds" if is_start else "tokens/s", xlim=(0, 1.15 * max(values) or 1))
    panel.invert_yaxis()
