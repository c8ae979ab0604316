"""What a device holds at each moment of a step, as a linear function of the choices."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jshard.plan import Plan
from jshard.solver.fusion import Fusion, size_of
from jshard.solver.graph import Graph, Node, Span, Tensor
from jshard.solver.layouts import Cluster
from jshard.solver.options import Option
from jshard.solver.usage import Usage
from jshard.zero.weights import Weight

KINDS = ("weights", "optimizer_state", "gradients", "compute_weights", "activations")


class Holding(NamedTuple):
    """Memory that is held from one position to another, of a size that one node's option sets."""

    kind: str
    node: Node
    key: Hashable  # the same where nodes of one class have the same `size`
    size: Callable[[Option], float]
    start: int
    end: int


class Timeline:
    """`sizes[g][option]` bytes are held for each interval in the group `g` of class `owners[g]`."""

    def __init__(self) -> None:
        self.kinds: list[str] = []
        self.owners: list[int] = []
        self.sizes: list[np.ndarray] = []
        self._groups: dict[Hashable, int] = {}
        self._intervals: list[tuple[int, int, int]] = []

    def add(self, holding: Holding, owner: int, options: Sequence[Option]) -> None:
        group = self._groups.setdefault((owner, holding.kind, holding.key), len(self.sizes))
        if group == len(self.sizes):
            self.kinds.append(holding.kind)
            self.owners.append(owner)
            self.sizes.append(np.array([holding.size(option) for option in options], float))
        self._intervals.append((group, holding.start, holding.end))

    def close(self) -> None:
        self._group, self._start, self._end = np.array(self._intervals, int).reshape(-1, 3).T

    def counts(self, moment: int) -> np.ndarray:
        """How many of each group's intervals hold `moment`."""
        is_live = (self._start <= moment) & (moment <= self._end)
        return np.bincount(self._group[is_live], minlength=len(self.sizes))

    def _chosen(self, choice: Sequence[int]) -> np.ndarray:
        return np.array([s[choice[c]] for s, c in zip(self.sizes, self.owners, strict=True)])

    def peak(self, choice: Sequence[int]) -> tuple[int, int]:
        """The most bytes ever held, and when."""
        return self._most(self._chosen(choice))

    def _most(self, by_group: np.ndarray) -> tuple[int, int]:
        sizes, length = np.ceil(by_group)[self._group], self._end.max() + 2
        changes = np.bincount(self._start, sizes, length) - np.bincount(
            self._end + 1, sizes, length
        )
        held = np.cumsum(changes)
        return int(held.max()), int(held.argmax())

    def floor(self) -> float:
        """No choice has a lower peak than this."""
        return self._most(np.array([sizes.min() for sizes in self.sizes]))[0]

    def by_kind(self, choice: Sequence[int]) -> dict[str, int]:
        held = np.ceil(self._chosen(choice)) * self.counts(self.peak(choice)[1])
        return {kind: int(held[np.array(self.kinds) == kind].sum()) for kind in KINDS}


def weight_holdings(
    graph: Graph, i: int, weight: Weight, usage: Usage, plan: Plan, cluster: Cluster, ratio: float
) -> Iterator[Holding]:
    """`ratio` is the optimizer state's size over the master weights'."""
    p, node, last = plan.placements[i], graph.weights[i], graph.whole.end

    def hold(
        kind: str, is_stored: bool, itemsize: float, start: int = 0, end: int = last
    ) -> Holding:
        def size(option: Option) -> float:
            layout = option.stored if is_stored and option.stored else option.results[0]
            return cluster.elements(p.shape, layout) * itemsize

        return Holding(kind, node, (is_stored, itemsize), size, start, end)

    yield hold("weights", True, p.dtype.itemsize)
    if p.tied_to:
        return
    itemsize, many = weight.dtype.itemsize, plan.microbatches > 1
    if plan.zero == 3 and weight.is_gathered and not weight.is_small:
        share = usage.turns if weight.layer else 1
        for visit in usage.visits:
            yield hold("compute_weights", False, itemsize / share, visit.start, visit.end)
    elif usage.visits and (weight.is_gathered or weight.dtype != p.dtype):
        start, end = (0, last) if many else (usage.visits[0].start, usage.visits[-1].end)
        yield hold("compute_weights", False, itemsize, start, end)
    if not p.trainable:
        return
    yield hold("optimizer_state", True, p.dtype.itemsize * ratio)
    is_whole = many and plan.zero < 2
    if many:
        yield hold("gradients", not is_whole, max(4, itemsize))
    if not many or usage.turns > 1:  # Otherwise each is added to the sum as soon as it is made.
        yield hold("gradients", not is_whole, weight.reduce_dtype.itemsize, usage.gradient_at)


