"""A matmul with a vocabulary, and the cross-entropy of it, become `jshard.nn.cross_entropy`."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.ir.program import Op, Program, Value
from jshard.nn.head import cross_entropy
from jshard.nn.logits import capped
from jshard.recognition.constants import number_of
from jshard.recognition.graph import Graph, is_cast
from jshard.recognition.labels import Labels
from jshard.recognition.notes import NearMiss
from jshard.recognition.scores import Scores, is_hint
from jshard.recognition.softmax import (
    LABELLED_LSE,
    LSE,
    PICKED,
    Softmax,
    blame,
    summed_over_labels,
)
from jshard.recognition.views import Dims, contiguous, is_broadcast, moved, rearranged, taken

_ALIGNMENT = 8  # of a width, for cuBLAS


class _Exit(NamedTuple):
    """A number for each position that the rest of the loss reads, and the operations on it."""

    atoms: dict[Any, float]
    dims: Dims
    value: Value
    ops: list[Op]

    @property
    def result(self) -> Value:
        return self.ops[-1].outputs[0] if self.ops else self.value


def looks_like_head(graph: Graph, matmul: Op, exponential: Op) -> bool:
    """With logits for many positions of each example, and no fewer than the hidden states."""
    summed, batch = matmul.params["dimension_numbers"]
    is_read = [x in graph.activations for x in matmul.inputs]
    if graph.is_in_loop or batch[0] or len(summed[0]) != 1 or sum(is_read) != 1:
        return False  # In a loop, the model has made chunks of its own.
    side = is_read.index(True)
    x, head = matmul.inputs[side], matmul.inputs[1 - side]
    width = x.shape[summed[side][0]]
    positions = x.size // width
    first, *others = [n for i, n in enumerate(x.shape) if i not in summed[side]] or [1]
    if others and first != graph.rows and (first % graph.rows or graph.rows in others):
        return False  # The chunks would be cut across the batch.
    is_large = len(head.shape) == 2 and head.size >= width**2 and positions > graph.rows
    sums = graph.later(exponential.outputs[0], "reduce_sum")
    return is_large and any(
        any(graph.later(op.outputs[0], "log")) for op in sums if len(op.params["axes"]) == 1
    )


def as_head(graph: Graph, matmul: Op) -> Op:
    scores = Scores(graph, matmul)
    softmax = Softmax(graph, scores)
    side = int(matmul.inputs[1] in graph.activations)
    summed = [own[0] for own in matmul.params["dimension_numbers"][0]]
    place = 0 if side else len(scores.kept) - 1  # of the vocabulary, in the product
    kept, rows = list(scores.kept), list(contiguous([len(x) for x in scores.kept]))
    vocabulary, axis = kept.pop(place), rows.pop(place)
    if softmax.axis != axis:
        raise NearMiss("axis") if softmax.axis else blame(softmax)
    exits = [_exit(graph, softmax, x) for x in softmax.exits]
    if softmax.labels is None:
        raise blame(softmax)
    if vocabulary.start:
        raise NearMiss("layout")
    if softmax.narrowest < matmul.outputs[0].itemsize:
        raise NearMiss("precision")

    view = graph.view(matmul.inputs[1 - side])
    dims = view.dims[:: -1 if summed[1 - side] else 1]
    tied = dims[::-1] == contiguous(view.source.shape)
    biases = _biases(graph, scores, axis, matmul.outputs[0].shape[place])
    head = _Head(softmax.labels, tuple(rows), kept, len(vocabulary), scores.scale, scores.cap, tied)
    if len(exits) == 1 and not head.needs_picked(exits[0]):
        exits = [_to_total(graph, exits[0])]
    rests = [_rest(own) for own in exits]
    given = [matmul.inputs[side], view.source, softmax.labels.source]
    inputs = list(dict.fromkeys([*given, *biases, *(x for own in rests for x in own.inputs[1:])]))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        x, matrix, labels = (values[x] for x in given)
        x, matrix = jnp.moveaxis(x, summed[side], -1), taken(matrix, dims[:: -1 if tied else 1])
        if biases:
            bias = sum(values[x].reshape(-1) * factor for x, factor in biases.items())
            x, matrix = _with_bias(x, matrix, bias, tied)
        finish = [functools.partial(_finish, own, values) for own in rests]
        return head.run(x, matrix, labels, exits, finish, graph.rows, matmul.outputs[0].dtype)

    return Op("head", inputs, [own.result for own in exits], run, {"run": run})


@dataclasses.dataclass(frozen=True)
class _Head:
    labels: Labels
    rows: Dims  # of the positions that are kept
    kept: list[range]
    vocabulary: int
    scale: float
    soft_cap: float | None
    tied: bool

    def needs_picked(self, own: _Exit) -> bool:
        """Whether it is more than a multiple of the cross-entropy."""
        return bool(sum(own.atoms.values()) or (self.labels.outside == 0 and LSE in own.atoms))

    def run(
        self,
        x: Any,
        matrix: Any,
        labels: Any,
        exits: list[_Exit],
        finish: Any,
        rows: int,
        dtype: Any,
    ) -> list[jax.Array]:
        # Positions that were sliced off stay, with no weight, so that no shard changes its size.
        shape = x.shape[:-1]
        margins = [(own.start, n - own.stop) for own, n in zip(self.kept, shape, strict=True)]
        batch = shape[0] if len(shape) > 1 else math.gcd(rows, shape[0])

        def spread(y: jax.Array) -> jax.Array:
            return jnp.pad(y, margins).reshape(batch, -1)

        def narrowed(y: jax.Array) -> jax.Array:
            return y.reshape(shape)[tuple(slice(own.start, own.stop) for own in self.kept)]

        def finished(i: int, y: jax.Array) -> jax.Array:
            return finish[i](rearranged(y, self.rows, exits[i].dims).astype(exits[i].value.dtype))

        x = (x if self.scale == 1 else x * self.scale).reshape(batch, -1, x.shape[-1])
        labels = self.labels.read(labels, self.rows)
        labels = labels.astype(jnp.promote_types(labels.dtype, jnp.int32))
        is_known = (labels >= 0) & (labels < self.vocabulary)
        targets = spread(jnp.clip(labels, 0, self.vocabulary - 1))
        options: Any = {"tied": self.tied, "vocabulary": self.vocabulary, "soft_cap": self.soft_cap}
        loss: Any = functools.partial(cross_entropy, x, matrix, logits_dtype=dtype, **options)
        is_hot, is_filled = self.labels.outside == 0, bool(self.labels.outside)
        known = is_known if is_hot else 1

        if len(exits) == 1 and exits[0].result.size == 1 and not self.needs_picked(exits[0]):
            zero, pull_back = jax.vjp(functools.partial(finished, 0), jnp.zeros(labels.shape))
            weights = -exits[0].atoms[PICKED] * known * pull_back(jnp.ones_like(zero))[0]
            targets = spread(jnp.where(is_known, labels, -1)) if is_filled else targets
            # The head's gradient is rounded before the loss's scale can lift it out of underflow.
            unit = _largest(weights) if x.dtype == jnp.float16 else 1
            total = loss(targets, spread(weights / unit), reduction="sum") * unit
            return [total.reshape(zero.shape).astype(zero.dtype)]

        losses, results = narrowed(loss(targets, reduction="none")), []
        if any(map(self.needs_picked, exits)):
            columns = (matrix if self.tied else matrix.T)[targets]
            picked = (x.astype(jnp.float32) * columns).sum(-1).astype(dtype)
            picked = narrowed(capped(picked.astype(jnp.float32), self.soft_cap))
        for i, own in enumerate(exits):
            lse = own.atoms.get(LSE, 0) + own.atoms.get(LABELLED_LSE, 0) * known
            y = lse * losses
            if self.needs_picked(own):
                y += (lse + own.atoms.get(PICKED, 0) * known) * picked
            if is_filled and PICKED in own.atoms:
                y += jnp.where(is_known, 0, jnp.nan)
            results.append(finished(i, y))
        return results


def _exit(graph: Graph, softmax: Softmax, x: Value) -> _Exit:
    form, reader = softmax.forms[x], graph.only_reader(x)
    if form.is_one_hot and reader and reader.name == "reduce_sum":  # over the positions too
        is_summed = softmax.axis in [form.dims[i] for i in reader.params["axes"]]
        if is_summed and (atoms := summed_over_labels(form)):
            dims = tuple(() if dim == softmax.axis else dim for dim in form.dims)
            return _Exit(atoms, dims, x, [reader])
    is_narrow = form.atoms and form.atoms.keys() <= {LSE, LABELLED_LSE, PICKED}
    is_narrow = is_narrow and softmax.axis not in form.dims
    if not is_narrow or form.is_exponential or x not in graph.producers:
        raise blame(softmax)
    return _Exit(form.atoms, form.dims, x, [])


def _to_total(graph: Graph, own: _Exit) -> _Exit:
    """With the linear operations that add it up, if any do. They give each position's weight."""
    longer = own._replace(ops=[*own.ops])
    while (x := longer.result).size > 1:
        op = graph.only_reader(x)
        if not op or op.inputs.count(x) > 1 or not _is_linear(graph, op, x):
            return own
        longer.ops.append(op)
    return longer


