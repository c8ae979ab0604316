"""The choice to be made: an option for each class of nodes, with what each combination costs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jshard.hardware import Hardware
from jshard.plan import Plan
from jshard.solver.costs import STREAMS, Charge, Place, Prices, by_stream, overlap_terms
from jshard.solver.graph import Node, Tensor
from jshard.solver.layouts import Cluster, Layout
from jshard.solver.memory import Timeline, activation_holdings, weight_holdings
from jshard.solver.options import Option, operation_options, weight_options
from jshard.solver.sketch import Sketch
from jshard.zero.weights import weights_of

Choice = Sequence[int]  # an option for each class


class End(NamedTuple):
    """One end of a link: a class, and the layout that each of its options has there."""

    owner: int
    layouts: tuple[Layout, ...]


@dataclasses.dataclass
class Work:
    """Nodes that cost the same."""

    node: Node
    owner: int
    price: Callable[[Option], Iterable[Charge]]
    count: int = 0


@dataclasses.dataclass
class Link:
    """Arrays that cost the same to reshard. Readers that want one layout share one copy."""

    tensor: Tensor
    source: End
    targets: tuple[End, ...]
    price: Callable[[Layout, Layout], Iterable[Charge]]
    count: int = 0

    def changes(self, choice: Choice) -> list[tuple[Layout, Layout]]:
        source = self.source.layouts[choice[self.source.owner]]
        targets = dict.fromkeys(end.layouts[choice[end.owner]] for end in self.targets)
        return [(source, target) for target in targets if target != source]


class Problem:
    def __init__(self, sketch: Sketch, plan: Plan, hardware: Hardware) -> None:
        self.sketch, self.plan = sketch, plan
        self.cluster = Cluster(plan.axes, hardware)
        self.classes = sketch.folding.classes
        self._prices = Prices(plan, self.cluster, sketch.is_interleaved)
        self._weights = weights_of(plan)
        self._times: dict[Hashable, np.ndarray] = {}
        self.options: list[list[Option]] = []
        for node, owner in self.classes.items():
            if owner == len(self.options):
                self.options.append(
                    operation_options(node, self.cluster)
                    if node.weight is None
                    else weight_options(plan.placements[node.weight], self.cluster)
                )
        self.work, self.links = self._find_work(), self._find_links()
        self.own_times = [np.zeros((len(options), STREAMS)) for options in self.options]
        for work in self.work:
            times = [by_stream(work.price(option)) for option in self.options[work.owner]]
            self.own_times[work.owner] += work.count * np.array(times)
        self.memory = self._find_memory()

    def option(self, node: Node, choice: Choice) -> Option:
        owner = self.classes[node]
        return self.options[owner][choice[owner]]

    def makes_gradient(self, node: Node) -> bool:
        return any(_takes_gradient(reader) for x in node.outputs for reader, _ in x.readers)

    def is_possible(self, source: Layout, target: Layout) -> bool:
        """A value can be made one shard's addend, but the partitioner does not do that."""
        return all(n in source.partial or n in self.cluster.batch for n in target.partial)

    def link_times(self, link: Link, source: Layout, target: Layout) -> np.ndarray:
        key = id(link.price), source, target
        if key not in self._times:
            self._times[key] = by_stream(link.price(source, target))
        return link.count * self._times[key]

    def seconds(self, choice: Choice) -> float:
        """The predicted time of a step, or infinity if it cannot be run so."""
        times = sum(own[option] for own, option in zip(self.own_times, choice, strict=True))
        for link in self.links:
            for source, target in link.changes(choice):
                if not self.is_possible(source, target):
                    return np.inf
                times = times + self.link_times(link, source, target)
        base, excess = overlap_terms(self.plan.microbatches)
        return float(base @ times + np.maximum(0, (excess @ times).max(axis=1)).sum())

    def _is_backward(self, node: Node) -> bool:
        return node.position >= self.sketch.graph.backward_start

    def _is_fp8(self, node: Node) -> bool:
        weights = [x.weight for x in node.inputs]
        if self.makes_gradient(node):
            weights = [self.sketch.folding.after[node].weight]
        is_marked = any(i is not None and self.plan.placements[i].fp8 for i in weights)
        return is_marked and node.name == "dot_general"

    def _find_work(self) -> list[Work]:
        found: dict[Hashable, Work] = {}
        has_fp8 = any(p.fp8 for p in self.plan.placements)
        for node, owner in self.classes.items():
            price: Callable[[Option], Iterator[Charge]]
            key: Hashable
            if node.name == "weight" and (i := node.weight) is not None:
                usage = self.sketch.usage[i]
                key = owner, tuple(v.is_forward for v in usage.visits), usage.leads, usage.trails
                price = functools.partial(self._prices.upkeep, i, self._weights[i], usage)
            elif node.name != "gradient":
                traffic = self.sketch.fusion.traffic.get(node, 0)
                facts = traffic, self._is_backward(node), has_fp8 and self._is_fp8(node)
                key = owner, node.span.repeat, *facts
                price = functools.partial(_with_facts, self._prices, node, facts)
            else:
                continue
            if key not in found:
                found[key] = Work(node, owner, price)
            found[key].count += 1
        return list(found.values())

    def _find_links(self) -> list[Link]:
        found: dict[Hashable, Link] = {}
        prices: dict[Hashable, Callable[[Layout, Layout], Iterator[Charge]]] = {}
        fusion, nodes = self.sketch.fusion, self.sketch.graph.of_op
        pinned = {(nodes[s.op], s.slot) for s in self.sketch.sites if not s.is_result}
        for x in itertools.chain.from_iterable(node.outputs for node in self.classes):
            if not x.readers:
                continue
            owner = self.classes[x.producer]
            readers = tuple(sorted({(self.classes[node], slot) for node, slot in x.readers}))
            place = Place(
                is_stored=fusion.roots[x] in fusion.reads,
                is_backward=self._is_backward(x.readers[0][0]),
                is_pinned=any(
                    node.pins
                    or (node, slot) in pinned
                    or (x.name and node.factors.kind == "attention")
                    for node, slot in x.readers
                ),
                is_weight=x.weight is not None or all(_takes_gradient(n) for n, _ in x.readers),
            )
            form = x.shape, x.itemsize, x.span.repeat, place
            key = owner, x.slot, readers, form
            if key not in found:
                price = functools.partial(self._prices.reshard, x, place)
                source = End(owner, tuple(o.results[x.slot] for o in self.options[owner]))
                targets = (
                    End(c, tuple(o.operands[i] for o in self.options[c])) for c, i in readers
                )
                found[key] = Link(x, source, tuple(targets), prices.setdefault(form, price))
            found[key].count += 1
        return list(found.values())

    def _find_memory(self) -> Timeline:
        sketch, timeline = self.sketch, Timeline()
        holdings = collections.deque(activation_holdings(sketch.graph, sketch.fusion, self.cluster))
        for i, (weight, usage) in enumerate(zip(self._weights, sketch.usage, strict=True)):
            holdings += weight_holdings(
                sketch.graph, i, weight, usage, self.plan, self.cluster, self._prices.state_ratio
            )
        for holding in holdings:
            owner = self.classes[holding.node]
            timeline.add(holding, owner, self.options[owner])
        timeline.close()
        return timeline


def _takes_gradient(node: Node) -> bool:
    return node.sums_rows or node.name == "gradient"


def _with_facts(
    prices: Prices, node: Node, facts: tuple[int, bool, bool], option: Option
) -> Iterator[Charge]:
    return prices.operation(node, option, *facts)
