"""What one example costs on one group of tensor-parallel devices, the weights' traffic aside.

No other axis changes this but by dividing it, so one trace prices many meshes.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jshard.sharding.context_method import Heads
from jshard.sharding.plan import Plan
from jshard.sharding.plan.as_rules import summarize
from jshard.solver.graph.fusion import size_of
from jshard.solver.graph.nodes import Node
from jshard.solver.ilp.costs import Charge
from jshard.solver.ilp.live_ranges import activation_live_ranges
from jshard.solver.ilp.problem import Problem
from jshard.solver.ilp.report import charges_of, without_rule
from jshard.solver.ilp.table import table_of, weight_layouts
from jshard.solver.search.request import Answer, Request
from jshard.utils.partition_specs import dims_of, spec_of
from jshard.utils.patterns import fold, in_any_stack

# Two shards tell the arrays that grow with the batch from the rest. Two examples interleave.
_SHARDS, _EXAMPLES = 2, 2


class ExampleCost:
    """`plan` is that of `request` on any mesh with the tensor axes in question."""

    def __init__(self, request: Request, plan: Plan, deadline: Callable[[], float]) -> None:
        answer = _one_group(request, plan).answer(deadline)
        problem, choice = answer.problem, answer.optimum.choice
        traced = problem.traced
        self.gap, self.without_rule = answer.gap, without_rule(problem)
        self.is_unrolled = not any(usage.is_scanned for usage in traced.usage)
        self.layers = _depth(problem)

        charges: dict[bool, list[Charge]] = {True: [], False: []}
        for node, count, own in charges_of(problem, choice):
            if node.weight is None:
                charges[_is_in_layer(problem, node)] += [x.times(count / _EXAMPLES) for x in own]
        self.in_layers, self.outside = _merged(charges[True]), _merged(charges[False])
        self.compute = sum(x.seconds for x in (*self.in_layers, *self.outside) if x.is_compute)

        # At each moment, the activations that grow with the examples, and those that do not.
        self.growing, self.fixed = _activations(answer)
        self.saved = float(self.growing[traced.graph.backward_start])

        attending = [x for x in traced.graph.nodes if x.factors.kind == "attention"]
        calls = [x.inputs for x in attending]
        # A layer with linear attention sends next to nothing over the context axis.
        forward = (x for x in attending if x.position < traced.graph.backward_start)
        examples = sum(x.span.repeat * x.inputs[0].shape[0] for x in forward)
        self.attention_layers = min(self.layers, examples / (_SHARDS * _EXAMPLES)) or self.layers
        self.heads = Heads(calls[0][0].shape[2], *calls[0][1].shape[2:]) if calls else None
        self.heads = self.heads or ((known := request.abstract.attention_heads) and Heads(*known))
        self.seq = max(
            (x.shape[1] for x in jax.tree.leaves(request.batch) if x.ndim > 1), default=1
        )

        # What a layer hands to the next is about as large as what its first matmul reads.
        matmuls = (x for x in traced.graph.nodes if x.name == "dot_general")
        read = (
            x for n in matmuls if _is_in_layer(problem, n) for x in n.inputs if x.weight is None
        )
        self.stream_bytes = next((size_of(x) / x.shape[0] for x in read), 0)

        experts = _expert_matmuls(problem)
        first = next(iter(experts), None)
        self.expert_shape = () if first is None else plan.placements[first].shape[-3:]
        paths = {i: _in_any_layer(plan.placements[i].path) for i in experts}
        matmuls = (x for i in experts if paths[i] == paths[next(iter(paths))] for x in experts[i])
        # The bytes of the rows on their way to their experts, in the average layer.
        rows = sum(size_of(x.inputs[0]) * x.span.repeat for x in matmuls)
        self.expert_bytes = rows / self.layers / _SHARDS / _EXAMPLES
        self.table = _table(answer, experts)


def _depth(problem: Problem) -> int:
    layers: dict[str, int] = collections.Counter()
    for usage, p in zip(problem.traced.usage, problem.plan.placements, strict=True):
        layers[_in_any_layer(p.path)] += usage.iterations
    return max(layers.values())


def _in_any_layer(path: str) -> str:
    return fold(in_any_stack(path))


def _one_group(request: Request, plan: Plan) -> Request:
    axes = plan.axes
    sizes = {name: size if name in axes.tensor else 1 for name, size in plan.mesh.shape.items()}
    sizes |= dict.fromkeys(filter(None, [axes.data]), _SHARDS)
    rows = _EXAMPLES * sizes.get(axes.data, 1)
    one = dataclasses.replace(
        request,
        mesh=AbstractMesh(tuple(sizes.values()), tuple(sizes)),
        batch=jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])[: x.ndim]), request.batch),
        memory=2**62,
    )
    plain = {"microbatches": 1, "virtual_stages": 1, "offload": None, "context_method": None}
    return one.changed(zero=0, tx=None, remat=remat_of(plan), **plain)


def remat_of(plan: Plan) -> str | None:
    """What `run_layers` takes an unset one for, where that differs from a plain mesh's."""
    default = "full" if "activations" in plan.offload else "matmuls" if plan.axes.stages else None
    return plan.remat or default


