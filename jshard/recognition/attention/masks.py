"""What an array of queries x keys holds, shown from how it is made and never by making it."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ir.program import Op, Value
from jshard.recognition.constants import (
    COMPARISONS,
    DEEPEST,
    FUNCTIONS,
    UNCHANGED,
    computed,
    constant_of,
    number_of,
)
from jshard.recognition.graph import Graph
from jshard.recognition.notes import NearMiss
from jshard.recognition.views import keeps_order

BATCH, QUERY, KEY, AGE, OTHER = "batch", "query", "key", "age", "other"


class At(NamedTuple):
    """Where a score reads one dimension: at its own number along `axis`, plus `offset`."""

    axis: str | None = None
    offset: int = 0


Index = tuple[At, ...]


class Known(NamedTuple):
    """One number, or one for each query, key or age. Ages go from the last key's at query 0."""

    axis: str | None
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Data:
    """A number for each query or each key of each example, known only when the step runs."""

    source: Value = dataclasses.field(compare=False)
    index: Index
    dtype: Any
    steps: tuple[tuple[str, Any], ...] = ()  # each a comparison with a number, or a cast

    @property
    def axis(self) -> str:
        return QUERY if any(at.axis == QUERY for at in self.index) else KEY

    def then(self, name: str, operand: Any) -> "Data":
        dtype = operand if name == "cast" else np.dtype(bool)
        return dataclasses.replace(self, dtype=dtype, steps=(*self.steps, (name, operand)))

    def read(self, x: jax.Array, sizes: dict[str, int]) -> jax.Array:
        """`[batch, queries]` or `[batch, keys]`."""
        x = jnp.asarray(x)[_slices(self.index, sizes)]
        axes = [at.axis for at in self.index if at.axis]
        x = x.T if axes[1:] == [BATCH] else x
        x = x.reshape([sizes[axis] if axis in axes else 1 for axis in (BATCH, self.axis)])
        for name, operand in self.steps:
            x = x.astype(operand) if name == "cast" else COMPARISONS[name](x, operand)
        return jnp.broadcast_to(x, (sizes[BATCH], sizes[self.axis]))


# True at some ages, or where a boolean is, or where a query's number is the key's.
Condition = np.ndarray | Data | tuple[Data, Data]


class Choice(NamedTuple):
    """`yes` where all the conditions hold, and elsewhere `no`."""

    conditions: tuple[Any, ...]
    yes: np.ndarray
    no: np.ndarray

    def where(self, is_yes: bool) -> tuple[Condition, ...]:
        if is_yes:
            return self.conditions
        only, *others = self.conditions
        if others or isinstance(only, tuple):
            raise NearMiss("mask")
        return (only.then("eq", False) if isinstance(only, Data) else ~only,)


Term = Known | Data | Choice
_TRUE, _FALSE = np.asarray(True), np.asarray(False)


class MaskReader:
    """`sizes` are those of the batch, the queries and the keys."""

    def __init__(self, graph: Graph, sizes: dict[str, int]) -> None:
        self._graph, self._sizes = graph, sizes
        self._read: dict[tuple[Value, Index], Term | None] = {}

    def read(self, x: Value, index: Index, depth: int = 0) -> Term:
        index = tuple(at if size > 1 else At() for at, size in zip(index, x.shape, strict=False))
        if (x, index) not in self._read:
            try:
                self._read[x, index] = self._follow(x, index, depth + 1)
            except NearMiss:
                axes = {at.axis for at in index}
                is_data = OTHER not in axes and not {QUERY, KEY} <= axes
                self._read[x, index] = _from_data(Data(x, index, x.dtype)) if is_data else None
        if (term := self._read[x, index]) is None:
            raise NearMiss("mask")
        return term

    def _follow(self, x: Value, index: Index, depth: int) -> Term:
        op = self._graph.sources.get(x)
        if op is None or depth > DEEPEST:
            return self._constant(constant_of(self._graph, x), index)
        if op.name == "iota":
            at = index[op.params["dimension"]]
            line = np.arange(x.shape[op.params["dimension"]]).astype(x.dtype)
            return self._constant(line, (at,))
        if op.name in FUNCTIONS:
            return self._elementwise(op, [self.read(y, index, depth) for y in op.inputs])
        index = self._of_operand(op, index)
        return self.read(op.inputs[0], index, depth)

    def _of_operand(self, op: Op, index: Index) -> Index:
        if op.name in UNCHANGED:
            return index
        if op.name == "broadcast_in_dim":
            return tuple(index[i] for i in op.params["broadcast_dimensions"])
        if op.name == "transpose":
            return tuple(index[i] for i in np.argsort(op.params["permutation"]))
        if keeps_order(op):
            before, after = (_extents(x.shape) for x in (op.inputs[0], op.outputs[0]))
            return tuple(index[after.index(x)] if x in after else At(OTHER) for x in before)
        starts = self._starts(op)
        return tuple(At(at.axis, at.offset + n) for at, n in zip(index, starts, strict=True))

    def _starts(self, op: Op) -> list[int]:
        if op.name == "slice" and set(op.params["strides"] or ()) <= {1}:
            return list(op.params["start_indices"])
        starts = [number_of(self._graph, x) for x in op.inputs[1:]]
        if op.name != "dynamic_slice" or None in starts:
            raise NearMiss("mask")
        room = np.subtract(op.inputs[0].shape, op.outputs[0].shape)
        return np.clip(np.array(starts, int), 0, room).tolist()

    def _constant(self, array: np.ndarray | None, index: Index) -> Term:
        if array is None:
            raise NearMiss("mask")
        array, axes = array[_slices(index, self._sizes)], [at.axis for at in index if at.axis]
        first = array[tuple(slice(None if axis in (QUERY, KEY) else 1) for axis in axes)]
        if first.size < array.size and (array != first).any():
            raise NearMiss("mask")
        axes, array = [axis for axis in axes if axis in (QUERY, KEY)], np.squeeze(first)
        if len(axes) < 2:
            return _known(next(iter(axes), None), array)
        array = array if axes[0] == QUERY else array.T
        if (array[1:, 1:] != array[:-1, :-1]).any():
            raise NearMiss("mask")
        return _known(AGE, np.concatenate([array[0, ::-1], array[1:, 0]]))

    def _elementwise(self, op: Op, terms: list[Term]) -> Term:
        varying = [x for x in terms if not _is_number(x)]
        if known := [x for x in terms if isinstance(x, Known)] if _are(Known, varying) else []:
            axes = {x.axis for x in known} - {None}
            if len(axes) < 2:
                return _known(next(iter(axes), None), computed(op, *(x.values for x in known)))
            if axes == {QUERY, KEY} and len(known) == 2:
                return self._by_age(op, *known)
        if _are(Data, varying):
            return _of_data(op, terms)
        return _of_choices(op, terms)

    def _by_age(self, op: Op, a: Known, b: Known) -> Known:
        """Of a query's position and a key's, each shifted by some number."""
        left, right = (x.values.astype(np.float64) for x in (a, b))
        right = -right if op.name == "add" else right
        slopes = {*np.unique(np.diff(left)), *np.unique(np.diff(right))}
        if slopes not in ({1}, {-1}) or op.name not in (*COMPARISONS, "add", "sub"):
            raise NearMiss("mask")
        ages = np.arange(1 - self._sizes[KEY], self._sizes[QUERY])
        apart = left[0] - right[0] + slopes.pop() * (ages if a.axis == QUERY else -ages)
        if op.name not in COMPARISONS and not jnp.issubdtype(op.outputs[0].dtype, jnp.floating):
            apart = apart.astype(np.int64)  # So that an unsigned difference wraps.
        return _known(AGE, computed(op, apart, np.zeros((), apart.dtype)))


