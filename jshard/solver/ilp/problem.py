"""The choice to be made: an option for each class of nodes, with what each combination costs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from jshard.hardware.gpu import Hardware
from jshard.passes.weights import weights_of
from jshard.sharding.plan import Plan
from jshard.solver.graph.nodes import Node
from jshard.solver.graph.tracing import TracedGraph
from jshard.solver.ilp.costs import STREAMS, Charge, Prices, Stream, by_stream, step_seconds
from jshard.solver.ilp.layouts import Cluster, Layout
from jshard.solver.ilp.links import Choice, Link, find_links, find_names, takes_gradient
from jshard.solver.ilp.live_ranges import (
    activation_live_ranges,
    reshard_buffers,
    weight_live_ranges,
)
from jshard.solver.ilp.options import Option, operation_options, weight_options
from jshard.solver.ilp.timeline import Timeline

Price = Callable[[Option], Iterable[Charge]]


@dataclasses.dataclass
class Work:
    """Nodes that cost the same."""

    node: Node
    owner: int
    price: Price
    count: int = 0


class Problem:
    def __init__(self, traced: TracedGraph, plan: Plan, hardware: Hardware) -> None:
        self.traced, self.plan = traced, plan
        self.cluster = Cluster(plan.axes, hardware)
        self.classes = traced.folding.classes
        self._prices = Prices(plan, self.cluster, traced.is_interleaved)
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
        self.names = find_names(traced, self.options)
        self.links = find_links(traced, self.options, self.names)
        self.own_times = [np.zeros((len(options), STREAMS)) for options in self.options]
        self.work = self._add_work(self._operations())
        self.work += self._add_work(
            self._weight_costs(self._least_times()[Stream.COVER : Stream.HIDDEN])
        )
        self.memory = self._find_memory()

    def option(self, node: Node, choice: Choice) -> Option:
        owner = self.classes[node]
        return self.options[owner][choice[owner]]

    def is_possible(self, link: Link, source: Layout, target: Layout) -> bool:
        """Only the passes can make a whole value a partial sum, and only on the batch's axes."""
        if link.point is None:
            return source == target
        return all(n in source.partial or n in self.cluster.batch for n in target.partial)

    def link_charges(self, link: Link, source: Layout, target: Layout) -> Iterator[Charge]:
        if link.point:
            yield from self._prices.reshard(link.tensor, link.point, source, target)

    def link_times(self, link: Link, source: Layout, target: Layout) -> np.ndarray:
        x = link.tensor
        key = x.shape, x.itemsize, x.span.repeat, link.point, source, target
        if key not in self._times:
            self._times[key] = by_stream(self.link_charges(link, source, target))
        return len(link.readers) * self._times[key]

    def seconds(self, choice: Choice, *, with_penalty: bool = False) -> float:
        """The predicted time of a step, or infinity if it cannot be run so.

        The search minimizes it `with_penalty`.
        """
        times = np.sum([own[i] for own, i in zip(self.own_times, choice, strict=True)], axis=0)
        for link in self.links:
            for source, target in link.changes(choice):
                if not self.is_possible(link, source, target):
                    return np.inf
                times = times + self.link_times(link, source, target)
        return step_seconds(times, self.plan.microbatches, with_penalty=with_penalty)

    def makes_gradient(self, node: Node) -> bool:
        return any(takes_gradient(reader) for x in node.outputs for reader, _ in x.readers)

    def _is_fp8(self, node: Node) -> bool:
        weights = [x.weight for x in node.inputs]
        if self.makes_gradient(node):
            weights = [self.traced.folding.after[node].weight]
        return any(i is not None and self.plan.placements[i].fp8 for i in weights)

    def _least_times(self) -> np.ndarray:
        return np.sum([times.min(axis=0) for times in self.own_times], axis=0)

    def _operations(self) -> Iterator[tuple[Hashable, Node, Price]]:
        traced = self.traced
        for node in self.classes:
            if node.weight is None:
                facts = (
                    traced.fusion.traffic.get(node, 0),
                    node.position >= traced.graph.backward_start,
                    node.name == "dot_general" and self._is_fp8(node),
                )
                price = functools.partial(self._prices.operation, node, *facts)
                yield (node.span.repeat, facts), node, price

    def _weight_costs(self, cover: np.ndarray) -> Iterator[tuple[Hashable, Node, Price]]:
        """`cover` is the least time that each pass's matmuls and attention can take."""
        for i, usage in enumerate(self.traced.usage):
            if not self.plan.placements[i].tied_to:
                passes = tuple(residency.is_forward for residency in usage.residencies)
                price = functools.partial(
                    self._prices.weight_costs, i, self._weights[i], usage, cover
                )
                key = passes, usage.share, usage.leads, usage.trails
                yield key, self.traced.graph.weights[i], price

    def _add_work(self, priced: Iterable[tuple[Hashable, Node, Price]]) -> list[Work]:
        """Nodes of one class and one key are priced once."""
        found: dict[Hashable, Work] = {}
        for key, node, price in priced:
            owner = self.classes[node]
            found.setdefault((owner, key), Work(node, owner, price)).count += 1
        for work in found.values():
            times = [by_stream(work.price(option)) for option in self.options[work.owner]]
            self.own_times[work.owner] += work.count * np.array(times)
        return list(found.values())

    def _find_memory(self) -> Timeline:
        traced, timeline = self.traced, Timeline()
        ranges = list(activation_live_ranges(traced, self.cluster))
        for i, (weight, usage) in enumerate(zip(self._weights, traced.usage, strict=True)):
            ranges += weight_live_ranges(
                traced.graph, i, weight, usage, self.plan, self.cluster, self._prices.state_ratio
            )
        for live in ranges:
            owner = self.classes[live.node]
            timeline.add(live, owner, self.options[owner])
        for link in self.links:
            if link.point and not link.point.is_weight:
                for buffer in reshard_buffers(traced.graph, link, self.cluster):
                    timeline.add_buffer(buffer)
        timeline.close()
        return timeline
