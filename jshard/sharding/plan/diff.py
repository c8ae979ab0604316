"""Two plans side by side: their settings, their layouts, and what the difference costs."""

from collections.abc import Mapping

from jshard.sharding.layout import ModelLayout
from jshard.sharding.mesh import describe_sizes
from jshard.sharding.plan.as_rules import summarize
from jshard.sharding.plan.saving import newer_settings
from jshard.sharding.plan.table import format_layout
from jshard.sharding.prediction import Prediction
from jshard.sharding.specs import one_layer
from jshard.utils.text import format_bytes, format_table

_SHOWN_OPERATIONS = 20


def format_diff(plan: ModelLayout, other: ModelLayout) -> str:
    ours, theirs = _weights(plan), _weights(other)
    pairs = {path: (ours.get(path, "absent"), theirs.get(path, "absent")) for path in ours | theirs}
    weights = [[key, a, b] for key, (a, b) in summarize(pairs, plan.placements).items() if a != b]
    tables = [
        ("setting", _changed(_settings(plan), _settings(other))),
        ("parameter, as stored", weights),
        ("activation", _changed(_activations(plan), _activations(other))),
    ]
    sections = [format_table([[title, "this", "other"], *rows]) for title, rows in tables if rows]
    sections = sections or ["The plans have the same settings and layouts."]
    if plan.prediction and other.prediction:
        sections += _costs(plan.prediction, other.prediction)
    return "\n\n".join(sections)


def _changed(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[list[str]]:
    rows = ([key, ours.get(key, "free"), theirs.get(key, "free")] for key in {**ours, **theirs})
    return [row for row in rows if row[1] != row[2]]


def _settings(plan: ModelLayout) -> dict[str, str]:
    dtypes = ("compute_dtype", "reduce_dtype", "state_dtype")
    names = ("zero", "microbatches", "remat", *dtypes, "overlap")
    return {
        "mesh": describe_sizes(dict(plan.mesh.shape)),
        "batch split over": "+".join(plan.axes.batch),
        **{name: str(value) for name, value in newer_settings(plan).items()},
        **{name: str(getattr(plan, name)) for name in (*names, "recognize")},
    }


def _weights(plan: ModelLayout) -> dict[str, str]:
    return {
        p.path: format_layout(one_layer(p.stored) if p.stacked else p.stored, plan.axes)
        for p in plan.placements
    }


def _activations(plan: ModelLayout) -> dict[str, str]:
    return {rule.pattern: format_layout(rule.spec, plan.axes) for rule in plan.activations}


def _costs(ours: Prediction, theirs: Prediction) -> list[str]:
    both = (ours, theirs)
    totals = [
        ["predicted", "this", "other"],
        ["step", *(f"{p.step_ms:.2f} ms" for p in both)],
        ["compute", *(f"{p.compute_ms:.2f} ms" for p in both)],
        ["waiting for collectives", *(f"{p.exposed_ms:.2f} ms" for p in both)],
        ["peak memory", *(format_bytes(p.peak_bytes) for p in both)],
    ]
    a, b = ({x.name: (x.compute_ms, x.communication_ms) for x in p.operations} for p in both)
    rows = {name: (*a.get(name, (0, 0)), *b.get(name, (0, 0))) for name in a | b}
    changes = {name: abs(x[0] - x[2]) + abs(x[1] - x[3]) for name, x in rows.items()}
    names = sorted((n for n in rows if changes[n] > ours.step_ms * 1e-4), key=lambda n: -changes[n])
    heading = ["operation, ms", "compute: this", "other", "collectives: this", "other"]
    cells = [[n, *(f"{rows[n][i]:.2f}" for i in (0, 2, 1, 3))] for n in names[:_SHOWN_OPERATIONS]]
    operations = [format_table([heading, *cells], right={1, 2, 3, 4})] if cells else []
    return [format_table(totals, right={1, 2}), *operations]
