"""What a user should be told of a plan that works, but is probably not what was meant."""

import collections
import math
import warnings
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jshard.sharding.axes import OPTIONAL_AXES
from jshard.sharding.layout import Placement
from jshard.sharding.plan import Plan
from jshard.sharding.rules import Rule
from jshard.utils.errors import ShardingWarning, nearest
from jshard.utils.partition_specs import axes_in
from jshard.utils.patterns import fold, matches
from jshard.utils.text import format_bytes, some_of
from jshard.utils.trees import Leaf, is_scales

LARGE_BYTES = 2**20


def warn_of_replicas(plan: Plan, exempt: set[str]) -> None:
    """Warn of each large leaf that is whole on every device, unless that was asked for."""
    axes, found = plan.axes, {}
    for p in plan.placements:
        size = math.prod(p.shape) * p.dtype.itemsize
        if size < LARGE_BYTES or axes.size(axes_in(p.stored)) > 1 or p.path in exempt:
            continue
        if p.notes:
            reason = "; ".join(p.notes)
        elif axes.tensor and p.source in ("no rule", "annotation"):
            reason = "no rule splits it"
        elif not p.trainable and plan.zero > 0 and axes.storage and _is_large_layer(p):
            reason = "it is not trained, and only ZeRO 3 splits untrained matrices"
        else:
            continue
        found[fold(p.path)] = f"{p.path} {p.shape}, {format_bytes(size)}: {reason}"
    if found:
        warnings.warn(
            "Large parameters are replicated on every device:\n  "
            + "\n  ".join(found.values())
            + "\nGive them a rule or a shape that divides, or name them in no_zero= to accept it.",
            ShardingWarning,
            stacklevel=3,
        )


def _is_large_layer(placement: Placement) -> bool:
    """A frozen stack of norms is no worse than the same norms unstacked."""
    return placement.layer_size * placement.dtype.itemsize >= LARGE_BYTES


def warn_of_idle_table(rules: Sequence[Rule], leaves: Sequence[Leaf]) -> None:
    """One rule that matches nothing gets a note, as a table may serve many models. All get this."""
    table = [rule for rule in rules if rule.kind == "rule"]
    is_used = any(matches(r.pattern, x.path, stacked=x.stacked) for r in table for x in leaves)
    if table and not is_used:
        first = table[0].pattern
        warnings.warn(
            f"None of the {len(table)} rules matches a parameter: the first is {first}, and the "
            f"nearest paths are {nearest(first, (fold(x.path) for x in leaves))}. For a model "
            "inside your own, use jshard.models.rules(model), or start each rule with **/.",
            ShardingWarning,
            stacklevel=3,
        )


def notes_on(plan: Plan) -> list[str]:
    notes = []
    if plan.statics.values:
        notes.append(f"These are not arrays, so they stay static: {_listed(plan.statics.paths)}.")
    axes = plan.axes
    if plan.remat == "none" and (axes.stages or any(p.stacked for p in plan.placements)):
        notes.append(
            "With remat='none', a scan or a pipeline copies every intermediate result that it "
            "saves. 'minimal' is usually quicker and much smaller."
        )
    if axes.experts and not any(axes.experts[0] in axes_in(p.used) for p in plan.placements):
        notes.append(
            f"No rule splits experts over {axes.describe(axes.experts)}, so for the weights it "
            "acts as more of data. A rule for experts is like P('expert', None, 'model')."
        )
    notes += [
        f"The mesh's own axis {name!r} acts as model does. For the roles that it has in "
        f"make_mesh's meshes, give {name}_axis={name!r}."
        for name in axes.tensor
        if name in OPTIONAL_AXES
    ]
    dtype, wide = plan.compute_dtype, collections.defaultdict(list)
    for p in plan.placements if dtype is not None else ():
        is_matrix = len(p.shape) - p.stacked >= 2 and jnp.issubdtype(p.dtype, jnp.floating)
        if is_matrix and plan.compute_dtype_of(p).itemsize > dtype.itemsize:
            wide[p.dtype, p.trainable].append(p.path)
    for (own, trainable), paths in wide.items():
        notes.append(
            f"A {'trained' if trainable else 'frozen'} {own} matrix is not cast to {dtype}, so it "
            f"makes its matmul {own}, and what follows: {_listed(paths)}. Name it in cast=."
        )
    return notes


def _listed(paths: Sequence[str]) -> str:
    return some_of(dict.fromkeys(map(fold, paths)))


def narrower_weights(plan: Plan, option: Callable[..., str]) -> str:
    """A sentence for advice on memory. These change results a little, so nothing turns them on."""
    trained = sum(plan.placements[i].stored_bytes(plan.axes) for i in plan.trained)
    floating = (p for p in plan.placements if jnp.issubdtype(p.dtype, jnp.floating))
    frozen = sum(p.stored_bytes(plan.axes) for p in floating if not p.trainable)
    if frozen > trained and not any(is_scales(p.path) for p in plan.placements):
        setting = option("quantize", "int4")
        return f" At some cost in accuracy, {setting} stores frozen matrices in 4 bits."
    if trained > frozen and plan.state_dtype is None:
        setting = option("state_dtype", "bfloat16")
        return (
            f" With a little more noise in each update, {setting} halves the weights and moments."
        )
    return ""
