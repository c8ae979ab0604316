"""Two matmuls with a softmax between them become `jshard.nn.attention`."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.program import Op, Value, single
from jshard.nn.self_attention import takes_plain_tiles
from jshard.recognition.attention.masks import BATCH, KEY, QUERY
from jshard.recognition.attention.visibility import Visibility, read_visibility
from jshard.recognition.constants import scaling_of
from jshard.recognition.graph import Graph, View, is_cast
from jshard.recognition.notes import NearMiss
from jshard.recognition.scores import Scores, check_precision, is_on_cpu
from jshard.recognition.softmax import LSE, SCORES, Softmax, blame
from jshard.recognition.views import (
    Dim,
    Dims,
    Piece,
    bounds_of,
    contiguous,
    cut,
    merged,
    paired,
    rearranged,
    size_of,
    taken,
)
from jshard.sharding.scope import current_scope

# Fewer queries than this, and than keys, are a step of decoding, which a flash kernel would slow.
_FEWEST_QUERIES = 64
_MOST_WHOLE_SCORES = 2**29  # on a device: 2 GiB in float32


@dataclasses.dataclass(frozen=True)
class Attention:
    """A function of the arrays that q, k and v are views of, and then of the mask's."""

    views: tuple[Dims, ...]
    out: Dims  # in the second matmul's result
    result: jax.ShapeDtypeStruct
    scale: float
    soft_cap: float | None
    visibility: Visibility

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        q, k, v = map(taken, arrays, self.views)
        out = self.visibility.attend(q, k, v, arrays[3:], self.scale, self.soft_cap)
        return rearranged(out, self.out, contiguous(self.result.shape)).astype(self.result.dtype)


def looks_like_attention(graph: Graph, matmul: Op, exponential: Op) -> bool:
    if not graph.activations.issuperset(matmul.inputs):
        return False
    (_, (batch, _)), shape = matmul.params["dimension_numbers"], matmul.outputs[0].shape
    fewer, more = sorted(math.prod(x.shape[i] for i in own) for x, own in _free(matmul))
    if fewer < 2 or fewer < min(more / 8, _FEWEST_QUERIES):
        return False
    if graph.rows > 1 and all(size % graph.rows for size in shape[: len(batch)]):
        return False
    second = next(graph.later(exponential.outputs[0], "dot_general"), None)
    names = graph.later(second.outputs[0], "name") if second else ()
    return second is not None and all(op.params["name"] != "jshard.attention" for op in names)


def as_attention(graph: Graph, first: Op) -> Op:
    scores = Scores(graph, first)
    softmax = Softmax(graph, scores)
    (weights, readers), *others = softmax.exits.items()
    form = softmax.forms[weights]
    is_softmax = form.is_exponential and form.atoms == {SCORES: 1, LSE: -1}
    is_summed = [op.name for op in readers] == ["dot_general"] and weights not in graph.outputs
    if others or not is_softmax or not is_summed or len(set(readers[0].inputs)) < 2:
        raise blame(softmax)
    [second] = readers
    check_precision(second)
    if scores.value.size != first.outputs[0].size or weights.size != scores.value.size:
        raise NearMiss("layout")
    assert softmax.axis
    frame = _Frame(graph, first, second, second.inputs.index(weights), form.dims, softmax.axis)
    sources = [view.source for view in frame.views]
    if softmax.narrowest < max(x.itemsize for x in sources):
        raise NearMiss("precision")
    scalings = [scaling_of(graph, op) for view in frame.views[:2] for op in view.skipped]
    scale = scores.scale * math.prod(scaling[1] for scaling in scalings if scaling)

    misses = []
    for batch, queries in frame.readings():
        try:
            axes = {BATCH: batch, QUERY: queries, KEY: softmax.axis}
            visibility = read_visibility(graph, scores, axes)
            *views, out = frame.arranged(batch, queries)
        except NearMiss as miss:
            misses.append(miss)
            continue
        _check_gain(views, sources, scores)
        result = second.outputs[0]
        run = Attention(tuple(views), out, result.abstract, scale, scores.cap, visibility)
        op = single("attention", [*sources, *visibility.sources], result, run)
        op.params = {"run": run, "length": size_of(queries)}
        return op
    raise misses[0] if misses else NearMiss("layout")


def _check_gain(views: list[Dims], sources: list[Value], scores: Scores) -> None:
    """Without cuDNN's kernel a GPU is quicker with whole scores, for as long as they fit."""
    scope, dtype = current_scope(), jnp.result_type(*(x.dtype for x in sources))
    if not scope or scope.for_solver or scope.axes.sequence or is_on_cpu():
        return
    q, k, v = (jax.ShapeDtypeStruct([*map(size_of, dims)], dtype) for dims in views)
    shards = scope.axes.batch_shards * scope.axes.size(scope.axes.tensor)
    if scores.value.size / shards <= _MOST_WHOLE_SCORES and takes_plain_tiles(
        scope, q, k, v, scores.cap
    ):
        raise NearMiss("kernel")


