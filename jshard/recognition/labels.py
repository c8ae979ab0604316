"""Show that a gather, or a product with one-hot rows, picks one score from each row."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ir.program import Op, Value
from jshard.recognition.constants import flat_values
from jshard.recognition.graph import Graph, View, converted
from jshard.recognition.views import (
    Dim,
    Dims,
    Piece,
    contiguous,
    is_broadcast,
    merged,
    rearranged,
    size_of,
)


@dataclasses.dataclass(frozen=True)
class Labels:
    source: Value
    axis: Dim  # of the scores, which they index
    dims: Dims  # of the rows, among the scores'
    outside: float | None  # what is picked by a label out of range, or None if it is clamped
    steps: tuple[tuple[Dims, Dims], ...] = ()  # from `source`, each for `rearranged`

    def read(self, x: jax.Array, rows: Dims) -> jax.Array:
        for have, want in self.steps:
            x = rearranged(x, have, want)
        return rearranged(x, self.dims, rows)


def gathered_labels(graph: Graph, op: Op, dims: Dims) -> Labels | None:
    """As from `take_along_axis`, or from indexing with an `arange` for each other dimension."""
    numbers, indices = op.params["dimension_numbers"], op.inputs[1]
    is_filled = op.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    if set(op.params["slice_sizes"]) != {1} or (
        is_filled and not np.isnan(op.params["fill_value"])
    ):
        return None
    parts, joining = [indices], graph.producers.get(indices)
    if joining and joining.name == "concatenate" and indices.shape[-1] > 1:
        parts = joining.inputs
    if [x.shape for x in parts] != [(*indices.shape[:-1], 1)] * indices.shape[-1]:
        return None
    # For each dimension of the indices, the operand's that it goes along.
    along = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    found = []
    for dim, part in zip(numbers.start_index_map, parts, strict=True):
        position = _counts_along(graph, graph.view(part), size_of(dims[dim]))
        if position is None or position in along:
            found.append((dim, part))
        else:
            along[position] = dim
    if len(found) != 1 or (indices.dtype.itemsize > 4 and indices.dtype != np.int64):
        return None
    [(dim, part)] = found
    rows = tuple(dims[along[i]] if i in along else () for i in range(len(part.shape)))
    is_whole = math.prod(map(size_of, rows)) * size_of(dims[dim]) == op.inputs[0].size
    if not is_whole or tuple(map(size_of, rows)) != part.shape:
        return None
    return Labels(part, dims[dim], rows, math.nan if is_filled else None)


def one_hot_labels(graph: Graph, hot: Value, dims: Dims) -> Labels | None:
    """`hot` meets scores of `dims`, element by element."""
    view = graph.view(hot, converted)
    op = graph.producers.get(view.source)
    if not op or op.name != "eq" or hot.shape != tuple(map(size_of, dims)):
        return None
    whole = contiguous(view.source.shape)
    for counter, labels in (op.inputs, op.inputs[::-1]):
        if not jnp.issubdtype(labels.dtype, jnp.integer) or len(labels.shape) != len(whole):
            continue
        own = graph.view(labels)
        for i, size in enumerate(view.source.shape):
            is_counted = size > 1 and _counts_along(graph, graph.view(counter), size) == i
            if is_counted and is_broadcast(own.dims[i]) and whole[i] in view.dims:
                axis, sizes = view.dims.index(whole[i]), view.source.shape
                spread = tuple(
                    x or merged([Piece(n, 0)]) for x, n in zip(own.dims, sizes, strict=True)
                )
                steps = (
                    (contiguous(own.source.shape), _without(spread, i)),
                    (_without(whole, i), _without(view.dims, axis)),
                )
                return Labels(own.source, dims[axis], _without(dims, axis), 0, steps)
    return None


def _counts_along(graph: Graph, view: View, size: int) -> int | None:
    """The dimension along which an array is `arange(size)`."""
    values = flat_values(graph, view.source, {}) if view.source.size == size else None
    if values is None or not np.array_equal(values, np.arange(size)):
        return None
    return view.dims.index(line) if (line := (Piece(size, 1),)) in view.dims else None


def _without(dims: Dims, i: int) -> Dims:
    return dims[:i] + dims[i + 1 :]
