"""A Plan as JSON. These keys are a stored format, so none is taken from a field's name."""

import json
from typing import Any

from jshard.sharding.axes import OPTIONAL_AXES, Axes
from jshard.sharding.layout import ModelLayout, Placement
from jshard.utils.partition_specs import dims_of

# Version 2 adds `row_axes`, `prediction`, and activations that are reached through a weight.
# Version 3 adds `cast`, `offload`, remat by layer and the optional axes. A plan that has none of
# them is written as version 2, for older jshards to read. Version 4 adds `state_dtype`.
FORMAT, VERSION = "jshard-plan", 4


def plan_to_json(plan: ModelLayout) -> str:
    return json.dumps(
        {
            "format": FORMAT,
            "version": VERSION if plan.state_dtype else version_needed(plan),
            "mesh": dict(plan.mesh.shape),
            "roles": plan.axes.own_names,
            "row_axes": plan.axes.batch,
            "zero": plan.zero,
            "microbatches": plan.microbatches,
            "remat": plan.remat,
            "overlap": plan.overlap,
            **_if_set(**newer_settings(plan), recognize=None if plan.recognize else False),
            **_if_set(state_dtype=plan.state_dtype and str(plan.state_dtype)),
            "compute_dtype": None if plan.compute_dtype is None else str(plan.compute_dtype),
            "reduce_dtype": None if plan.reduce_dtype is None else str(plan.reduce_dtype),
            "parameters": [_parameter(p, plan.axes) for p in plan.placements],
            "activations": [
                {"kind": rule.kind, "pattern": rule.pattern, "spec": dims_of(rule.spec)}
                for rule in plan.activations
            ],
            "optimizer_bytes": plan.optimizer_bytes,
            "bytes_per_device": plan.bytes_per_device,
            "notes": plan.notes,
            "prediction": plan.prediction and plan.prediction.to_dict(),
        }
    )


def _parameter(p: Placement, axes: Axes) -> dict[str, Any]:
    return {
        "path": p.path,
        "shape": p.shape,
        "dtype": str(p.dtype),
        "stored": dims_of(p.stored),
        "used": dims_of(p.used),
        "source": p.source,
        "trainable": p.trainable,
        "stacked": p.stacked,
        "tied_to": p.tied_to,
        "notes": p.notes,
        "fp8": p.fp8,
        **_if_set(
            cast=p.cast,
            own_dtype=None if p.own_dtype is None else str(p.own_dtype),
            copy=p.is_copy or None,
            written=None if p.written in (None, p.used) else dims_of(p.written),
        ),
        "bytes_per_device": p.stored_bytes(axes),
    }


def _if_set(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def newer_settings(plan: ModelLayout) -> dict[str, Any]:
    """Those that version 2 lacks. Each is None where it has its default."""
    return {
        "context_method": plan.context_method,
        "virtual_stages": plan.virtual_stages if plan.virtual_stages > 1 else None,
        "offload": list(plan.offload) or None,
    }


def version_needed(plan: ModelLayout) -> int:
    has_more = not plan.axes.own_names.keys().isdisjoint(OPTIONAL_AXES)
    has_more |= any(p.cast is not None for p in plan.placements)
    return 3 if has_more or plan.offload or ":" in (plan.remat or "") else 2
