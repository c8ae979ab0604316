"""What a pipeline changes in a plan: where weights are stored, and the default ZeRO stage."""

import dataclasses
import warnings
from typing import Any

from jax.sharding import PartitionSpec

from jshard.sharding.axes import Axes
from jshard.sharding.layout import ModelLayout, Placement
from jshard.sharding.plan import Plan
from jshard.utils.errors import ShardingError, ShardingWarning, require_count
from jshard.utils.partition_specs import dims_of, spec_of, without

# Of a device's memory, what may go to anything but activations.
_RESIDENT_SHARE = 2 / 3


def check_pipeline(plan: ModelLayout) -> None:
    require_count("virtual_stages", plan.virtual_stages)
    if plan.virtual_stages > 1 and not plan.axes.stages:
        raise ShardingError(
            f"virtual_stages={plan.virtual_stages} interleaves a pipeline, and the mesh has no "
            "stage axis. Add one, as in make_mesh(stage=4)."
        )
    if plan.axes.stages and ":" in (plan.remat or ""):
        raise ShardingError(
            f"remat={plan.remat!r} differs by layer, and a pipeline's stages all run one program. "
            "Give one policy."
        )
    if plan.axes.stages and "activations" in plan.offload:
        raise ShardingError(
            "A pipeline cannot offload activations. To keep fewer, use remat='full' and more "
            "virtual_stages."
        )


def stored_over_stages(p: Placement, axes: Axes, *, by_layer: bool) -> Placement:
    """Each stage stores an equal part of every weight. With `by_layer`, of a stack its own layers.

    An array's shards must be equal and in order. So where a stage's layers are not such a shard,
    another dimension is split, and the stages exchange parts once a step.
    """
    if not (names := axes.stages) or 0 in p.shape:
        return p
    dims = list(dims_of(without(p.stored, names), len(p.shape)))
    fits = [i for i, size in enumerate(p.shape) if size % axes.size((*dims[i], *names)) == 0]
    for i in [i for i in fits if by_layer or i >= p.stacked][:1]:
        dims[i] += names
    return dataclasses.replace(p, stored=spec_of(dims))


def on_one_stage(p: Placement, axes: Axes, *, one_layer: bool) -> Placement:
    """The weight, or one layer of it, as the stage that runs it holds it during a step."""

    def own(spec: PartitionSpec) -> PartitionSpec:
        return spec_of(dims_of(without(spec, axes.stages), len(p.shape))[one_layer:])

    changes: dict[str, Any] = {"shape": p.shape[one_layer:], "stacked": p.stacked and not one_layer}
    return dataclasses.replace(
        p, stored=own(p.stored), used=own(p.used), written=None, tied_to=None, **changes
    )


def without_pipeline(plan: Plan) -> Plan:
    """For a function of one batch, such as validation: the stages act as more of `data`."""
    if not plan.axes.stages:
        return plan
    placements = [stored_over_stages(p, plan.axes, by_layer=False) for p in plan.placements]
    axes = dataclasses.replace(plan.axes, is_pipelined=False)
    return dataclasses.replace(plan, axes=axes, placements=tuple(placements), zero=3)


def lightest_zero(plan: Plan, memory: int) -> int:
    """The ZeRO stage that sends least, of those that leave room for activations."""
    for zero in (1, 2):
        resident = sum(dataclasses.replace(plan, zero=zero).bytes_per_device.values())
        if resident <= _RESIDENT_SHARE * memory:
            return zero
    return 3


def describe_pipeline(plan: ModelLayout) -> list[str]:
    if not plan.axes.stages:
        return []
    schedule = plan.schedule
    kind = "interleaved" if schedule.virtual_stages > 1 else "1F1B"
    return [
        f"On the {kind} schedule with {schedule.microbatches} microbatches, each stage idles for "
        f"{schedule.bubble:.0%} of its layers' time, and keeps the activations of "
        f"{schedule.buffers / schedule.virtual_stages:.3g} microbatches."
    ]


def warn_of_bubble(plan: ModelLayout) -> None:
    schedule = plan.schedule
    if schedule.microbatches < schedule.stages:
        enough = dataclasses.replace(schedule, microbatches=4 * schedule.stages)
        warnings.warn(
            f"{schedule.microbatches} microbatches cannot fill {schedule.stages} stages: the "
            f"pipeline's bubble is {schedule.bubble:.0%} of the step. With "
            f"microbatches={enough.microbatches} it would be {enough.bubble:.0%}.",
            ShardingWarning,
            stacklevel=3,
        )
