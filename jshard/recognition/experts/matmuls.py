"""A sort by expert, `ragged_dot`s and the way back become `jshard.nn.routed_experts`."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.ir.program import Op, Value, single
from jshard.ir.tracing import jax_function_of
from jshard.nn.mixture.operation import routed_experts
from jshard.recognition.constants import COMPARISONS, DEEPEST, number_of, scaling_of
from jshard.recognition.experts.sorting import Sorting, takes_rows
from jshard.recognition.graph import Graph, is_cast
from jshard.recognition.notes import NearMiss
from jshard.recognition.scores import check_precision, is_hint
from jshard.recognition.views import (
    Dims,
    Piece,
    contiguous,
    is_broadcast,
    merged,
    moved,
    rearranged,
    reshaped,
)

_RAGGED = "ragged_dot_general"
# An expert's spare rows are zeros, whose results must be finite for a weight of 0 to clear them.
_FINITE = {*COMPARISONS, "add", "sub", "neg", "mul", "max", "min", "clamp", "select_n", "abs"}
_FINITE |= {"relu", "logistic", "tanh", "erf", "erfc", "square", "sin", "cos"}
_Steps = tuple[tuple[Dims, Dims], ...]  # each for `rearranged`


class _Call(NamedTuple):
    """Of a function in `jax.lax`, on other calls, numbers, and the results of the first matmuls."""

    name: str
    operands: tuple[Any, ...]

    def __call__(self, *wide: jax.Array) -> jax.Array:
        if self.name == "matmul":
            return wide[self.operands[0]]
        if self.name == "integer_pow":
            return self.operands[0](*wide) ** self.operands[1]
        arrays = (x(*wide) if callable(x) else jnp.full_like(wide[0], x) for x in self.operands)
        return getattr(jax.nn if self.name == "relu" else jax.lax, self.name)(*arrays)


@dataclasses.dataclass(frozen=True)
class Experts:
    """A function of the tokens, their choices, the stacks, and what the results are weighted by."""

    hidden: _Call
    columns: tuple[range, ...]  # of each stack but the last
    tokens: Dims
    weights: tuple[_Steps, ...]
    shape: tuple[int, int, int]  # batch, seq, top_k
    out: Dims
    result: jax.ShapeDtypeStruct

    def __call__(self, x: jax.Array, choices: jax.Array, *arrays: jax.Array) -> jax.Array:
        x = rearranged(x, contiguous(x.shape), self.tokens).reshape(*self.shape[:2], -1)
        count, weights = len(self.columns), jnp.ones(self.shape)
        for own, steps in zip(arrays[count + 1 :], self.weights, strict=True):
            for have, want in steps:
                own = rearranged(own, have, want)
            weights *= own.reshape(self.shape)
        stacks = [m[..., c.start : c.stop] for m, c in zip(arrays, self.columns, strict=False)]
        gate, up, down = stacks[0] if count > 1 else None, stacks[-1], arrays[count]
        hidden: Any = {"gating" if count > 1 else "activation": self.hidden}
        y = routed_experts(x, choices.reshape(self.shape), weights, gate, up, down, **hidden)
        whole = contiguous((math.prod(self.shape[:2]), self.shape[2], x.shape[-1]))
        return rearranged(y, whole[::2], self.out).astype(self.result.dtype)


def last_matmuls(graph: Graph) -> Iterator[Op]:
    for op in graph.program.ops:
        if op.name == _RAGGED and op.outputs[0].size and not any(_feeds_another(graph, op)):
            yield op


def _feeds_another(graph: Graph, op: Op) -> Iterator[Op]:
    passing = ("split", "custom_jvp_call")
    between = (
        x for name in passing for own in graph.later(op.outputs[0], name) for x in own.outputs
    )
    return (other for x in (op.outputs[0], *between) for other in graph.later(x, _RAGGED))


def as_experts(graph: Graph, down: Op) -> Op:
    hidden = _Hidden(graph, down)
    matmuls = [matmul for matmul, _ in hidden.columns]
    rows = {graph.view(op.inputs[0], _past_casts).source for op in matmuls}
    lookup = graph.producers.get(rows.pop()) if len(rows) == 1 else None
    if not lookup or not takes_rows(lookup) or lookup.outputs[0].shape != down.outputs[0].shape:
        raise NearMiss("routing")
    sorting = Sorting(graph, lookup, down.inputs[1].shape[0])
    for op in (*matmuls, down):
        check_precision(op)
        view = graph.view(op.inputs[0], _past_casts)
        is_in_order = view.dims == contiguous(view.source.shape)
        if not _is_plain(op) or not is_in_order or not sorting.has_sizes(op.inputs[2]):
            raise NearMiss("routing")

    tokens, width = sorting.count // sorting.top_k, down.outputs[0].shape[1]
    view, repeats = graph.view(lookup.inputs[0]), sorting.gathers(lookup)
    if not repeats or lookup.inputs[0].shape[0] * repeats != sorting.count:
        raise NearMiss("routing")
    dims = reshaped(view.dims, (tokens, sorting.top_k // repeats, width))
    if dims is None or not is_broadcast(dims[1]):
        raise NearMiss("routing")
    back = _WayBack(graph, sorting, down.outputs[0])
    batch = math.gcd(graph.rows, tokens)
    run = Experts(
        hidden.call,
        tuple(columns for _, columns in hidden.columns),
        dims[::2],
        tuple(steps for _, steps in back.weights),
        (batch, tokens // batch, sorting.top_k),
        back.dims,
        back.value.abstract,
    )
    stacks = [op.inputs[1] for op in (*matmuls, down)]
    inputs = [view.source, sorting.choices, *stacks, *(x for x, _ in back.weights)]
    dtype = matmuls[0].inputs[0].dtype
    op = single("experts", inputs, back.value, lambda x, *rest: run(x.astype(dtype), *rest))
    op.params = {"run": run, "dtype": dtype}
    return op


class _Hidden:
    """What the last matmul reads, as an elementwise function of the others' columns."""

    def __init__(self, graph: Graph, down: Op) -> None:
        self._graph, self._calls = graph, dict[Value, Any]()
        self.columns: list[tuple[Op, range]] = []
        self.call = self._read(down.inputs[0], down.inputs[0].shape, 0)
        if len(self.columns) not in (1, 2):
            raise NearMiss("hidden")
        wholes = [op.outputs[0] for op, _ in self.columns]
        for x in (*(x for x, call in self._calls.items() if callable(call)), *wholes):
            others = [op for op in graph.readers[x] if op is not down]
            if x in graph.outputs or any(
                self._calls.keys().isdisjoint(op.outputs) for op in others
            ):
                raise NearMiss("hidden")

    def _read(self, x: Value, shape: tuple[int, ...], depth: int) -> Any:
        if x not in self._calls:
            number = number_of(self._graph, x)
            self._calls[x] = self._call(x, shape, depth + 1) if number is None else number
        return self._calls[x]

    def _call(self, x: Value, shape: tuple[int, ...], depth: int) -> _Call:
        op = self._graph.producers.get(x)
        if op is None or x.shape != shape or depth > DEEPEST:
            raise NearMiss("hidden")
        if columns := self._columns(op, x):
            self.columns += [columns] * (columns not in self.columns)
            return _Call("matmul", (self.columns.index(columns),))
        name = "relu" if jax_function_of(op) == "relu" else op.name
        is_power = name == "integer_pow" and op.params["y"] > 0
        is_finite = name in _FINITE or is_power or scaling_of(self._graph, op)
        if not (is_finite or is_cast(op) or is_hint(op)):
            raise NearMiss("hidden")
        operands = tuple(self._read(y, shape, depth) for y in op.inputs)
        if is_cast(op) or is_hint(op):
            return operands[0]
        return _Call(name, (*operands, op.params["y"]) if name == "integer_pow" else operands)

    def _columns(self, op: Op, x: Value) -> tuple[Op, range] | None:
        """A gate and its up projection may be the halves of one matmul."""
        if op.name == _RAGGED:
            return op, range(x.shape[1])
        whole = self._graph.producers.get(op.inputs[0]) if op.inputs else None
        if not whole or whole.name != _RAGGED or x.shape[0] != op.inputs[0].shape[0]:
            return None
        if op.name == "split":
            start = sum(y.shape[1] for y in op.outputs[: op.outputs.index(x)])
        elif op.name == "slice" and set(op.params["strides"] or ()) <= {1}:
            start = op.params["start_indices"][1]
        else:
            return None
        return whole, range(start, start + x.shape[1])


