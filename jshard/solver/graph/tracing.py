"""Trace one microbatch's gradient, and work out all that does not depend on the choices."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.weight_uses import WeightUse
from jshard.passes.constraints import add_constraints, weight_uses
from jshard.passes.layer_ranges import name_layer_ranges
from jshard.passes.order import run_passes
from jshard.passes.scheduling.timing import WEIGHTS_AHEAD
from jshard.passes.signature import Signature
from jshard.sharding.microbatches import microbatch
from jshard.sharding.plan import Plan
from jshard.sharding.scope import following
from jshard.solver.graph.batch_dims import settle
from jshard.solver.graph.folding import Folding, classify_weights
from jshard.solver.graph.fusion import Fusion
from jshard.solver.graph.nodes import Graph
from jshard.solver.graph.usage import Usage, find_usage, is_interleaved
from jshard.step.batch import cast_batch, check_batch
from jshard.step.gradients import check_trace
from jshard.step.objective import FlatLoss
from jshard.utils.statics import split_arrays
from jshard.utils.trees import PyTree


@dataclasses.dataclass(frozen=True)
class TracedGraph:
    graph: Graph
    uses: list[WeightUse]
    folding: Folding
    fusion: Fusion
    usage: list[Usage]
    is_interleaved: bool
    batch_copies: list[float]  # each array's bytes, over those of one microbatch's part


def trace_graph(
    loss_fn: Callable[..., Any],
    batch: PyTree,
    plan: Plan,
    has_key: bool,
    extras: PyTree,
    *,
    unroll: bool = False,
) -> TracedGraph:
    """`plan` holds the settings and the user's constraints. `batch` is the whole batch's shapes."""
    check_batch(batch, plan.axes, plan.microbatches)
    inputs = jax.eval_shape(
        lambda x: cast_batch(microbatch(x, 0, plan.microbatches), plan.compute_dtype), batch
    )
    key = jax.eval_shape(jax.random.key, jnp.uint32(0)) if has_key else None
    extras, static_extras = split_arrays(extras)
    objective = FlatLoss(loss_fn, plan, plan.structure, plan.statics, static_extras)
    with following(plan, for_solver=True):
        gradient = objective.trace_gradients(inputs, extras, key)
    check_trace(gradient, plan)
    signature = Signature(plan, plan.trained)
    program = run_passes(
        gradient.program(is_final=True), signature, (name_layer_ranges, add_constraints)
    )

    graph = Graph(program, len(plan.placements), len(jax.tree.leaves(inputs)), plan.trained, unroll)
    settle(graph, plan.axes)
    weight_classes = classify_weights(plan.placements)
    return TracedGraph(
        graph,
        [use for use in weight_uses(program, plan, plan.trained) if use.op in graph.of_op],
        Folding(graph, weight_classes),
        Fusion(graph),
        find_usage(graph, weight_classes, WEIGHTS_AHEAD if plan.axes.tensor else 1),
        is_interleaved(graph),
        [_copies(*pair) for pair in zip(*map(jax.tree.leaves, (batch, inputs)), strict=True)],
    )


def _copies(given: jax.ShapeDtypeStruct, used: jax.ShapeDtypeStruct) -> float:
    """The array as it is given, then as it is cast, then one microbatch of that."""
    count, is_cast = given.size / max(1, used.size), given.dtype != used.dtype
    return count * (given.dtype.itemsize / used.dtype.itemsize + is_cast) + (count > 1)
