"""When each weight is needed, as far as that decides ZeRO's collectives and what hides them."""

import bisect
import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jshard.passes.layer_ranges import LAYER_RANGE
from jshard.passes.zero.prefetch import IDLE_MATMULS
from jshard.solver.graph.folding import WeightClass
from jshard.solver.graph.nodes import Graph, Node, Span


class Residency(NamedTuple):
    """One stretch for which ZeRO 3 holds a weight gathered."""

    start: int
    end: int
    is_forward: bool


class Usage(NamedTuple):
    residencies: tuple[Residency, ...]
    iterations: int  # how many slices a scan takes of it
    is_layer: bool  # one of several alike, stacked or not
    is_scanned: bool  # by a scan that does not merely stand for unrolled layers
    share: float  # its part of the arithmetic that reads weights
    leads: bool  # no matmul comes before its first use
    gradient_at: int
    trails: bool  # no matmul comes after its gradient


def find_usage(graph: Graph, weight_classes: Sequence[WeightClass], lead: int) -> list[Usage]:
    """`lead` is how many matmuls ahead of its use a gather may start."""
    matmuls = [node.position for node in graph.matmuls]
    uses: dict[int, list[Node]] = collections.defaultdict(list)
    iterations: dict[int, int] = {}
    for node in graph.nodes:
        for weight in {x.weight for x in node.inputs if x.weight is not None}:
            if node.name == "unstack" and node.factors.kind == "boundary":
                is_part = node.inputs[0].producer.name == LAYER_RANGE
                stack = graph.weights[weight].outputs[0] if is_part else node.inputs[0]
                iterations[weight] = stack.shape[0]
            elif node.name != "output" and all(x.weight is None for x in node.outputs):
                uses[weight].append(node)

    def residency(nodes: list[Node], is_sliced: bool) -> Residency:
        start, end = nodes[0].position, nodes[-1].position
        if not is_sliced:
            start, end = _extent(nodes[0])[0], _extent(nodes[-1])[1]
        before = bisect.bisect_left(matmuls, start)
        earlier = graph.matmuls[max(0, before - lead) : before]
        # XLA starts no collective ahead of a loop to finish it after.
        loops = [n.span for n in earlier if not n.span.holds(start) and not n.span.is_unrolled]
        ahead = max([earlier[0].position if earlier else 0, *(span.end for span in loops)])
        if is_sliced and ahead < nodes[0].span.start:  # The iteration before fetches it.
            ahead, end = nodes[0].span.start, nodes[-1].span.end
        return Residency(ahead, end, start < graph.backward_start)

    flops = {i: sum(n.factors.flops * n.span.repeat for n in nodes) for i, nodes in uses.items()}
    found, all_flops, alike = [], max(1, sum(flops.values())), collections.Counter(weight_classes)
    for i in range(len(graph.weights)):
        nodes = uses[i]
        rests = [
            (_rest(a, b, graph, matmuls), k)
            for k, (a, b) in enumerate(itertools.pairwise(nodes), 1)
        ]
        longest, cut = max(rests, default=(0, 0))
        stretches = [nodes[:cut], nodes[cut:]] if longest > IDLE_MATMULS else [nodes]
        made = _made_at(graph.gradients[i]) if i in graph.gradients else graph.whole.end
        found.append(
            Usage(
                residencies=tuple(residency(each, i in iterations) for each in stretches if each),
                iterations=iterations.get(i, 1),
                is_layer=i in iterations or alike[weight_classes[i]] > 1,
                is_scanned=i in iterations and any(not node.span.is_unrolled for node in nodes),
                share=flops.get(i, 0) / all_flops,
                leads=i not in iterations
                and not (nodes and matmuls and matmuls[0] < nodes[0].position),
                gradient_at=made,
                trails=i not in iterations and not (matmuls and matmuls[-1] > made),
            )
        )
    return found


def _rest(a: Node, b: Node, graph: Graph, matmuls: list[int]) -> int:
    if _outermost(a.span) is not _outermost(b.span):
        return len(matmuls) + IDLE_MATMULS
    if a.span.outer:
        return 0
    first, last = bisect.bisect_right(matmuls, a.position), bisect.bisect_left(matmuls, b.position)
    nearest = graph.matmuls[first : min(last, first + IDLE_MATMULS)]
    return last - first + IDLE_MATMULS * any(node.span.outer for node in nearest)


def _outermost(span: Span) -> Span:
    while span.outer and span.outer.outer:
        span = span.outer
    return span


def _extent(node: Node) -> tuple[int, int]:
    loop = _outermost(node.span)
    return (loop.start, loop.end) if loop.outer else (node.position, node.position)


def _made_at(gradient: Node) -> int:
    """From where a gradient takes memory. A scan allocates its whole stack as it starts."""
    node = gradient.inputs[0].producer
    if node is None:
        return gradient.position
    if node.joins_gradients:
        node = min((x.producer for x in node.inputs), key=lambda x: x.position)
    if node.name == "stack" and not node.span.is_unrolled:
        return node.span.start
    return _extent(node)[1]


def is_interleaved(graph: Graph) -> bool:
    """Whether most matmuls have a twin that does not wait for them, as half-batches do."""
    depths: dict[Node, int] = {}
    twins: dict[tuple[int, Span, int], list[float]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node.position >= graph.backward_start:
            break
        is_matmul = node.factors.kind == "matmul"
        depths[node] = max((depths.get(x.producer, 0) for x in node.inputs), default=0) + is_matmul
        for x in node.inputs if is_matmul else ():
            if x.weight is not None:
                key = x.weight, node.span, depths[node]
                twins[key].append(node.factors.flops * node.span.repeat)
    paired = sum(sum(flops) for flops in twins.values() if len(flops) > 1)
    return 2 * paired > sum(map(sum, twins.values()))
