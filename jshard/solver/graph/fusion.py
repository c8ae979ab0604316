"""Which arrays reach memory, once XLA has fused the elementwise operations into kernels."""

import collections
import itertools
import math

import jax

from jshard.solver.graph.nodes import Graph, Node, Tensor

_FUSED = ("view", "fused", "reduce")
# XLA keeps these for the backward pass, as in a GELU, where it computes any other again.
_SLOW = ("erf", "erfc") if jax.__version_info__ < (0, 12) else ()
_SLOW_IN_HALF = ("tanh",)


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

        self._kernels = self._find_kernels(graph, fenced)
        sources: dict[Tensor, set[Tensor]] = {}
        for node in graph.nodes:
            if node.factors.kind == "view":
                continue
            if node.factors.kind not in _FUSED:
                self.reads.update((x, []) for x in node.outputs)
                continue
            inputs = [self.roots[x] for x in node.inputs if x.producer]
            needed = {y for x in inputs for y in sources.get(x, (x,))}
            ends_chain = any(x in sources for x in inputs)
            stored = [x for x in node.outputs if self._is_stored(x, needed, ends_chain)]
            sources.update((x, needed) for x in node.outputs if x not in stored)
            self.reads.update((x, []) for x in stored)
            if stored:
                self._add_kernel(node, needed, stored)
        for node in graph.nodes:
            for slot, x in enumerate(node.inputs if node.factors.kind not in _FUSED else ()):
                if x.producer:
                    self.reads.setdefault(self.roots[x], []).append((node, slot))

    def _find_kernels(self, graph: Graph, fenced: set[Tensor]) -> dict[Tensor, set[Tensor]]:
        """For each fused array, up to two of the arrays that have to be stored and that need it."""
        kernels: dict[Tensor, set[Tensor]] = {}
        for node in reversed(graph.nodes):
            for x in node.outputs if node.factors.kind in ("fused", "reduce") else ():
                readers = self._readers[x]
                # A scan's slices are written straight into their stack.
                is_needed = any(reader.factors.kind not in _FUSED for reader in readers)
                if is_needed or x in fenced or node.factors.kind == "reduce":
                    kernels[x] = {x}
                    continue
                ends = {end for reader in readers for y in reader.outputs for end in kernels[y]}
                kernels[x] = set(itertools.islice(ends, 2))
        return kernels

    def _is_stored(self, x: Tensor, needed: set[Tensor], ends_chain: bool) -> bool:
        if len(self._kernels[x]) < 2 or len(set(self._readers[x])) < 2:
            return x in self._kernels[x]
        slow = _SLOW + _SLOW_IN_HALF * (x.itemsize < 4)
        large = [size for y in needed if (size := size_of(y)) * 16 >= size_of(x)]
        return sum(large) > size_of(x) or (ends_chain and x.producer.name in slow)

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
