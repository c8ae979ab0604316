"""Overrides that can both hold only with a collective between them."""

from collections.abc import Iterator

from jshard.solver.graph.nodes import Node, Tensor
from jshard.solver.ilp.links import Choice
from jshard.solver.ilp.problem import Problem
from jshard.utils.patterns import matches


def find_conflicts(problem: Problem, choice: Choice) -> Iterator[str]:
    """A sentence for each place where two overrides meet, in one array or one operation."""
    for node in problem.traced.graph.nodes:
        if node.name == "gradient" or (node.label and node.inputs[0].producer.label):
            continue  # A model names an array twice in order to change its layout there.
        causes = [_of_array(problem, x) for x in node.inputs]
        named = list(dict.fromkeys(filter(None, [*causes, _of_node(problem, node)])))
        for slot, x in enumerate(node.inputs if len(named) > 1 else ()):
            if not causes[slot]:
                continue
            source = problem.option(x.producer, choice).results[x.slot]
            target = problem.option(node, choice).operands[slot]
            if move := next(problem.cluster.moves(x.shape, x.itemsize, source, target), None):
                yield (
                    f"The {' and the '.join(named)} conflict. Both are kept, so an array of shape "
                    f"{x.shape} goes from {source} to {target} by {move.kind}."
                )


def _of_array(problem: Problem, x: Tensor) -> str | None:
    if x.weight is None:
        return x.producer and _of_node(problem, x.producer)
    source = problem.plan.placements[x.weight].source
    return source if source.startswith("override") else None


def _of_node(problem: Problem, node: Node) -> str | None:
    rule = node.rule
    if node.label:
        named = (r for r in problem.plan.activations if not r.role)
        rule = next((r for r in named if matches(r.pattern, node.label)), None)
    return str(rule) if rule and rule.kind == "override" else None
