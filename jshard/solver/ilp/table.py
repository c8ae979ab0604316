"""A choice as a table of rules: each weight's layout, and the activations round it."""

import collections
from collections.abc import Collection, Iterator

import numpy as np
from jax.sharding import PartitionSpec

from jshard.ir.weight_uses import WeightUse
from jshard.sharding.plan.as_rules import summarize
from jshard.solver.graph.nodes import Node
from jshard.solver.ilp.layouts import Layout
from jshard.solver.ilp.links import Choice, is_named, takes_gradient
from jshard.solver.ilp.problem import Problem
from jshard.utils.partition_specs import spec_of

_ROLES = ("in", "out", "out_grad", "in_grad")


def weight_layouts(problem: Problem, choice: Choice) -> dict[str, PartitionSpec]:
    return {
        p.path: spec_of(problem.option(node, choice).results[0].dims[p.stacked :])
        for p, node in zip(problem.plan.placements, problem.traced.graph.weights, strict=True)
        if not p.tied_to
    }


def table_of(problem: Problem, choice: Choice) -> dict[str, PartitionSpec]:
    placements, used = problem.plan.placements, weight_layouts(problem, choice)
    table = summarize(used, placements)

    found: dict[tuple[str, str], set[Layout | None]] = collections.defaultdict(set)
    of_op, needed = problem.traced.graph.of_op, set()
    implied = implied_nodes(problem, choice, {of_op[use.op] for use in problem.traced.uses})
    for use in problem.traced.uses:
        node = of_op[use.op]
        sums_gradient = all(x.weight is None for x in node.inputs)
        key = placements[use.weight].path, use.role
        if not (sums_gradient and key in found):
            found[key].add(_constraint(problem, choice, use, node))
        if node not in implied:
            needed.add(key)
    for role in _ROLES:
        # A key addresses every operation on its weight, so it is written only if they agree.
        constraints = {x: _only(found[x, role]) if (x, role) in needed else None for x in used}
        table |= {
            f"{k}:{role}": v for k, v in summarize(constraints, placements).items() if v is not None
        }
    for name, nodes in problem.names.items():
        table[name] = spec_of(problem.option(nodes[0], choice).results[0].dims)
    return table | dict(_attention_names(problem, choice))


def _only(layouts: set[Layout | None]) -> PartitionSpec | None:
    layout = next(iter(layouts)) if len(layouts) == 1 else None
    return None if layout is None or layout.partial else spec_of(layout.dims)


def _constraint(problem: Problem, choice: Choice, use: WeightUse, node: Node) -> Layout | None:
    option = problem.option(node, choice)
    if not node.has_rule or node.constraints:
        return None
    if not use.is_result:
        source = node.inputs[use.slot].producer
        if source and source.name == "constraint":
            named = problem.option(source, choice).results[0]
            if named == option.operands[use.slot] and (
                source.constraints or source.label in problem.names
            ):
                return None
        is_index = node.factors.kind == "lookup"
        return None if is_index or not node.inputs[use.slot].producer else option.operands[use.slot]
    layout, readers = option.results[use.slot], node.outputs[use.slot].readers
    constrained = {
        problem.option(r, choice).operands[0] for r, _ in readers if r.name == "constraint"
    }
    if constrained and (layout.partial or layout in constrained):
        return None
    if layout.partial:
        wanted = {problem.option(reader, choice).operands[slot] for reader, slot in readers}
        return wanted.pop() if len(wanted) == 1 else None
    # The operands settle it, and a constraint would part a matmul from the addition it absorbs.
    is_added = node.name == "dot_general" and any(r.name.startswith("add") for r, _ in readers)
    is_settled = node.factors.kind != "lookup" and not problem.plan.axes.tensor
    return None if is_added or is_settled else layout


def _attention_names(problem: Problem, choice: Choice) -> Iterator[tuple[str, PartitionSpec]]:
    """Attention has no weight. Where its queries are named, the name says how it is split."""
    found: dict[str, set[Layout | None]] = collections.defaultdict(set)
    for node in problem.traced.graph.nodes:
        is_forward = node.position < problem.traced.graph.backward_start
        if is_forward and node.factors.kind == "attention" and node.inputs[0].producer:
            found[node.inputs[0].producer.label].add(problem.option(node, choice).operands[0])
    return (
        (name, spec) for name, each in found.items() if name and (spec := _only(each)) is not None
    )


def implied_nodes(problem: Problem, choice: Choice, constrainable: Collection[Node]) -> set[Node]:
    """Names cut the graph into regions. Layouts spread through one in which none changes."""
    from scipy import sparse  # Most uses of jshard need not wait for this.

    graph = problem.traced.graph
    names = {node for node in graph.nodes if is_named(node, problem.names)}
    joined: list[tuple[int, int]] = []
    touching: set[Node] = set()
    changing: set[Node] = set()
    for reader in (node for node in graph.nodes if not takes_gradient(node)):
        for x, target in zip(reader.inputs, problem.option(reader, choice).operands, strict=False):
            if x.producer is None:
                continue
            source, ends = problem.option(x.producer, choice).results[x.slot], {x.producer, reader}
            if not _comes_unasked(source, target, reader in constrainable):
                changing |= ends
            elif ends & names:
                touching |= ends
            elif x.weight is None:
                joined.append((x.producer.position, reader.position))

    edges = np.array(joined, int).reshape(-1, 2).T
    matrix = sparse.coo_array((np.ones(len(joined)), tuple(edges)), shape=[graph.whole.end] * 2)
    _, regions = sparse.csgraph.connected_components(matrix, directed=False)
    reached, loose = ({regions[x.position] for x in each - names} for each in (touching, changing))
    return {node for node in constrainable if regions[node.position] in reached - loose}


def _comes_unasked(source: Layout, target: Layout, is_constrainable: bool) -> bool:
    """The partitioner sums a partial result by itself, and slices what is whole."""
    if source.dims == target.dims:
        return True
    pairs = zip(source.dims, target.dims, strict=True)
    return not is_constrainable and all(after[: len(before)] == before for before, after in pairs)
