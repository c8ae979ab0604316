"""The arrays between nodes, grouped where a change of layout would cost the same."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from jshard.solver.graph.nodes import Node, Tensor
from jshard.solver.graph.tracing import TracedGraph
from jshard.solver.ilp.costs import Anchor, ReshardPoint
from jshard.solver.ilp.layouts import Layout
from jshard.solver.ilp.options import Option

Choice = Sequence[int]  # an option for each class
Options = Sequence[Sequence[Option]]


class End(NamedTuple):
    """One end of a link: a class, and the layout that each of its options has there."""

    owner: int
    layouts: tuple[Layout, ...]


@dataclasses.dataclass(eq=False)
class Link:
    """Readers that want one layout share one copy. With no `point`, the ends must agree."""

    tensor: Tensor
    source: End
    targets: tuple[End, ...]
    point: ReshardPoint | None
    readers: Sequence[list[Node]] = ()  # of each array that it stands for

    def changes(self, choice: Choice) -> list[tuple[Layout, Layout]]:
        source = self.source.layouts[choice[self.source.owner]]
        targets = dict.fromkeys(end.layouts[choice[end.owner]] for end in self.targets)
        return [(source, target) for target in targets if target != source]


def find_names(traced: TracedGraph, options: Options) -> dict[str, list[Node]]:
    """A node of each class that a name constrains, for the names that one spec can serve."""
    # Attention's keys and values may have too few heads to be laid out like its queries.
    queries = (node.inputs[0] for node in traced.graph.nodes if node.factors.kind == "attention")
    shapes = {x.producer.label: x.shape for x in queries if x.producer}
    found: dict[str, dict[int, Node]] = collections.defaultdict(dict)
    for node, owner in traced.folding.classes.items():
        if node.label and not node.constraints and not node.sums_batch:
            shape = node.inputs[0].shape
            if shapes.get(node.label, shape) == shape:
                found[node.label].setdefault(owner, node)
    return {
        name: list(nodes.values())
        for name, nodes in found.items()
        if len({options[owner][0].results[0] for owner in nodes}) == 1
    }


def find_links(traced: TracedGraph, options: Options, names: dict[str, list[Node]]) -> list[Link]:
    graph, classes, fusion = traced.graph, traced.folding.classes, traced.fusion
    read = {(graph.of_op[s.op], s.slot) for s in traced.uses if not s.is_result}

    def anchor(reader: Node, slot: int) -> Anchor:
        if is_named(reader, names):
            return Anchor.NAME
        # A result is not constrained to another layout than its own, or XLA might move the weight.
        return Anchor.WEIGHT if (reader, slot) in read else Anchor.NOTHING

    kinds: dict[tuple[Any, ...], list[Tensor]] = collections.defaultdict(list)
    for node, owner in classes.items():
        for x in (x for x in node.outputs if x.readers):
            readers = frozenset((classes[n], slot, anchor(n, slot)) for n, slot in x.readers)
            point = ReshardPoint(
                is_stored=fusion.roots[x] in fusion.reads,
                is_backward=x.readers[0][0].position >= graph.backward_start,
                anchor=Anchor.NOTHING,
                is_weight=x.weight is not None or all(takes_gradient(n) for n, _ in x.readers),
            )
            kinds[owner, x.slot, x.span.repeat, readers, point].append(x)

    links = list(_ties(names, classes, options))
    kind_of = {owner: node.factors.kind for node, owner in classes.items()}
    for (owner, _, _, readers, point), [x, *alike] in kinds.items():
        source = End(owner, tuple(option.results[x.slot] for option in options[owner]))
        tied: list[End] = []
        loose: list[End] = []
        for reader, slot, held in sorted(readers):
            end = End(reader, tuple(option.operands[slot] for option in options[reader]))
            # Between ends that can always agree, the partitioner would never change the layout.
            is_tie = held is Anchor.NOTHING and set(end.layouts) == set(source.layouts)
            # The name of attention's queries also says how attention is split.
            is_query = slot == 0 and kind_of[reader] == "attention"
            is_tie |= is_query and x.producer is not None and x.producer.label in names
            (tied if is_tie else loose).append(end)
        point = point._replace(anchor=min(held for _, _, held in readers))
        for ends, at in ((tied, None), (loose, point)):
            owners = {end.owner for end in ends}
            nodes = [[n for n, _ in y.readers if classes[n] in owners] for y in (x, *alike)]
            if ends:
                links.append(Link(x, source, tuple(ends), at, nodes))
    return links


def is_named(node: Node, names: Collection[str]) -> bool:
    """Whether a constraint in the model, or one that the plan gives a name, holds its layout."""
    return bool(node.constraints) or node.label in names


def takes_gradient(node: Node) -> bool:
    return node.sums_batch or node.name == "gradient"


def _ties(
    names: dict[str, list[Node]], classes: dict[Node, int], options: Options
) -> Iterator[Link]:
    def end(node: Node) -> End:
        owner = classes[node]
        return End(owner, tuple(Layout(option.results[0].dims) for option in options[owner]))

    for first, *others in names.values():
        yield Link(first.outputs[0], end(first), tuple(map(end, others)), None)
