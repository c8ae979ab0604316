"""Each thing that takes memory in a step: from when, until when, and how much."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from jshard.passes.weights import Weight
from jshard.sharding.plan import Plan
from jshard.solver.graph.fusion import size_of
from jshard.solver.graph.nodes import Graph, Node, Span, Tensor
from jshard.solver.graph.tracing import TracedGraph
from jshard.solver.graph.usage import Usage
from jshard.solver.ilp.layouts import Cluster, Layout, Move
from jshard.solver.ilp.links import Link
from jshard.solver.ilp.options import Option

KINDS = ("weights", "optimizer_state", "gradients", "compute_weights", "activations")


class LiveRange(NamedTuple):
    """Memory that is held from one position to another, of a size that one node's option sets."""

    kind: str
    node: Node
    key: Hashable  # the same where nodes of one class have the same `size`
    size: Callable[[Option], float]
    start: int
    end: int


class ReshardBuffer(NamedTuple):
    """Memory that an array takes besides, if it changes its layout along a link."""

    link: Link
    size: Callable[[Layout, Layout], int]  # from the source's layout and a target's
    start: int
    end: int


def weight_live_ranges(
    graph: Graph, i: int, weight: Weight, usage: Usage, plan: Plan, cluster: Cluster, ratio: float
) -> Iterator[LiveRange]:
    """`ratio` is the optimizer state's size over the master weights'."""
    p, node, last = plan.placements[i], graph.weights[i], graph.whole.end

    def hold(
        kind: str, is_stored: bool, itemsize: float, start: int = 0, end: int = last
    ) -> LiveRange:
        def size(option: Option) -> float:
            layout = option.stored if is_stored and option.stored else option.results[0]
            return cluster.elements(p.shape, layout) * itemsize

        return LiveRange(kind, node, (is_stored, itemsize), size, start, end)

    yield hold("weights", True, p.dtype.itemsize)
    if p.tied_to:
        return
    itemsize, many = weight.dtype.itemsize, plan.microbatches > 1
    if weight.is_freed and not weight.is_small:
        share = usage.iterations if weight.layer else 1
        for residency in usage.residencies:
            yield hold("compute_weights", False, itemsize / share, residency.start, residency.end)
    elif usage.residencies and (weight.is_gathered or weight.dtype != p.dtype):
        start, end = (0, last) if many else (usage.residencies[0].start, usage.residencies[-1].end)
        yield hold("compute_weights", False, itemsize, start, end)
    if usage.is_scanned and weight.is_gathered and not weight.is_small:
        # XLA gathers along the outermost dimension, and transposes the whole stack to make it so.
        def transposed(option: Option) -> float:
            assert option.stored
            moves = cluster.moves(p.shape[1:], 1, *map(_layer, (option.stored, option.results[0])))
            is_copied = any(move.is_strided for move in moves)
            return is_copied * cluster.elements(p.shape, option.stored) * p.dtype.itemsize

        end = last if many or plan.zero == 3 else usage.residencies[0].end
        yield LiveRange("compute_weights", node, "transposed", transposed, 0, end)
    if not p.trainable:
        return
    yield hold("optimizer_state", True, p.dtype.itemsize * ratio)
    is_whole = many and plan.zero < 2
    if many:
        yield hold("gradients", not is_whole, max(4, itemsize))
    if (
        not many or usage.iterations > 1
    ):  # Otherwise each is added to the sum as soon as it is made.
        yield hold("gradients", not is_whole, weight.reduce_dtype.itemsize, usage.gradient_at)


def _layer(layout: Layout) -> Layout:
    return Layout(layout.dims[1:])