class _Frame:
    """Which dimension of the scores is which of q, k, v and the result."""

    def __init__(
        self, graph: Graph, first: Op, second: Op, side: int, weights: Dims, keys: Dim
    ) -> None:
        self._rows, scores = graph.rows, contiguous(first.outputs[0].shape)
        summed, batch = first.params["dimension_numbers"]
        free, rest = [own for _, own in _free(first)], iter(scores[len(batch[0]) :])
        among = [[next(rest) for _ in own] for own in free]
        of_keys = next((i for i in (0, 1) if [dim for dim in among[i] if dim] == [keys]), None)
        later_summed, later_batch = second.params["dimension_numbers"]
        if of_keys is None or [weights[i] for i in later_summed[side] if weights[i]] != [keys]:
            raise NearMiss("axis")
        of_queries, later_free = 1 - of_keys, [own for _, own in _free(second)]
        q, k = (_operand(graph, first.inputs[i], is_scaled=True) for i in (of_queries, of_keys))
        v = _operand(graph, second.inputs[1 - side], is_scaled=False)
        self.views = q, k, v

        result = contiguous(second.outputs[0].shape)
        rest = iter(result[len(later_batch[0]) :])
        in_result = [[next(rest) for _ in own] for own in later_free]
        # For each array, its dimensions that are the scores' too, each beside the scores' own.
        shared = [
            [
                *zip(
                    (*scores[: len(batch[i])], *among[i]),
                    _at(view.dims, (*batch[i], *free[i])),
                    strict=True,
                )
            ]
            for view, i in ((q, of_queries), (k, of_keys))
        ]
        both = [(*later_batch[i], *later_summed[i]) for i in (side, 1 - side)]
        shared.append([*zip(_at(weights, both[0]), _at(v.dims, both[1]), strict=True)])
        own = _at(weights, (*later_batch[side], *later_free[side]))
        shared.append([*zip(own, (*result[: len(later_batch[0])], *in_result[side]), strict=True)])
        self._strides = [[x for pair in pairs for x in paired(*pair)] for pairs in shared]
        widths = [_at(q.dims, summed[of_queries]), _at(k.dims, summed[of_keys])]
        widths += [_at(v.dims, later_free[1 - side]), in_result[1 - side]]
        self._widths = [merged(itertools.chain(*dims)) for dims in widths]
        self._keys, self._queries = keys, [dim for dim in among[of_queries] if dim]
        order = sorted(zip(batch[of_queries], scores, strict=False))
        self._batches = [dim for _, dim in order if dim]

    def readings(self) -> Iterator[tuple[Dim, Dim]]:
        """Which dimensions could be the batch and the queries, the likeliest first.

        Any reading that the mask allows gives the same result.
        """
        rows = self._rows
        batches: list[Dim] = (
            [dim for dim in self._batches if size_of(dim) % rows == 0] if rows > 1 else [()]
        )
        if len(self._batches) == len(batches) == 1 < rows:  # It may be joined to the heads.
            [(size, stride)] = batches[0]
            batches.insert(0, (Piece(rows, stride * size // rows),))
        queries = sorted(
            self._queries, key=lambda x: (size_of(x) != size_of(self._keys), -size_of(x))
        )
        return itertools.product(sorted(batches, key=lambda x: size_of(x) != rows), queries)

    def arranged(self, batch: Dim, queries: Dim) -> list[Dims]:
        """Of q, k, v and the result, each as `[batch, seq, heads, width]`."""
        bounds = bounds_of([*batch, *(piece for own in self._strides for piece, _ in own)])
        if any(high % low for low, high in itertools.pairwise(bounds)):
            raise NearMiss("layout")
        every, *named = (
            [x for piece in dim for x in cut(piece, bounds)]
            for dim in ((Piece(bounds[-1], 1),), batch, queries, self._keys)
        )
        if any(self._stride(2, x) for x in named[1]):  # Each query has values of its own.
            raise NearMiss("layout")
        heads = [x for x in every if not any(x in own for own in named)]
        kv_heads = [x for x in heads if self._stride(1, x) or self._stride(2, x)]
        heads = [*kv_heads, *(x for x in heads if x not in kv_heads)]
        of_queries, of_keys = (named[0], named[1], heads), (named[0], named[2], kv_heads)
        return [
            (*(merged(Piece(x.size, self._stride(i, x)) for x in own) for own in dims), width)
            for i, (dims, width) in enumerate(
                zip((of_queries, of_keys, of_keys, of_queries), self._widths, strict=True)
            )
        ]

    def _stride(self, array: int, atom: Piece) -> int:
        for (size, stride), own in self._strides[array]:
            if stride <= atom.stride < stride * size:
                return own * (atom.stride // stride)
        return 0


def _operand(graph: Graph, x: Value, *, is_scaled: bool) -> View:
    """From before any widening, since the kernel adds up in float32 anyway."""

    def through(op: Op) -> Value | None:
        if is_cast(op):
            return op.inputs[0] if op.inputs[0].itemsize < op.outputs[0].itemsize else None
        scaling = is_scaled and scaling_of(graph, op)
        return scaling[0] if scaling and 0 < scaling[1] < jnp.inf else None

    return graph.view(x, through)


def _free(matmul: Op) -> list[tuple[Value, list[int]]]:
    """Each operand, and its dimensions that the other lacks."""
    summed, batch = matmul.params["dimension_numbers"]
    return [
        (x, [i for i in range(len(x.shape)) if i not in (*summed[side], *batch[side])])
        for side, x in enumerate(matmul.inputs)
    ]


def _at(dims: Dims, positions: Any) -> list[Dim]:
    return [dims[i] for i in positions]
