"""A softmax or a cross-entropy in whatever form it is written, followed by algebra.

Each value that follows from the scores is a sum of atoms, or the exponential of one. The atoms are
the scores, their log-sum-exp, the score at a label, and shifts like the maximum, which must cancel.
"""

import collections
import heapq
from typing import Any, NamedTuple

from jshard.ir.primitives import ELEMENTWISE
from jshard.ir.program import Op, Value
from jshard.recognition.constants import number_of, scaling_of
from jshard.recognition.graph import Graph, is_cast
from jshard.recognition.labels import Labels, gathered_labels, one_hot_labels
from jshard.recognition.notes import NearMiss
from jshard.recognition.scores import Scores, is_hint
from jshard.recognition.views import Dim, Dims, are_apart, is_broadcast, moved, reshaped, size_of

SCORES, LSE, PICKED = "scores", "lse", "picked"
LABELLED_LSE = (
    "labelled lse"  # which is 0 where a one-hot row has no 1, as the picked score then is
)


class Form(NamedTuple):
    dims: Dims
    atoms: dict[Any, float]
    is_exponential: bool = False
    is_one_hot: bool = False  # multiplied by the labels, and yet to be summed

    @property
    def is_shift(self) -> bool:
        return not self.is_exponential and all(isinstance(x, Value) for x in self.atoms)


class Softmax:
    """`exits` are the values that something outside the algebra reads, with those readers."""

    def __init__(self, graph: Graph, scores: Scores) -> None:
        self._graph, self.narrowest = graph, scores.narrowest
        self.axis: Dim | None = None
        self.labels: Labels | None = None
        self.forms = {scores.value: Form(scores.dims, {SCORES: 1})}
        self.exits: dict[Value, list[Op]] = collections.defaultdict(list)
        waiting, seen = sorted(graph.positions[op] for op in graph.readers[scores.value]), set()
        while waiting:
            if (op := graph.ops[heapq.heappop(waiting)]) in seen:
                continue
            seen.add(op)
            if len(op.outputs) == 1 and (form := self._form(op)):
                self.forms[op.outputs[0]] = form
                for reader in graph.readers[op.outputs[0]]:
                    heapq.heappush(waiting, graph.positions[reader])
            else:
                for x in dict.fromkeys(x for x in op.inputs if x in self.forms):
                    self.exits[x].append(op)
        self.exits |= {x: self.exits.get(x, []) for x in self.forms if x in graph.outputs}

    def _form(self, op: Op) -> Form | None:
        forms = [self.forms.get(x) for x in op.inputs]
        first, result = forms[0], op.outputs[0]
        if first and (dims := self._moved(first.dims, op)) is not None:
            return first._replace(dims=dims)
        if first and is_cast(op):
            self.narrowest = min(self.narrowest, result.itemsize)
            return first
        if first and op.name in ("reduce_sum", "reduce_max"):
            return self._reduced(op, first)
        if first and op.name == "gather":
            return self._gathered(op, first)
        if op.name == "dot_general":
            return self._times_ones(op, int(first is None))
        known = [form for form in forms if form]
        is_elementwise = op.name in (*ELEMENTWISE, "add", "sub", "neg", "stop_gradient")
        if not is_elementwise or (dims := _aligned(known, result)) is None:
            return None
        if all(x.is_shift for x in known) and op.name not in ("add", "sub", "neg"):
            # Another array could vary along a broadcast, and a shift must not.
            is_narrow = all(piece.stride for dim in dims for piece in dim)
            return Form(dims, {result: 1}) if is_narrow else None
        form = self._alone(op, known[0]) if len(known) == 1 else _joined(op, *known)
        return form and form._replace(dims=dims)

    def _moved(self, dims: Dims, op: Op) -> Dims | None:
        if op.name == "gather" and op.params["slice_sizes"] == op.inputs[0].shape:
            is_whole = op.inputs[1].size == 1 and number_of(self._graph, op.inputs[1]) == 0
            return reshaped(dims, op.outputs[0].shape) if is_whole else None
        return dims if is_hint(op) else moved(dims, op)

    def _times_ones(self, op: Op, side: int) -> Form | None:
        """BERT multiplies by a mask of heads, which is all ones."""
        summed, batch = (own[side] for own in op.params["dimension_numbers"])
        form, other = self.forms[op.inputs[side]], op.inputs[1 - side]
        if summed or len(other.shape) != len(batch) or number_of(self._graph, other) != 1:
            return None
        rest = (dim for i, dim in enumerate(form.dims) if i not in batch)
        return form._replace(dims=(*(form.dims[i] for i in batch), *rest))

    def _alone(self, op: Op, form: Form) -> Form | None:
        """With no other operand that follows from the scores."""
        if form.is_exponential:
            if op.name == "div" and number_of(self._graph, op.inputs[0]) == 1:
                return form._replace(atoms=_sum({}, form.atoms, -1))
            return {"log": form._replace(is_exponential=False), "abs": form}.get(op.name)
        if op.name == "exp" and not form.is_one_hot:
            return form._replace(is_exponential=True)
        if scaling := (None, -1.0) if op.name == "neg" else scaling_of(self._graph, op):
            return form._replace(atoms=_sum({}, form.atoms, scaling[1]))
        if SCORES not in form.atoms or form.is_one_hot:
            return None
        others = [x for x in op.inputs if x not in self.forms]
        is_chosen = op.name == "select_n" and op.inputs[2:] and op.inputs[-1] in self.forms
        is_product = op.name == "mul" or (is_chosen and number_of(self._graph, op.inputs[1]) == 0)
        if is_product and self._takes(one_hot_labels(self._graph, others[0], form.dims)):
            return form._replace(is_one_hot=True)
        return None

    def _reduced(self, op: Op, form: Form) -> Form | None:
        axes = op.params["axes"]
        reduced = [form.dims[i] for i in axes if form.dims[i]]
        dims = tuple(dim for i, dim in enumerate(form.dims) if i not in axes)
        if SCORES not in form.atoms or len(reduced) != 1 or is_broadcast(reduced[0]):
            return None
        if op.name == "reduce_max":
            is_shift = not form.is_one_hot and self._is_axis(reduced[0])
            return Form(dims, {op.outputs[0]: 1}) if is_shift else None
        if form.is_one_hot:
            atoms = summed_over_labels(form)
            return Form(dims, atoms) if atoms and self._is_axis(reduced[0]) else None
        if form.is_exponential and form.atoms[SCORES] == 1 and self._is_axis(reduced[0]):
            return Form(dims, _instead_of_scores(form, LSE), is_exponential=True)
        return None

    def _gathered(self, op: Op, form: Form) -> Form | None:
        if SCORES not in form.atoms or form.is_one_hot or op.inputs[1] in self.forms:
            return None
        labels = gathered_labels(self._graph, op, form.dims)
        if not labels or not self._takes(labels):
            return None
        dims = reshaped(labels.dims, op.outputs[0].shape)
        atoms = _instead_of_scores(form, PICKED)
        return None if dims is None else Form(dims, atoms, form.is_exponential)

    def _takes(self, labels: Labels | None) -> bool:
        if not labels or self.labels not in (None, labels) or not self._is_axis(labels.axis):
            return False
        self.labels = labels
        return True

    def _is_axis(self, dim: Dim) -> bool:
        self.axis = self.axis or dim
        return dim == self.axis


