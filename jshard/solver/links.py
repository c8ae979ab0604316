"""The arrays between nodes, grouped where a change of layout would cost the same."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jshard.solver.costs import Hold, Place
from jshard.solver.graph import Node, Tensor
from jshard.solver.layouts import Layout
from jshard.solver.options import Option
from jshard.solver.sketch import Sketch

Choice = Sequence[int]  # an option for each class
Options = Sequence[Sequence[Option]]


class End(NamedTuple):
    """One end of a link: a class, and the layout that each of its options has there."""

    owner: int
    layouts: tuple[Layout, ...]


@dataclasses.dataclass
class Link:
    """Readers that want one layout share one copy. With no `place`, the ends must agree."""

    tensor: Tensor
    source: End
    targets: tuple[End, ...]
    place: Place | None
    count: int = 0

    def changes(self, choice: Choice) -> list[tuple[Layout, Layout]]:
        source = self.source.layouts[choice[self.source.owner]]
        targets = dict.fromkeys(end.layouts[choice[end.owner]] for end in self.targets)
        return [(source, target) for target in targets if target != source]


def find_names(sketch: Sketch, options: Options) -> dict[str, list[Node]]:
    """A node of each class that a name pins, for the names that one spec can serve."""
    found: dict[str, dict[int, Node]] = collections.defaultdict(dict)
    for node, owner in sketch.folding.classes.items():
        if node.label and not node.pins and not node.sums_rows:
            found[node.label].setdefault(owner, node)
    for node in sketch.graph.nodes:  # Its keys and values may be laid out unlike its queries.
        if node.factors.kind == "attention" and node.inputs[0].producer:
            found.pop(node.inputs[0].producer.label, None)
    return {
        name: list(nodes.values())
        for name, nodes in found.items()
        if len({options[owner][0].results[0] for owner in nodes}) == 1
    }


def find_links(sketch: Sketch, options: Options, names: dict[str, list[Node]]) -> list[Link]:
    graph, classes, fusion = sketch.graph, sketch.folding.classes, sketch.fusion
    read = {(graph.of_op[s.op], s.slot) for s in sketch.sites if not s.is_result}

    def hold(reader: Node, slot: int) -> Hold:
        if reader.pins or reader.label in names or (reader.label and _feeds_attention(reader)):
            return Hold.NAME
        # A result is not pinned to another layout than its own, or XLA might move the weight.
        return Hold.WEIGHT if (reader, slot) in read else Hold.NOTHING

    kinds: dict[tuple[Any, ...], list[Tensor]] = collections.defaultdict(list)
    for node, owner in classes.items():
        for x in (x for x in node.outputs if x.readers):
            readers = frozenset((classes[n], slot, hold(n, slot)) for n, slot in x.readers)
            place = Place(
                is_stored=fusion.roots[x] in fusion.reads,
                is_backward=x.readers[0][0].position >= graph.backward_start,
                hold=Hold.NOTHING,
                is_weight=x.weight is not None or all(takes_gradient(n) for n, _ in x.readers),
            )
            kinds[owner, x.slot, x.span.repeat, readers, place].append(x)

    links = list(_ties(names, classes, options))
    for (owner, _, _, readers, place), [x, *alike] in kinds.items():
        source = End(owner, tuple(option.results[x.slot] for option in options[owner]))
        tied: list[End] = []
        loose: list[End] = []
        for reader, slot, held in sorted(readers):
            end = End(reader, tuple(option.operands[slot] for option in options[reader]))
            # Between ends that can always agree, the partitioner would never change the layout.
            is_tie = held is Hold.NOTHING and set(end.layouts) == set(source.layouts)
            (tied if is_tie else loose).append(end)
        place = place._replace(hold=min(held for _, _, held in readers))
        for ends, at in ((tied, None), (loose, place)):
            links += [Link(x, source, tuple(ends), at, 1 + len(alike))] * bool(ends)
    return links


def takes_gradient(node: Node) -> bool:
    return node.sums_rows or node.name == "gradient"


def _feeds_attention(node: Node) -> bool:
    return any(reader.factors.kind == "attention" for reader, _ in node.outputs[0].readers)


def _ties(
    names: dict[str, list[Node]], classes: dict[Node, int], options: Options
) -> Iterator[Link]:
    def end(node: Node) -> End:
        owner = classes[node]
        return End(owner, tuple(Layout(option.results[0].dims) for option in options[owner]))

    for first, *others in names.values():
        yield Link(first.outputs[0], end(first), tuple(map(end, others)), None)
