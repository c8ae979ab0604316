"""Tie the nodes that play the same part in repeated layers, so that a layer is solved once.

A node is known by the shortest way to a weight before it and to a weight or gradient after it.
Tying too much can only cost speed, and tying too little only solving time.
"""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jshard.sharding.layout import Placement
from jshard.solver.graph.nodes import Graph, Node

# A chain of single matrices is often best split by column and by row in turn.
_SHORT_CHAIN = 16
_FAR = 10**9


class WeightClass(NamedTuple):
    """What makes weights alike: a path with `*` for its layer, and all else that differs."""

    pattern: str
    details: tuple[Any, ...]


def classify_weights(placements: Sequence[Placement]) -> list[WeightClass]:
    parts = [re.split(r"(\d+)", p.path) for p in placements]
    layers: dict[str, dict[str, list[Any]]] = collections.defaultdict(dict)
    for p, pieces in zip(placements, parts, strict=True):
        for i in range(1, len(pieces), 2):
            entry = "".join(pieces[i + 1 :]), p.shape
            layers["".join(pieces[:i])].setdefault(pieces[i], []).append(entry)
    roles = {prefix: _roles(siblings) for prefix, siblings in layers.items()}

    weight_classes = []
    for p, pieces in zip(placements, parts, strict=True):
        found = {i: roles["".join(pieces[:i])].get(pieces[i]) for i in range(1, len(pieces), 2)}
        pattern = "".join(x if found.get(i) is None else "*" for i, x in enumerate(pieces))
        own = p.shape, str(p.dtype), p.used, p.stored, p.trainable, p.source, p.fp8
        weight_classes.append(WeightClass(pattern, (*found.values(), *own)))
    positions = {p.path: i for i, p in enumerate(placements)}
    return [weight_classes[positions[p.tied_to or p.path]] for p in placements]


def _roles(siblings: dict[str, list[Any]]) -> dict[str, Hashable]:
    """For each index that numbers a layer, something that layers of the same form share."""
    order = sorted(siblings, key=int)
    forms = [tuple(siblings[index]) for index in order]
    if len(order) > 1 and any(sum(len(shape) > 1 for _, shape in form) > 1 for form in forms):
        return {index: forms.index(form) for index, form in zip(order, forms, strict=True)}
    if len(order) <= _SHORT_CHAIN:
        return {}
    periods = range(2, _SHORT_CHAIN + 1, 2)
    period = min(
        periods,
        key=lambda n: sum(a != b for a, b in zip(forms[1:-1], forms[1 + n : -1], strict=False)),
    )
    return {index: (i % period, forms.index(forms[i])) for i, index in enumerate(order)}


class Trail(NamedTuple):
    distance: int
    label: int
    weight: int | None  # where it ends


class Folding:
    """`classes` numbers the nodes, alike where they must choose alike."""

    def __init__(self, graph: Graph, weight_classes: Sequence[WeightClass]) -> None:
        self.weight_classes = weight_classes
        self._numbers: dict[Hashable, int] = {}
        self._class_numbers = [self._number(weight_class) for weight_class in weight_classes]
        self._forms = {node: self._number(_form(node)) for node in graph.nodes}
        self.before = self._trails(graph.nodes, _producers)
        self.after = self._trails(reversed(graph.nodes), _readers)
        numbers: dict[Hashable, int] = {}
        self.classes = {
            node: numbers.setdefault(self._key(node), len(numbers)) for node in graph.nodes
        }

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _key(self, node: Node) -> Hashable:
        if node.weight is not None:  # A weight and its gradient are laid out by one choice.
            return "weight", self._class_numbers[node.weight]
        before, after = self.before[node], self.after[node]
        return before.label if before.distance == 0 else (before.label, after.label)

    def _trails(
        self, nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[tuple[Node, int]]]
    ) -> dict[Node, Trail]:
        trails: dict[Node, Trail] = {}
        for node in nodes:
            form, weight = self._forms[node], node.weight
            if weight is None:
                weight = next((x.weight for x in node.inputs if x.weight is not None), None)
            if weight is not None:
                trails[node] = Trail(0, self._number((form, self._class_numbers[weight])), weight)
                continue
            nearest, way = Trail(_FAR, -1, None), 0
            for other, slot in neighbours(node):
                if other in trails and trails[other].distance < nearest.distance:
                    nearest, way = trails[other], slot
            label = self._number((form, way, nearest.label))
            trails[node] = Trail(min(_FAR, nearest.distance + 1), label, nearest.weight)
        return trails


def _form(node: Node) -> Hashable:
    arrays = tuple((x.shape, x.itemsize, bool(x.producer)) for x in (*node.inputs, *node.outputs))
    marks = node.constraints, node.label, node.batch_factor, node.sums_batch, node.may_carry
    return node.name, node.factors, arrays, marks


def _producers(node: Node) -> Iterable[tuple[Node, int]]:
    return ((x.producer, slot) for slot, x in enumerate(node.inputs) if x.producer)


def _readers(node: Node) -> Iterable[tuple[Node, int]]:
    return (reader for x in node.outputs for reader in x.readers)
