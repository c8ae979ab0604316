"""Which arrays reach memory, once XLA has fused the elementwise operations into kernels."""

import collections
import math

from jshard.solver.graph import Graph, Node, Tensor

_FUSED = ("view", "fused", "reduce")


def size_of(x: Tensor) -> int:
    return math.prod(x.shape) * x.itemsize


class Fusion:
    """An elementwise result is computed again by each reader, unless that would read more."""

    def __init__(self, graph: Graph) -> None:
        self.roots: dict[Tensor, Tensor] = {}  # the array whose memory a view shares
        self.reads: dict[Tensor, list[tuple[Node, int | None]]] = {}  # of each stored array
        self.traffic: dict[Node, int] = {}  # the bytes that a fused kernel touches, unsplit
        self._readers: dict[Tensor, list[Node]] = collections.defaultdict(list)
        fenced = set()
        for node in graph.nodes:
            for x in node.outputs:
                is_view = node.factors.kind == "view"
                self.roots[x] = self.roots.get(node.inputs[0], x) if is_view else x
                if x.is_fenced:
                    fenced.add(self.roots[x])
                readers = (reader for reader, _ in x.readers if reader.factors.kind != "view")
                self._readers[self.roots[x]] += readers

        sources: dict[Tensor, set[Tensor]] = {}
        for node in graph.nodes:
            if node.factors.kind == "view":
                continue
            if node.factors.kind not in _FUSED:
                self.reads.update((x, []) for x in node.outputs)
                continue
            inputs = [self.roots[x] for x in node.inputs if x.producer]
            needed = {y for x in inputs for y in sources.get(x, (x,))}
            stored = [x for x in node.outputs if x in fenced or self._is_stored(x, needed)]
            sources.update((x, needed) for x in node.outputs if x not in stored)
            self.reads.update((x, []) for x in stored)
            if stored:
                self._add_kernel(node, needed, stored)
        for node in graph.nodes:
            for slot, x in enumerate(node.inputs if node.factors.kind not in _FUSED else ()):
                if x.producer:
                    self.reads.setdefault(self.roots[x], []).append((node, slot))

    def _is_stored(self, x: Tensor, needed: set[Tensor]) -> bool:
        readers = self._readers[x]
        if x.producer.factors.kind == "reduce":
            return True
        # A scan's slices are written straight into their stack.
        if any(r.factors.kind not in _FUSED for r in readers):
            return True
        large = [size for y in needed if (size := size_of(y)) * 16 >= size_of(x)]
        return len(set(readers)) > 1 and sum(large) > size_of(x)

    def _add_kernel(self, node: Node, needed: set[Tensor], stored: list[Tensor]) -> None:
        arrays = (*node.inputs, *node.outputs)
        extent = max(math.prod(x.shape) for x in arrays)  # A slice reads no more than it gives.
        self.traffic[node] = sum(min(size_of(x), extent * x.itemsize) for x in (*needed, *stored))
        for x in needed:
            self.reads.setdefault(x, []).append((node, None))
        # cuBLAS adds its product to another array in place.
        if node.name in ("add", "add_any"):
            for x in (self.roots[y] for y in node.inputs if y.producer):
                if x.producer.name == "dot_general" and len(self._readers[x]) == 1:
                    self.traffic[node] = max(0, self.traffic[node] - 2 * size_of(x))
                    self.reads.pop(x, None)
                    break
