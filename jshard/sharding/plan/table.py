"""A Plan as a table, with repeated layers folded."""

import collections
import dataclasses
import math

from jax.sharding import PartitionSpec

from jshard.sharding.axes import Axes
from jshard.sharding.layout import ModelLayout, Placement
from jshard.sharding.mesh import describe_sizes
from jshard.sharding.specs import format_spec, one_layer
from jshard.utils.partition_specs import axes_in, dims_of, without
from jshard.utils.patterns import fold
from jshard.utils.text import format_bytes, format_table, printable


def format_plan(plan: ModelLayout) -> str:
    axes = plan.axes
    rows = [["parameter", "count", "shape", "stored", "used", "per device", "from"]]
    notes = list(plan.notes)
    for name, group in _folded(plan.placements):
        p = group[0]
        stored, used = (one_layer(s) if p.stacked else s for s in (p.stored, p.used))
        count = len(group) * (p.shape[0] if p.stacked else 1)
        rows.append(
            [
                name,
                f"{count} {'by stage' if dims_of(p.stored, 1)[0] else 'stacked'}"
                if p.stacked
                else str(count),
                str(p.shape[p.stacked :]),
                format_layout(stored, axes),
                format_layout(used, axes),
                format_bytes(len(group) * p.stored_bytes(axes)),
                p.source
                + " (not trained)" * (not p.trainable)
                + " (cast)" * bool(p.cast)
                + " (FP8)" * p.fp8,
            ]
        )
        notes += [f"{name}: {note}." for note in p.notes]

    sections = [_heading(plan), format_table(rows, right={1, 5})]
    if plan.activations:
        constraints = [
            [rule.pattern, format_layout(rule.spec, axes), rule.kind] for rule in plan.activations
        ]
        sections.append(format_table([["activation", "layout", "from"], *constraints]))
    sections.append(str(plan.prediction) if plan.prediction else _totals(plan))
    if notes:
        sections.append("\n".join(f"note: {printable(note)}" for note in notes))
    return "\n\n".join(sections)


def _folded(placements: tuple[Placement, ...]) -> list[tuple[str, list[Placement]]]:
    groups = collections.defaultdict(list)
    for p in placements:
        groups[dataclasses.replace(p, path=fold(p.path))].append(p)
    return [(key.path if len(same) > 1 else same[0].path, same) for key, same in groups.items()]


def format_layout(spec: PartitionSpec, axes: Axes) -> str:
    """An axis of one device splits nothing, so it is left out."""
    spec = without(spec, [name for name, size in axes.mesh.shape.items() if size == 1])
    return format_spec(spec) if axes_in(spec) else "replicated"


def _heading(plan: ModelLayout) -> str:
    count = sum(math.prod(plan.placements[i].shape) for i in plan.trained)
    settings = [f"ZeRO {plan.zero}"]
    if plan.axes.like_data or plan.axes.experts or plan.axes.sequence:
        settings[0] += f" over {'+'.join(plan.axes.storage)}"
    if plan.compute_dtype is not None:
        settings.append(f"{plan.compute_dtype} compute")
    if plan.state_dtype is not None:
        settings.append(f"{plan.state_dtype} state")
    if plan.microbatches > 1:
        settings.append(f"{plan.microbatches} microbatches")
    if plan.remat:
        settings.append(f"remat {plan.remat}")
    if plan.virtual_stages > 1:
        settings.append(f"{plan.virtual_stages} virtual stages")
    if plan.offload:
        settings.append(f"{' and '.join(plan.offload)} offloaded")
    if not plan.recognize:
        settings.append("the model as written")
    return printable(
        f"Plan for {count:,} trained parameters on {describe_sizes(dict(plan.mesh.shape))} "
        f"({plan.mesh.size} devices): {', '.join(settings)}"
    )


def _totals(plan: ModelLayout) -> str:
    sizes = plan.bytes_per_device
    assumed = ", if Adam's" if plan.optimizer_bytes is None else ""
    labels = {
        "weights": "weights",
        "compute_weights": "cast or gathered weights, held for a step",
        "gradients": "gradients",
        "optimizer_state": f"optimizer state{assumed}",
    }
    rows = [[labels[kind], format_bytes(size)] for kind, size in sizes.items()]
    total = ["total, without activations", format_bytes(sum(sizes.values()))]
    return format_table([["memory", "per device"], *rows, total], right={1})
