"""Show that rows are tokens' choices sorted by expert, and that they are put back afterwards."""

import jax
import numpy as np

from jshard.ir.program import Op, Value
from jshard.recognition.constants import flat_values, number_of
from jshard.recognition.graph import Graph
from jshard.recognition.labels import one_hot_labels
from jshard.recognition.notes import NearMiss
from jshard.recognition.views import contiguous, keeps_order


class Sorting:
    """`order` is the `argsort` of `choices`, flattened, which have `top_k` for each token."""

    def __init__(self, graph: Graph, lookup: Op, experts: int) -> None:
        """`lookup` is the gather that makes the sorted rows."""
        self._graph, self._experts = graph, experts
        sort = next(graph.earlier(lookup.inputs[1], "sort"), None)
        if sort is None or not self._is_argsort(sort):
            raise NearMiss("routing")
        self._sorted, self._order = sort.outputs
        self.choices, self.count = self._before_reshapes(sort.inputs[0]), self._order.size
        chooser = graph.producers.get(self.choices)
        if chooser and chooser.name == "top_k" and chooser.outputs[1] is self.choices:
            axis, self.top_k = chooser.params.get("axis", -1), chooser.params["k"]
        elif chooser and chooser.name == "argmax":
            [axis], self.top_k = chooser.params["axes"], 1
        else:
            raise NearMiss("routing")
        shape = chooser.inputs[0].shape
        if axis % len(shape) != len(shape) - 1 or shape[-1] != experts:
            raise NearMiss("routing")

    def repeats(self, indices: Value) -> int | None:
        """1 for `order`, and `top_k` for `order // top_k`, which has the rows' tokens."""
        rows = np.arange(self.count, dtype=self._order.dtype)
        if (values := flat_values(self._graph, indices, {self._order: rows})) is None:
            return None
        return next((n for n in (1, self.top_k) if np.array_equal(values, rows // n)), None)

    def is_inverse(self, indices: Value) -> bool:
        graph, rows = self._graph, np.arange(self.count, dtype=self._order.dtype)
        for op in (*graph.earlier(indices, "sort"), *graph.earlier(indices, "scatter")):
            if op.name == "sort":
                is_inverse = self._is_argsort(op) and op.inputs[0] is self._order
            else:
                is_inverse = self.scatters(op) == 1 and self._counts(op.inputs[2])
            values = flat_values(graph, indices, {op.outputs[-1]: rows})
            if is_inverse and values is not None and np.array_equal(values, rows):
                return True
        return False

    def gathers(self, op: Op | None) -> int | None:
        """`repeats`, if it takes whole rows."""
        return self.repeats(op.inputs[1]) if op and takes_rows(op) else None

    def scatters(self, op: Op) -> int | None:
        return self.repeats(op.inputs[1]) if _puts_rows(op) else None

    def has_sizes(self, sizes: Value) -> bool:
        """Whether it counts each expert's rows, as `bincount` or a sum of one-hot rows does."""
        graph, ids = self._graph, np.arange(self._experts, dtype=self.choices.dtype)
        op = graph.producers.get(self._before_reshapes(sizes))
        if op and op.name == "scatter-add" and _puts_rows(op):
            labels = op.inputs[1]
            is_count = [number_of(graph, x) for x in op.inputs[::2]] == [0, 1]
        elif op and op.name == "reduce_sum":
            dims = contiguous(op.inputs[0].shape)
            if (hot := one_hot_labels(graph, op.inputs[0], dims)) is None:
                return False
            kept = [dim for i, dim in enumerate(dims) if i not in op.params["axes"] and dim]
            is_exact = op.outputs[0].itemsize >= 4 and self.count < 2**24
            is_each_once = op.inputs[0].size == self.count * self._experts
            labels, is_count = hot.source, kept == [hot.axis] and is_exact and is_each_once
        else:
            return False
        own = (flat_values(graph, labels, {x: ids}) for x in (self.choices, self._sorted))
        is_choices = any(x is not None and np.array_equal(x, ids) for x in own)
        return is_count and labels.size == self.count and is_choices

    def _is_argsort(self, op: Op) -> bool:
        is_pair = len(op.inputs) == 2 and op.params["num_keys"] == 1
        return is_pair and len(op.inputs[0].shape) == 1 and self._counts(op.inputs[1])

    def _counts(self, x: Value) -> bool:
        values = flat_values(self._graph, x, {})
        return values is not None and np.array_equal(values, np.arange(x.size))

    def _before_reshapes(self, x: Value) -> Value:
        while op := self._graph.producers.get(x):
            is_exact = op.name == "convert_element_type" and x.itemsize >= 4
            if not (is_exact or keeps_order(op)):
                break
            x = op.inputs[0]
        return x


def takes_rows(op: Op) -> bool:
    """Whether it is `x[indices]`, for one dimension of indices."""
    if op.name != "gather":
        return False
    x, indices = op.inputs
    rows = jax.lax.GatherDimensionNumbers(tuple(range(1, len(x.shape))), (0,), (0,))
    is_whole = op.params["slice_sizes"] == (1, *x.shape[1:]) and len(indices.shape) == 2
    return is_whole and op.params["dimension_numbers"] == rows


def _puts_rows(op: Op) -> bool:
    x, indices, updates = op.inputs
    rows = jax.lax.ScatterDimensionNumbers(tuple(range(1, len(x.shape))), (0,), (0,))
    is_whole = updates.shape[1:] == x.shape[1:] and len(indices.shape) == 2
    return is_whole and op.params["dimension_numbers"] == rows