def activation_live_ranges(traced: TracedGraph, cluster: Cluster) -> Iterator[LiveRange]:
    graph, fusion = traced.graph, traced.fusion
    for node, copies in zip(graph.batch, traced.batch_copies, strict=True):
        yield _activation(node.outputs[0], node, None, copies, 0, graph.whole.end, cluster)
    carried = {fusion.roots.get(node.inputs[1]) for node in graph.nodes if node.name == "carry"}
    for x, reads in fusion.reads.items():
        node = x.producer
        if x.weight is not None or not reads or _shares_memory(x, carried):
            continue
        start = node.span.start if node.name in ("stack", "carry") else node.position
        if node.name == "carry" and x.slot:  # The loop leaves its total where it kept it.
            start = node.span.end + 1
        ends: dict[int, tuple[Node, int | None]] = {}
        copies = 1
        for reader, slot in reads:
            ends.setdefault(_read_until(graph, x, reader), (reader, slot))
            if x.span.is_unrolled and not x.span.holds(reader.position):
                copies = x.span.repeat
        if node.name == "carry" and not x.slot:
            ends[node.span.end] = node, None
        holder: tuple[Node, int | None] = node, None
        if node.factors.kind == "matmul" and all(n.name == "constraint" for n, _ in x.readers):
            holder = x.readers[0]  # A partial sum is kept only once it is summed.
            yield _activation(x, node, None, 1, start, holder[0].position, cluster)
            start = holder[0].position + 1
        # Once a kernel has read it in another layout, it is that copy which is kept for the next.
        was_read = False
        for end, (reader, slot) in sorted(ends.items(), key=lambda item: item[0]):
            if end < start:
                continue
            is_direct = slot is not None and reader.factors.kind != "boundary"
            if is_direct and was_read:
                yield _activation(x, reader, slot, copies, start, end, cluster)
            else:
                yield _activation(x, *holder, copies, start, end, cluster)
            was_read |= is_direct
            start = end + 1


def reshard_buffers(graph: Graph, link: Link, cluster: Cluster) -> Iterator[ReshardBuffer]:
    """A collective's result is there ahead of its readers, and XLA may transpose it for each."""
    x = link.tensor

    def sized(copies: int, applies: Callable[[Move], bool]) -> Callable[[Layout, Layout], int]:
        def size(source: Layout, target: Layout) -> int:
            is_held = any(map(applies, cluster.moves(x.shape, x.itemsize, source, target)))
            return is_held * copies * math.ceil(size_of(x) / cluster.size(target.split))

        return size

    result, transposed = sized(1, lambda _: True), sized(1, lambda move: move.is_strided)
    stacked = sized(x.span.repeat, lambda move: move.is_strided and move.kind == "all-gather")
    for readers in link.readers:
        kernels = sorted({(graph.next_matmul(n.position) or n).position for n in readers})
        yield ReshardBuffer(link, result, readers[0].position, kernels[0])
        yield from (ReshardBuffer(link, transposed, position, position) for position in kernels)
        named = (n for r in readers if r.name == "constraint" for n, _ in r.outputs[0].readers)
        if not x.span.is_unrolled and any(n.name == "stack" for n in (*readers, *named)):
            yield ReshardBuffer(link, stacked, x.span.end, x.span.end)


def _summed_by(graph: Graph, made: int) -> int:
    """A gradient is reduced behind the next matmul, or after that one's scan."""
    matmul = graph.next_matmul(made)
    if matmul is None or (matmul.span.is_unrolled and not matmul.span.holds(made)):
        return made
    return matmul.position if matmul.span.holds(made) else matmul.span.end


def _shares_memory(x: Tensor, carried: set[Tensor | None]) -> bool:
    node = x.producer
    if node.name == "batch" or node.joins_gradients:
        return True
    if node.name == "stack":
        return node.sums_batch  # A stack of gradients is counted with its weight.
    if node.name == "unstack":
        return all(reader.factors.kind in ("fused", "reduce") for reader, _ in x.readers)
    return x in carried and node.name != "carry" and not x.span.is_unrolled


def _read_until(graph: Graph, x: Tensor, reader: Node) -> int:
    """What a loop reads from outside lasts through all its iterations."""
    made = x.producer.span.end if x.producer.name == "carry" else x.producer.position
    if reader.name == "gradient" or (reader.name == "stack" and reader.sums_batch):
        return _summed_by(graph, made + 1)
    if reader.name == "output":
        return made + 1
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
    x: Tensor, node: Node, slot: int | None, copies: float, start: int, end: int, cluster: Cluster
) -> LiveRange:
    def size(option: Option) -> float:
        layout = option.results[x.slot] if slot is None else option.operands[slot]
        return copies * size_of(x) / cluster.size(layout.split)

    return LiveRange("activations", node, (x.slot, slot, copies, size_of(x)), size, start, end)
