"""From the flags to a plan, for any model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

import jshard
import jshard.manual
from jshard import ShardingError
from jshard.hardware.capabilities import check_card, default_dtype
from jshard.hardware.gpu import Hardware
from jshard.models.finetuning.devices import parse_mesh
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.optimizers import Optimizer
from jshard.models.finetuning.solving import request_for
from jshard.sharding.axes import Axes
from jshard.sharding.mesh import mesh_sizes, reshaped
from jshard.sharding.plan.rules_file import read_rules_file
from jshard.sharding.plan.stages import lightest_zero
from jshard.sharding.prediction import Prediction
from jshard.sharding.rules import Table
from jshard.sharding.specs import parse_spec
from jshard.solver.search.choice import Search, choose_layout
from jshard.solver.search.shortlist import Candidate
from jshard.solver.solve import solve_request
from jshard.step.batch import check_batch
from jshard.utils.defaults import DefaultNumber, is_given

_PLAN_SETTINGS = (
    "zero",
    "microbatches",
    "reduce_dtype",
    "state_dtype",
    "remat",
    "overlap",
    "fp8",
    "offload",
    "virtual_stages",
)


class Model(NamedTuple):
    loss_fn: Callable[..., Any]
    init: Any
    batch: Any
    rules: Table | None


def as_saved(flags: JobFlags, mesh: Mesh | AbstractMesh) -> tuple[JobFlags, Mesh | AbstractMesh]:
    """With a saved plan for --rules, the mesh may have another shape."""
    saved = with_saved_layout(flags)
    if saved.mesh != flags.mesh:
        mesh = reshaped(mesh, mesh_sizes(parse_mesh(saved.mesh), mesh.size))
    return saved, mesh


def lay_out(
    flags: JobFlags,
    model: Model,
    mesh: Mesh | AbstractMesh,
    hardware: Hardware | None = None,
    optimizer: Optimizer = "adamw",
    *,
    is_begun: bool = False,
) -> tuple[jshard.Plan, tuple[Candidate, ...]]:
    """The plan, and the layouts that --auto priced."""
    saved, layout = read_rules_file(flags.rules) if flags.rules else ({}, None)
    card = hardware or Axes.of(mesh).device
    dtype = flags.dtype or default_dtype(card)
    notes, overrides = check_card(card, dtype, flags.fp8), _overrides(flags, saved)
    settings = _settings(flags, dtype)
    if flags.auto:
        if flags.tp == "manual":
            raise ShardingError(
                "--tp manual has one layout, so --auto has none to choose. Drop one."
            )
        request = request_for(flags, *model[:3], mesh, hardware, overrides, settings, optimizer)
        search = Search(
            time_limit=flags.time_limit,
            shortlist=flags.shortlist,
            is_mesh_fixed=is_given(flags.mesh),
            is_memory_given=bool(flags.memory),
            usual_rules=model.rules,
        )
        plan, candidates = choose_layout(request, search)
        return _noted(plan, notes), candidates
    if flags.memory or flags.auto_hardware:
        raise ShardingError("--memory and --auto-hardware are for the solver. Add --auto.")
    is_searching = (flags.time_limit, flags.shortlist) != (JobFlags.time_limit, JobFlags.shortlist)
    if is_searching and not is_begun:
        raise ShardingError("--time-limit and --shortlist are for the solver. Add --auto.")
    table = model.rules if layout is None else {}
    plan = jshard.make_plan(model.init, mesh, table, overrides, **settings)
    check_batch(model.batch, plan.axes, plan.microbatches)
    # An abstract mesh does not know its card.
    if plan.axes.stages and hardware and not is_given(flags.zero):
        plan = dataclasses.replace(plan, zero=lightest_zero(plan, hardware.memory_bytes))
    return _noted(plan, notes), ()


def _settings(flags: JobFlags, dtype: Any) -> dict[str, Any]:
    return {
        **{name: getattr(flags, name) for name in _PLAN_SETTINGS},
        "compute_dtype": dtype,
        "context_method": flags.context_method,
        "no_zero": flags.no_zero or (),
    }


def predict(
    flags: JobFlags, model: Model, plan: jshard.Plan, hardware: Hardware | None, kind: Optimizer
) -> Prediction | None:
    """The solver's, for a plan that it did not choose."""
    saved, layout = read_rules_file(flags.rules) if flags.rules else ({}, None)
    settings = _settings(flags, plan.compute_dtype) | {"zero": int(plan.zero)}
    settings |= {"microbatches": int(plan.microbatches), "rules": {} if layout else model.rules}
    overrides = _overrides(flags, saved)
    request = request_for(flags, *model[:3], plan.mesh, hardware, overrides, settings, kind)
    return solve_request(dataclasses.replace(request, memory=2**62), flags.time_limit).prediction


def filling_stages(flags: JobFlags, axes: Axes, batch: int | None) -> JobFlags:
    """By default, four microbatches for each stage, or as near to that as the batch allows."""
    if not axes.stages or is_given(flags.microbatches):
        return flags
    most = 4 * axes.size(axes.stages)
    rows = batch // axes.batch_shards if batch else most
    count = max(count for count in range(1, most + 1) if max(rows, 1) % count == 0)
    return dataclasses.replace(flags, microbatches=DefaultNumber(count))


def _noted(plan: jshard.Plan, notes: list[str]) -> jshard.Plan:
    """A plan on an abstract mesh knows nothing of the card that --hardware names."""
    return dataclasses.replace(
        plan, notes=(*plan.notes, *(x for x in notes if x not in plan.notes))
    )


def with_saved_layout(flags: JobFlags) -> JobFlags:
    """`flags` with those that were not given taken from the [layout] of the --rules file."""
    layout = read_rules_file(flags.rules)[1] if flags.rules else None
    unsaid = {key: x for key, x in (layout or {}).items() if not is_given(getattr(flags, key))}
    return dataclasses.replace(flags, **unsaid)


def _overrides(flags: JobFlags, saved: dict[str, PartitionSpec]) -> dict[str, PartitionSpec]:
    """--set comes ahead of --rules. Of two with the same pattern, the later --set wins."""
    overrides = {}
    for setting in flags.settings or ():
        pattern, equals, spec = setting.rpartition("=")
        if not equals:
            raise ShardingError(
                f"--set {setting} must be PATTERN=SPEC: 'lm_head/kernel=None,model'."
            )
        overrides[pattern.strip()] = parse_spec(spec)
    return overrides | {key: x for key, x in saved.items() if key not in overrides}