def _is_in_layer(problem: Problem, node: Node) -> bool:
    folding = problem.traced.folding
    weight = min(folding.before[node], folding.after[node], key=lambda x: x.distance).weight
    if weight is None:
        return False
    path = problem.plan.placements[weight].path
    return problem.traced.usage[weight].is_layer or fold(path) != path


def _merged(charges: Iterable[Charge]) -> list[Charge]:
    alike = collections.defaultdict(list)
    for charge in charges:
        alike[charge.stream, charge.move].append(charge)
    return [
        Charge(sum(x.seconds for x in own), *key, sum(x.calls for x in own))
        for key, own in alike.items()
    ]


def _activations(answer: Answer) -> tuple[np.ndarray, np.ndarray]:
    """A loop outside the layers, such as the head's, works in chunks of a fixed size."""
    problem = answer.problem
    changes = np.zeros((2, problem.traced.graph.whole.end + 3))
    for live in activation_live_ranges(problem.traced, problem.cluster):
        node, size = live.node, live.size(problem.option(live.node, answer.optimum.choice))
        is_inside = node.span.outer is not None and node.factors.kind != "boundary"
        is_chunk = is_inside and not _is_in_layer(problem, node)
        is_fixed = (
            is_chunk or node.sums_batch or (node.batch_factor is None and not node.constraints)
        )
        size /= 1 if is_fixed else _EXAMPLES
        changes[int(is_fixed), live.start] += size
        changes[int(is_fixed), live.end + 1] -= size
    growing, fixed = changes.cumsum(axis=1)
    return growing, fixed


def _expert_matmuls(problem: Problem) -> dict[int, list[Node]]:
    """By weight: the forward matmuls that are batched over its leading dimension."""
    graph, found = problem.traced.graph, collections.defaultdict(list)
    for node in graph.matmuls:
        weight, (rows, own, *_) = node.inputs[1].weight, node.factors.operands
        is_batched = len(own) == 3 and own[0] in set(rows) & set(node.factors.results[0]) - {None}
        if weight is not None and is_batched and node.position < graph.backward_start:
            found[weight].append(node)
    return found


def _table(answer: Answer, experts: Iterable[int]) -> dict[str, PartitionSpec]:
    """The weights and the named activations. Other keys might not hold on other meshes."""
    problem, choice = answer.problem, answer.optimum.choice
    placements, used = problem.plan.placements, weight_layouts(problem, choice)
    for p in (placements[i] for i in experts):
        *layers, first, inputs, outputs = dims_of(used[p.path], max(3, len(p.shape) - p.stacked))
        first = (problem.plan.axes.expert or "expert", *first)  # Other meshes may have one.
        used[p.path] = spec_of([*layers, first, inputs, outputs])
    named = {key: x for key, x in table_of(problem, choice).items() if key.startswith("@")}
    return summarize(used, placements) | named