def as_choice(term: Term) -> Choice:
    if isinstance(term, Choice):
        return term
    if isinstance(term, Known) and term.axis in (AGE, None):
        is_first = term.values == (yes := term.values.flat[0])
        if not term.axis:
            return Choice((), yes, yes)
        if (others := term.values[~is_first]).size and (others == others[0]).all():
            return Choice((is_first,), yes, others[0])
    raise NearMiss("mask")


def _of_choices(op: Op, terms: list[Term]) -> Term:
    """The result is a choice if just one combination of theirs differs from the others."""
    choices = [as_choice(term) for term in terms]
    by_result: dict[Any, list[tuple[bool, ...]]] = {}
    for case in itertools.product(*((True, False) if x.conditions else (True,) for x in choices)):
        operands = (np.asarray(x.yes if y else x.no) for x, y in zip(choices, case, strict=True))
        by_result.setdefault(computed(op, *operands)[()], []).append(case)
    if len(by_result) == 1:
        return Known(None, np.asarray(*by_result))
    (yes, cases), *others = sorted(by_result.items(), key=lambda item: len(item[1]))
    if len(cases) > 1 or len(others) > 1:
        raise NearMiss("mask")
    conditions = (x.where(is_yes) for x, is_yes in zip(choices, cases[0], strict=True))
    return Choice(tuple(itertools.chain(*conditions)), yes, others[0][0])


def _of_data(op: Op, terms: list[Any]) -> Term:
    if op.name == "convert_element_type":
        return _from_data(terms[0].then("cast", op.outputs[0].dtype))
    if op.name in COMPARISONS and _is_number(terms[1]):
        return _from_data(terms[0].then(op.name, terms[1].values[()]))
    if op.name in ("eq", "ne") and _are(Data, terms):
        query, key = sorted(terms, key=lambda x: x.axis == KEY)
        is_whole = jnp.issubdtype(key.dtype, jnp.integer) and key.dtype.itemsize <= 4
        if is_whole and (query.axis, key.axis) == (QUERY, KEY):
            return Choice(((query, key),), np.asarray(op.name == "eq"), np.asarray(op.name == "ne"))
    raise NearMiss("mask")


def _from_data(data: Data) -> Term:
    return Choice((data,), _TRUE, _FALSE) if data.dtype == bool else data


def _known(axis: str | None, values: np.ndarray) -> Known:
    is_constant = (values == values.flat[0]).all()
    return Known(None, np.asarray(values.flat[0])) if is_constant else Known(axis, values)


def _is_number(term: Term) -> bool:
    return isinstance(term, Known) and term.axis is None


def _are(kind: type, terms: list[Term]) -> bool:
    return all(isinstance(term, kind) for term in terms)


def _slices(index: Index, sizes: dict[str, int]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if axis == OTHER else slice(offset, offset + sizes[axis]) if axis else offset
        for axis, offset in index
    )


def _extents(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(math.prod(shape[:i]), size) for i, size in enumerate(shape)]