def _is_linear(graph: Graph, op: Op, x: Value) -> bool:
    if graph.producers.get(op.outputs[0]) is not op:
        return False
    if op.name == "select_n":
        return all(y is x or number_of(graph, y) == 0 for y in op.inputs[1:])
    if op.name in ("mul", "neg", "reduce_sum", "slice") or is_cast(op):
        return True
    is_view = moved(contiguous(x.shape), op) is not None if op.inputs[0] is x else False
    return (
        is_view or (op.name == "div" and op.inputs[0] is x) or (is_hint(op) and op.name != "name")
    )


def _rest(own: _Exit) -> Program:
    """Its operations as a program of its value, and then of their other operands."""
    ops = [dataclasses.replace(op) for op in own.ops]
    made = {own.value, *(x for op in ops for x in op.outputs)}
    others = dict.fromkeys(x for op in ops for x in op.inputs if x not in made)
    return Program([own.value, *others], ops, [own.result], {})


def _finish(rest: Program, values: dict[Value, Any], y: jax.Array) -> jax.Array:
    return rest(y, *(values[x] for x in rest.inputs[1:]))[0]


def _biases(graph: Graph, scores: Scores, axis: Any, size: int) -> dict[Value, float]:
    """Each, with what it must be multiplied by to be added to the bare product."""
    found: dict[Value, float] = {}
    for op, position, dims, factor, is_capped in scores.changes:
        if op.name == "select_n" or is_capped:
            raise NearMiss("changed")
        view = graph.view(op.inputs[1 - position])
        varying = [
            (a, b) for a, b in itertools.zip_longest(dims, view.dims) if b and not is_broadcast(b)
        ]
        if view.source.size != size or varying != [(axis, contiguous([size])[0])]:
            raise NearMiss("changed")
        found[view.source] = found.get(view.source, 0) + (-1 if op.name == "sub" else 1) / factor
    return found


def _with_bias(x: Any, matrix: Any, bias: Any, tied: bool) -> tuple[jax.Array, jax.Array]:
    """As one more feature, which is always 1."""
    extra = _ALIGNMENT - x.shape[-1] % _ALIGNMENT
    more = jnp.pad(bias[None].astype(matrix.dtype), [(0, extra - 1), (0, 0)])
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)], constant_values=1)
    return x, jnp.concatenate([matrix, more.T if tied else more], int(tied))


def _largest(weights: jax.Array) -> jax.Array:
    largest = jax.lax.stop_gradient(jnp.abs(weights).max())
    return jnp.where(largest > 0, largest, 1)