class _WayBack:
    """From the sorted results to each token's weighted sum, which is `value`.

    `dims` are in `[tokens, top_k, width]`, once the rows are back in that order.
    """

    def __init__(self, graph: Graph, sorting: Sorting, results: Value) -> None:
        self._graph, self._sorting, self.value = graph, sorting, results
        self._whole = contiguous((sorting.count // sorting.top_k, sorting.top_k, results.shape[1]))
        self.dims, self.weights = contiguous(results.shape), list[tuple[Value, _Steps]]()
        is_summed = self._put_back()
        while not is_summed and sorting.top_k > 1:
            is_summed = self._add_up(self._next())

    def _next(self) -> Op:
        while op := self._graph.only_reader(self.value):
            self._operand, self.value = self.value, op.outputs[0]
            if op.inputs.count(self._operand) > 1:
                break
            if not (is_cast(op) or is_hint(op)):
                return op
        raise NearMiss("routing")

    def _put_back(self) -> bool:
        """Whether that also adds up each token's rows."""
        graph, sorting = self._graph, self._sorting
        while (op := self._next()).name == "mul":
            view = graph.view(self._other(op), _past_casts)
            lookup, line = graph.producers.get(view.source), contiguous([sorting.count])
            is_by_row = view.dims[:1] == line and view.source.size == sorting.count
            if not (lookup and is_by_row and sorting.gathers(lookup) == 1):
                raise NearMiss("routing")
            if lookup.inputs[0].size != sorting.count:
                raise NearMiss("routing")
            self.weights.append((lookup.inputs[0], ()))
        if takes_rows(op) and op.inputs[0] is self._operand and sorting.is_inverse(op.inputs[1]):
            return False
        is_put = op.name in ("scatter", "scatter-add") and op.inputs[2] is self._operand
        repeats = sorting.scatters(op) if is_put else None
        if not repeats or self.value.shape[0] * repeats != sorting.count:
            raise NearMiss("routing")
        is_onto_zeros = op.name == "scatter-add" and number_of(graph, op.inputs[0]) == 0
        if not is_onto_zeros and (op.name, repeats) != ("scatter", 1):
            raise NearMiss("routing")
        self.dims = self._whole[::2] if repeats > 1 else self.dims
        return repeats > 1

    def _add_up(self, op: Op) -> bool:
        choices = self._whole[1]
        if op.inputs[0] is self._operand and (dims := moved(self.dims, op)) is not None:
            self.dims = dims
        elif op.name == "mul" and self.value.shape == self._operand.shape:
            self._weigh(self._other(op), self.dims)
        elif op.name == "reduce_sum" and [self.dims[i] for i in op.params["axes"]] == [choices]:
            self.dims = tuple(dim for dim in self.dims if dim != choices)
            return True
        elif op.name == "dot_general":
            side = op.inputs.index(self._operand)
            summed, batch = op.params["dimension_numbers"]
            ours, theirs = ((*batch[i], *summed[i]) for i in (side, 1 - side))
            is_whole = len(theirs) == len(self._other(op).shape)
            if [self.dims[i] for i in summed[side]] != [choices] or not is_whole:
                raise NearMiss("routing")
            pairs = sorted(zip(theirs, ours, strict=True))
            self._weigh(self._other(op), tuple(self.dims[i] for _, i in pairs))
            free = [i for i in range(len(self.dims)) if i not in ours]
            self.dims = tuple(self.dims[i] for i in (*batch[side], *free))
            return True
        else:
            raise NearMiss("routing")
        return False

    def _weigh(self, x: Value, dims: Dims) -> None:
        """`x` meets results of `dims`, and must not vary along their width."""
        view, width = self._graph.view(x), self._whole[2]
        own = view.dims or ((),) * len(dims)
        rows = [(a, b) for a, b in zip(dims, own, strict=True) if a != width]
        pieces = itertools.chain(*(a for a, _ in rows))
        is_by_row = all(piece.stride >= width[0].size for piece in pieces) if width else True
        along_width = (b for a, b in zip(dims, own, strict=True) if a and a == width)
        if not is_by_row or not all(map(is_broadcast, along_width)):
            raise NearMiss("routing")
        spread = tuple(b or merged(Piece(n, 0) for n, _ in a) for a, b in rows)
        steps = (
            (contiguous(view.source.shape), spread),
            (tuple(a for a, _ in rows), self._whole[:2]),
        )
        self.weights.append((view.source, steps))

    def _other(self, op: Op) -> Value:
        return next(x for x in op.inputs if x is not self._operand)


def _past_casts(op: Op) -> Value | None:
    return op.inputs[0] if is_cast(op) or is_hint(op) else None


def _is_plain(op: Op) -> bool:
    """As `jax.lax.ragged_dot` makes it."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    is_plain = numbers.dot_dimension_numbers == (((1,), (1,)), ((), ()))
    is_plain &= (numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions) == ((0,), (0,))
    return is_plain and op.params["group_offset"] is None and len(op.inputs[1].shape) == 3
