"""Passing arrays `[stage, ...]` to the next stage, whole or a part with each slot of a chunk.

The runtime has one stream for collectives. A whole send at the start of a chunk holds up the
layers' own, so that it hides behind nothing. In parts, the scheduler fits it between them.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jshard.ir.on_stages import from_stage_map
from jshard.ir.program import Op, Send, Value
from jshard.sharding.plan import Plan
from jshard.step.pipeline.segment import Arrays
from jshard.utils.trees import PyTree


def by_stage(plan: Plan, tree: PyTree) -> PyTree:
    def constrain(x: jax.Array) -> jax.Array:
        axes, rest = plan.axes, [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
        sharding = NamedSharding(axes.mesh, PartitionSpec(axes.stages, *rest))
        return jax.lax.with_sharding_constraint(x, sharding)

    return jax.tree.map(constrain, tree)


def passed_on(plan: Plan, step: int, arrays: Arrays) -> Arrays:
    with jax.named_scope("pipeline_send"):
        return by_stage(plan, [jnp.roll(x, step, 0) for x in by_stage(plan, arrays)])


def sending(plan: Plan, load: Arrays, step: int, slots: int) -> Op:
    """For a layer's program: the send of one slot's parts of arrays like `load`."""
    parts = [Value(x.shape[1:], x.dtype) for x in load]
    size = sum(math.prod(x.shape) * x.itemsize for x in parts) * plan.schedule.stages
    send = Send("collective-permute", plan.axes.stages, size / slots / plan.mesh.size)
    # The scheduler holds back only one operand, and the barrier makes the others wait with it.
    run = from_stage_map(lambda xs: passed_on(plan, step, jax.lax.optimization_barrier(xs)))
    return Op("send", parts, [Value(x.shape, x.dtype) for x in parts], run, collective=send)


def part_of(x: jax.Array, slot: jax.Array, slots: int) -> jax.Array:
    if not _is_cut(x, slots):
        return x
    size = x.shape[-1] // slots
    return jax.lax.dynamic_slice_in_dim(x, slot * size, size, -1, allow_negative_indices=False)


def with_part(x: jax.Array, part: jax.Array, slot: jax.Array, slots: int) -> jax.Array:
    if not _is_cut(x, slots):  # Each slot sends all of it, and the last one's is kept.
        return jnp.where(slot == slots - 1, part, x)
    start = slot * part.shape[-1]
    return jax.lax.dynamic_update_slice_in_dim(x, part, start, -1, allow_negative_indices=False)


def _is_cut(x: jax.Array, slots: int) -> bool:
    """Only a width is, since a batch and a sequence may be split over devices."""
    return x.ndim > 3 and x.shape[-1] % slots == 0