def activation_holdings(graph: Graph, fusion: Fusion, cluster: Cluster) -> Iterator[Holding]:
    carried = {fusion.roots.get(node.inputs[1]) for node in graph.nodes if node.name == "carry"}
    for x, reads in fusion.reads.items():
        node = x.producer
        if x.weight is not None or not reads or _shares_memory(x, carried):
            continue
        start = node.span.start if node.name in ("stack", "carry") else node.position
        if node.name == "batch":
            start, reads = 0, [*reads, (graph.nodes[-1], None)]
        ends: dict[int, tuple[Node, int | None]] = {}
        copies = 1
        for reader, slot in reads:
            ends.setdefault(_read_until(x, reader), (reader, slot))
            if x.span.is_unrolled and not x.span.holds(reader.position):
                copies = x.span.repeat
        if node.name == "carry":
            ends[_carried_until(graph, node) if x.slot else node.span.end] = node, None
        # Once a kernel has read it in another layout, it is that copy which is kept for the next.
        was_read = False
        for end, (reader, slot) in sorted(ends.items(), key=lambda item: item[0]):
            is_direct = slot is not None and reader.factors.kind != "boundary"
            if is_direct and was_read:
                yield _activation(x, reader, slot, copies, start, end, cluster)
            else:
                yield _activation(x, node, None, copies, start, end, cluster)
            was_read |= is_direct
            start = end + 1


def _carried_until(graph: Graph, carry: Node) -> int:
    """A gradient summed in a loop is reduced behind the next matmul, or after that one's scan."""
    later = (node for node in graph.nodes if carry.sums_rows and node.position >= carry.span.end)
    matmul = next((node for node in later if node.factors.kind == "matmul"), None)
    if matmul is None or matmul.span.is_unrolled:
        return carry.span.end
    return matmul.span.end if matmul.span.outer else matmul.position


def _shares_memory(x: Tensor, carried: set[Tensor | None]) -> bool:
    node = x.producer
    if node.name == "stack":
        return node.sums_rows  # A stack of gradients is counted with its weight.
    if node.name == "unstack":
        return all(reader.factors.kind in ("fused", "reduce") for reader, _ in x.readers)
    return x in carried and node.name != "carry" and not x.span.is_unrolled


def _read_until(x: Tensor, reader: Node) -> int:
    """What a loop reads from outside lasts through all its turns."""
    if reader.name in ("gradient", "output") and x.producer.name != "batch":
        return x.producer.span.end + 1 if x.producer.name == "carry" else x.producer.position + 1
    end, span = reader.position, reader.span
    if x.span.is_unrolled and not x.span.holds(end):
        return end
    if reader.name == "carry":
        return max(end, x.producer.position)
    while span.outer and span is not x.span and not _encloses(span, x.span):
        end, span = span.end, span.outer
    return end


def _encloses(outer: Span, inner: Span) -> bool:
    return outer.holds(inner.start) and outer.holds(inner.end) and inner.outer is not None


def _activation(
    x: Tensor, node: Node, slot: int | None, copies: int, start: int, end: int, cluster: Cluster
) -> Holding:
    def size(option: Option) -> float:
        layout = option.results[x.slot] if slot is None else option.operands[slot]
        return copies * size_of(x) / cluster.size(layout.split)

    return Holding("activations", node, (x.slot, slot, copies, size_of(x)), size, start, end)
