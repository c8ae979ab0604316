"""A choice as a table of rules: each weight's layout, and the activations round it."""

import collections
from collections.abc import Iterator

from jax.sharding import PartitionSpec

from jshard.ir.weight_uses import WeightUse
from jshard.sharding.plan_rules import summarize
from jshard.sharding.specs import spec_of
from jshard.solver.graph import Node
from jshard.solver.implied import implied_nodes
from jshard.solver.layouts import Layout
from jshard.solver.links import Choice
from jshard.solver.problem import Problem

_ROLES = ("in", "out", "out_grad", "in_grad")


def table_of(problem: Problem, choice: Choice) -> dict[str, PartitionSpec]:
    placements = problem.plan.placements
    used = {
        p.path: spec_of(problem.option(node, choice).results[0].dims[p.stacked :])
        for p, node in zip(placements, problem.sketch.graph.weights, strict=True)
        if not p.tied_to
    }
    table = summarize(used, placements)

    found: dict[tuple[str, str], set[Layout | None]] = collections.defaultdict(set)
    of_op, needed = problem.sketch.graph.of_op, set()
    implied = implied_nodes(problem, choice, {of_op[site.op] for site in problem.sketch.sites})
    for site in problem.sketch.sites:
        node = of_op[site.op]
        is_maker = all(x.weight is None for x in node.inputs)
        key = placements[site.weight].path, site.role
        if not (is_maker and key in found):
            found[key].add(_pin(problem, choice, site, node))
        if node not in implied:
            needed.add(key)
    for role in _ROLES:
        # A key addresses every operation on its weight, so it is written only if they agree.
        pins = {x: _only(found[x, role]) if (x, role) in needed else None for x in used}
        table |= {f"{k}:{role}": v for k, v in summarize(pins, placements).items() if v is not None}
    for name, nodes in problem.names.items():
        table[name] = spec_of(problem.option(nodes[0], choice).results[0].dims)
    return table | dict(_attention_names(problem, choice))


def _only(layouts: set[Layout | None]) -> PartitionSpec | None:
    layout = next(iter(layouts)) if len(layouts) == 1 else None
    return None if layout is None or layout.partial else spec_of(layout.dims)


def _pin(problem: Problem, choice: Choice, site: WeightUse, node: Node) -> Layout | None:
    option = problem.option(node, choice)
    if not node.has_rule or node.pins:
        return None
    if not site.is_result:
        source = node.inputs[site.slot].producer
        if source and source.name == "pin":
            named = problem.option(source, choice).results[0]
            if named == option.operands[site.slot] and (
                source.pins or source.label in problem.names
            ):
                return None
        is_index = node.factors.kind == "lookup"
        return (
            None if is_index or not node.inputs[site.slot].producer else option.operands[site.slot]
        )
    layout, readers = option.results[site.slot], node.outputs[site.slot].readers
    pinned = {problem.option(r, choice).operands[0] for r, _ in readers if r.name == "pin"}
    if pinned and (layout.partial or layout in pinned):
        return None
    if layout.partial:
        wanted = {problem.option(reader, choice).operands[slot] for reader, slot in readers}
        return wanted.pop() if len(wanted) == 1 else None
    # The operands settle it, and a pin would come between a matmul and the addition it absorbs.
    is_added = node.name == "dot_general" and any(r.name.startswith("add") for r, _ in readers)
    is_settled = node.factors.kind != "lookup" and not problem.plan.axes.tensor
    return None if is_added or is_settled else layout


def _attention_names(problem: Problem, choice: Choice) -> Iterator[tuple[str, PartitionSpec]]:
    """Attention has no weight. Where its queries are named, the name says how it is split."""
    found: dict[str, set[Layout | None]] = collections.defaultdict(set)
    for node in problem.sketch.graph.nodes:
        is_forward = node.position < problem.sketch.graph.backward_start
        if is_forward and node.factors.kind == "attention" and node.inputs[0].producer:
            found[node.inputs[0].producer.label].add(problem.option(node, choice).operands[0])
    return (
        (name, spec) for name, each in found.items() if name and (spec := _only(each)) is not None
    )
