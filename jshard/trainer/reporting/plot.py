"""The picture of a run's loss."""

import warnings
from pathlib import Path

import numpy as np

from jshard.trainer.reporting.logs import read_rows
from jshard.utils.files import disk
from jshard.utils.text import printable

_MOST_POINTS = 2000


def plot_loss(out: Path, title: str) -> Path:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    names = ("step", "loss", "validation_loss")
    rows = (tuple(row.get(name) for name in names) for row, _ in read_rows(out))
    table = np.fromiter(rows, np.dtype((float, len(names))))
    training, validation = (table[np.isfinite(table[:, i])][:, [0, i]] for i in (1, 2))
    group = -(-len(training) // _MOST_POINTS)
    if group > 1:
        training = np.array([x.mean(0) for x in np.array_split(training, len(training) // group)])

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    label = "training" if group <= 1 else f"training, mean of {group} steps"
    axes.plot(*training.T, "-" if len(training) > 1 else "o", linewidth=1, label=label)
    if len(validation):
        axes.plot(*validation.T, "o-", markersize=4, label="validation")
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.set_title(printable(title), parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    path = out / "loss.png"
    with disk.explained(f"write {path}"), disk.replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png")
    return path
