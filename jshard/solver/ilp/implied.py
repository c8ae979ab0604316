"""The operations whose layouts follow from named activations, and so need no constraint."""

from collections.abc import Collection

import numpy as np

from jshard.solver.graph.nodes import Node
from jshard.solver.ilp.layouts import Layout
from jshard.solver.ilp.links import Choice, is_named, takes_gradient
from jshard.solver.ilp.problem import Problem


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