def summed_over_labels(form: Form) -> dict[Any, float] | None:
    names = {SCORES: PICKED, LSE: LABELLED_LSE}
    return (
        {names[x]: n for x, n in form.atoms.items()} if form.atoms.keys() <= names.keys() else None
    )


def blame(softmax: Softmax) -> NearMiss:
    """For exits that are not those of the pattern."""
    is_read = len(softmax.exits) > 1 or any(len(ops) != 1 for ops in softmax.exits.values())
    return NearMiss("read" if is_read else "changed")


def _joined(op: Op, a: Form, b: Form, *others: Form) -> Form | None:
    signs = {"mul": 1, "div": -1} if a.is_exponential else {"add": 1, "sub": -1}
    is_alike = a.is_exponential == b.is_exponential and not (a.is_one_hot or b.is_one_hot)
    if op.name not in signs or not is_alike:
        return None
    return a._replace(atoms=_sum(a.atoms, b.atoms, signs[op.name]))


def _sum(a: dict[Any, float], b: dict[Any, float], factor: float) -> dict[Any, float]:
    total = {x: a.get(x, 0) + factor * b.get(x, 0) for x in a | b}
    return {x: n for x, n in total.items() if n}


def _instead_of_scores(form: Form, atom: str) -> dict[Any, float]:
    return _sum(form.atoms, {SCORES: -1, atom: 1}, form.atoms[SCORES])


def _aligned(forms: list[Form], result: Value) -> Dims | None:
    """Those of an elementwise result, if its operands have each row in the same place."""
    if any(len(form.dims) != len(result.shape) for form in forms):
        return None
    dims = []
    for own in zip(*(form.dims for form in forms), strict=True):
        if len(real := {dim for dim in own if not is_broadcast(dim)}) > 1:
            return None
        dims.append(real.pop() if real else max(own))
    pieces = [piece for dim in dims for piece in dim if piece.stride]
    is_whole = tuple(map(size_of, dims)) == result.shape
    return tuple(dims) if is_whole and are_apart(pieces) else None
