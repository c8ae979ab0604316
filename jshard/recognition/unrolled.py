"""Find the blocks of a Python loop in the flat list of operations that it leaves.

Names and repeats only suggest where to cut. Each block is then made from what it reads and writes,
so any cut that is accepted computes the same thing.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.ir.program import Op, Program, Value, single
from jshard.recognition.graph import Graph

_LONGEST_PERIOD = 64  # in weights
Groups = list[list[Value]]  # each block's weights


@dataclasses.dataclass
class Blocks:
    """A body takes the carry, its `own` and its `shared`. It gives the carry and its `aux`."""

    bodies: list[Program]
    first: list[Value]
    last: list[Value]
    own: list[list[Value]]
    shared: list[list[Value]]
    aux: list[list[Value | None]]  # None where only other blocks have something to give


class Loops:
    def __init__(self, graph: Graph) -> None:
        paths = {
            x: p.path for x, p in graph.weights.items() if jnp.issubdtype(x.dtype, jnp.floating)
        }
        self._graph, self._paths, self._ops = graph, paths, graph.program.ops
        self._weights_in = {x: {x} for x in paths}  # of each value that needs no batch
        self._uses: dict[Value, list[int]] = {}
        self._readers: dict[Value, list[int]] = collections.defaultdict(list)
        self._made = {x: i for i, op in enumerate(self._ops) for x in op.outputs}
        for i, op in enumerate(self._ops):
            weights = {w for x in op.inputs for w in self._weights_in.get(x, ())}
            for x in op.inputs:
                self._readers[x].append(i)
            if graph.activations.isdisjoint(op.inputs):  # A scalar, as a penalty is, is no use.
                self._weights_in |= {x: weights for x in op.outputs if weights and x.size > 1}
            elif op.name != "layers":
                for weight in sorted(weights, key=paths.__getitem__):
                    self._uses.setdefault(weight, []).append(i)

    def largest(self) -> Blocks | None:
        whole = [*self._numbered(), *self._repeated()]
        # A list's first and last members often change the width.
        trimmed = [x for own in whole for x in (own, own[1:], own[:-1], own[1:-1]) if len(x) > 1]
        trimmed.sort(key=lambda groups: -sum(x.size for group in groups for x in group))
        return next(filter(None, map(self._cut, trimmed)), None)

    def _numbered(self) -> Iterator[Groups]:
        """Weights whose paths differ first in one number."""
        families: dict[str, dict[str, list[Value]]] = collections.defaultdict(dict)
        for weight in self._uses:
            for number in re.finditer(r"\d+", path := self._paths[weight]):
                families[path[: number.start()]].setdefault(number[0], []).append(weight)
        return (list(family.values()) for family in families.values())

    def _repeated(self) -> Iterator[Groups]:
        """Weights that come again and again in the same shapes."""
        weights = list(self._uses)
        forms = [(re.sub(r"\d+", "", self._paths[x]), x.shape) for x in weights]
        for period in range(1, min(_LONGEST_PERIOD, len(forms) // 2) + 1):
            start = 0
            for repeats, run in itertools.groupby(map(tuple.__eq__, forms, forms[period:])):
                length = len(list(run))
                if repeats and length >= period:
                    starts = range(start, start + length + 1, period)
                    yield [weights[i : i + period] for i in starts]
                start += length

    def _cut(self, groups: Groups) -> Blocks | None:
        uses = [[i for x in group for i in self._uses[x]] for group in groups]
        spans = [(min(own), max(own)) for own in uses]
        is_apart = all(a[1] < b[0] for a, b in itertools.pairwise(spans))
        if not is_apart or not all(any(len(x.shape) > 1 for x in group) for group in groups):
            return None
        bounds, carries = self._bounds(groups, spans)
        shapes = [x.abstract for x in carries[0]]
        if not shapes or any([x.abstract for x in own] != shapes for own in carries):
            return None
        if any(op.has_effects for op in self._ops[bounds[0] : bounds[-1]]):
            return None
        read = (x for op in self._ops[bounds[0] : bounds[1]] for x in op.inputs)
        entering = [
            x
            for x in dict.fromkeys(read)
            if x in self._graph.activations and self._made.get(x, -1) < bounds[0]
        ]
        # What every block reads is shared, unless it is also what the first one starts from.
        entering.sort(key=lambda x: any(bounds[1] <= i < bounds[2] for i in self._readers[x]))
        if (first := _matching(entering, shapes)) is None:
            return None
        return self._blocks(groups, bounds, [first, *carries])

    def _bounds(self, groups: Groups, spans: list[tuple[int, int]]) -> tuple[list[int], Any]:
        """Where each block starts and the last one ends, and what passes between them."""
        ops, program = self._ops, self._graph.program
        stream = program.following(itertools.chain(*groups)) & self._graph.activations
        last_read: dict[Value, int] = {}  # by what leads to the last weight, and no running total
        for i in range(spans[-1][1], spans[0][0] - 1, -1):
            if i == spans[-1][1] or any(x in last_read for x in ops[i].outputs):
                last_read = {x: i for x in ops[i].inputs if x in stream} | last_read
        lives = sorted(last_read, key=self._made.__getitem__)
        tail = _in_common(ops[spans[-2][1] + 1 :], ops[spans[-1][1] + 1 :])
        cuts, carries = [], []
        for (_, end), (start, _) in itertools.pairwise(spans):
            near = [x for x in lives if self._made[x] < start and last_read[x] > end]
            options = [
                (i, [x for x in near if self._made[x] < i <= last_read[x]])
                for i in range(end + 1, start + 1)
            ]
            # The least passes. Of equals, take in all that the last block also ends with.
            order = [*options[: tail + 1][::-1], *options[tail + 1 :]]
            cut, carry = min(order, key=lambda option: sum(x.size for x in option[1]))
            cuts.append(cut)
            carries.append(carry)
        lead = _in_common(ops[: spans[0][0]][::-1], ops[cuts[0] : spans[1][0]][::-1])
        lengths = [end - start for start, end in spans]
        like = max(range(len(cuts)), key=lambda i: (lengths[i] == lengths[-1], i))
        end = min(len(ops), spans[-1][1] + cuts[like] - spans[like][1])
        return [spans[0][0] - lead, *cuts, end], carries

    def _blocks(
        self, groups: Groups, bounds: list[int], carries: list[list[Value]]
    ) -> Blocks | None:
        cores, after = [], set[Value]()  # What is `after` exists only once the loop has ended.
        for carry, (start, stop) in zip(carries, itertools.pairwise(bounds), strict=True):
            reached, core = set(carry), []
            for i in range(start, stop):
                if any(x in after and x not in carry for x in self._ops[i].inputs):
                    after.update(self._ops[i].outputs)
                elif not reached.isdisjoint(self._ops[i].inputs):
                    reached.update(self._ops[i].outputs)
                    core.append(i)
            cores.append(core)
            after.update(x for i in core for x in self._ops[i].outputs)

        leaving = []
        for core, following, passed in zip(
            cores, [*cores[1:], []], [*carries[1:], []], strict=True
        ):
            made = [x for i in core for x in self._ops[i].outputs]
            if not set(passed) <= set(made):
                return None
            inside, both = set(core), {*core, *following}
            leaving.append(
                [
                    x
                    for x in made
                    if x in self._graph.outputs
                    or not (both if x in passed else inside).issuperset(self._readers[x])
                ]
            )
        last = _matching(leaving[-1][::-1], [x.abstract for x in carries[0]][::-1])
        if last is None:
            return None
        leaving[-1] = [x for x in leaving[-1] if x not in last]
        aux = _in_slots(leaving)
        parts = zip(groups, cores, itertools.pairwise(bounds), carries, strict=True)
        bodies = [
            self._body(*part, [*passed, *own], aux)
            for part, passed, own in zip(parts, [*carries[1:], last[::-1]], aux, strict=True)
        ]
        count, own, shared = len(last), [], []
        readers = collections.Counter(x for body in bodies for x in body.inputs[count:])
        for body in bodies:
            own.append([x for x in body.inputs[count:] if readers[x] == 1])
            shared.append([x for x in body.inputs[count:] if readers[x] > 1])
            body.inputs[count:] = [*own[-1], *shared[-1]]
        return Blocks(bodies, carries[0], last[::-1], own, shared, aux)

    def _body(
        self,
        group: list[Value],
        core: list[int],
        span: tuple[int, int],
        carry: list[Value],
        outputs: list[Any],
        aux: list[list[Any]],
    ) -> Program:
        """With what it works out for itself, and what was done to its weights before the loop.

        Random keys stay outside, so that blocks which differ only in those are one function.
        """
        included, waiting, weights = set(core), [*core], set(group)
        while waiting:
            for x in self._ops[waiting.pop()].inputs:
                i = self._made.get(x)
                if (
                    i is None
                    or i in included
                    or x in carry
                    or any(map(is_key, self._ops[i].outputs))
                ):
                    continue
                is_of_weights = x in self._weights_in and self._weights_in[x] <= weights
                if (span[0] <= i < span[1] or is_of_weights) and not self._ops[i].has_effects:
                    included.add(i)
                    waiting.append(i)
        ops = [dataclasses.replace(self._ops[i]) for i in sorted(included)]
        for j, slot in enumerate(zip(*aux, strict=True), len(carry)):
            if outputs[j] is None:
                like = next(filter(None, slot))
                outputs[j], zeros = dataclasses.replace(like), (like.shape, like.dtype)
                ops.append(single("zeros", [], outputs[j], functools.partial(jnp.zeros, *zeros)))
        made, known = (
            {*carry, *(x for op in ops for x in op.outputs)},
            self._graph.program.constants,
        )
        read = dict.fromkeys(x for op in ops for x in op.inputs if x not in made)
        constants = {x: known[x] for x in read if x in known}
        return Program([*carry, *(x for x in read if x not in known)], ops, outputs, constants)


def is_key(x: Value) -> bool:
    return x.dtype is not None and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _in_common(a: Sequence[Op], b: Sequence[Op]) -> int:
    """How many operations they start alike with."""
    forms = ((op.name, [x.shape for x in op.outputs]) for op in a)
    pairs = zip(forms, ((op.name, [x.shape for x in op.outputs]) for op in b), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _first_like(values: list[Value], shape: jax.ShapeDtypeStruct) -> Value | None:
    """It is taken out of `values`."""
    found = next((x for x in values if x.abstract == shape), None)
    values[:] = [x for x in values if x is not found]
    return found


def _matching(values: list[Value], shapes: list[jax.ShapeDtypeStruct]) -> list[Value] | None:
    rest = [*values]
    found = [x for shape in shapes if (x := _first_like(rest, shape))]
    return found if len(found) == len(shapes) else None


def _in_slots(each: list[list[Value]]) -> list[list[Value | None]]:
    """Every block must return the same shapes."""
    slots: collections.Counter[jax.ShapeDtypeStruct] = collections.Counter()
    for own in each:
        slots |= collections.Counter(x.abstract for x in own)
    return [[_first_like(rest, x) for x in slots.elements()] for rest in map(list, each)]
