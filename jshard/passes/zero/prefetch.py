"""Where each weight must be whole, in one straight run of operations."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping

import jax

from jshard.ir.program import Op, Program, Value, barrier, single
from jshard.ir.tracing import inner_programs
from jshard.passes.fallbacks import give_up
from jshard.passes.layer_ranges import take_layers
from jshard.passes.scheduling.work import TOUCHED, Prices
from jshard.passes.views import Views, origin
from jshard.passes.weights import Weight
from jshard.utils.partition_specs import axes_in

# A weight is not worth freeing unless it lies idle for more matmuls than this.
IDLE_MATMULS = 3
USED = "used"  # A parameter of a fetch: the layout of its result.


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a weight comes from: a stored array, or the layer at `index` of a stored stack."""

    weight: Weight
    master: Value
    index: Value | None = None
    layers: range | None = None  # those of `master` that it has, if not all

    def part(self, layers: range) -> "Source":
        shape = len(layers), *self.weight.shape[1:]
        return Source(dataclasses.replace(self.weight, shape=shape), self.master, layers=layers)

    def fetch(self, target: Value) -> Op:
        # The scheduler holds the last input. Holding the index lets the slice fuse with the cast.
        inputs = [self.master] if self.index is None else [self.master, self.index]
        op = single("fetch", inputs, target, self._gather)
        op.params = {USED: self.weight.used}
        return op

    def scheduled_fetch(self, target: Value) -> Op:
        op = self.fetch(target)
        if not self.weight.gathering.axes:
            touched = 3 * self.weight.gathering.bytes  # from twice the width
            op.params = {**op.params, TOUCHED: touched}
            return op
        op.collective = self.weight.gathering
        return give_up(op, "stack", self.weight.path) if self.weight.is_stack else op

    def _gather(self, master: jax.Array, index: jax.Array | None = None) -> jax.Array:
        def own(stack: jax.Array) -> jax.Array:
            if index is None:
                return take_layers(self.layers, stack) if self.layers else stack
            at = index * self.layers.step + self.layers.start if self.layers else index
            return jax.lax.dynamic_index_in_dim(stack, at, keepdims=False)

        largest = self.weight.largest
        if largest is not None and largest.ndim:
            return dataclasses.replace(self.weight, largest=own(largest)).gather(own(master))
        return self.weight.gather(own(master))


class Prefetcher:
    """Collects the gathers for `program`, and adds them in `finish`."""

    def __init__(self, program: Program, sources: Mapping[Value, Source], views: Views) -> None:
        self._program, self._sources, self._views = program, sources, views
        self._matmuls_before = [0, *itertools.accumulate(map(_matmul_count, program.ops))]
        self._gathers: dict[int, list[Op]] = collections.defaultdict(list)

    def residencies(self, *, may_free: bool) -> list[tuple[int, Value]]:
        """Where each weight is first needed and, if it is freed, again after its longest rest."""
        program, before = self._program, self._matmuls_before
        uses: dict[Value, list[int]] = collections.defaultdict(list)
        assigned: set[Value] = set()
        for position, op in enumerate([*program.ops, Op("return", program.outputs, [], list)]):
            for value in self._weights_of(op):
                if value not in assigned:
                    uses[value].append(position)
            assigned.update(op.outputs)  # A loop may leave its whole stack, gathered.

        residencies = []
        for value, positions in uses.items():
            residencies.append((positions[0], value))
            rests = [(before[b] - before[a + 1], b) for a, b in itertools.pairwise(positions)]
            is_freed = may_free and self._sources[value].weight.is_freed
            if is_freed and rests and max(rests)[0] > IDLE_MATMULS:
                residencies.append((max(rests)[1], value))
        return sorted(residencies, key=lambda residency: residency[0])

    def needed_early(self, residencies: list[tuple[int, Value]], prices: Prices) -> set[Value]:
        """Those needed before any matmul, or before one long gather could end.

        Where the gathers outlast the kernels in all, fetching more ahead gains nothing.
        """
        kernels = (0 if op.collective else prices.seconds(op) for op in self._program.ops)
        elapsed = [0, *itertools.accumulate(kernels)]
        residencies = [(i, x) for i, x in residencies if self._sources[x].weight.gathering.axes]
        times = {x: prices.seconds(self._sources[x].scheduled_fetch(x)) for _, x in residencies}
        has_room = sum(times.values()) < elapsed[-1]
        return {
            x
            for position, x in residencies
            if not self._matmuls_before[position] or (has_room and times[x] > elapsed[position])
        }

    def gather(self, position: int, source: Source, target: Value) -> None:
        """Have `target` ready for the operation at `position`, or for the program's end."""
        self._gathers[position].append(source.scheduled_fetch(target))

    def finish(self) -> None:
        """Add the gathers, and put each view back ahead of every use."""
        program = self._program
        for position, op in enumerate(program.ops):
            for value in self._weights_of(op)[:1]:
                self._gathers[position + 1][:0] = fence_lookup(op, self._sources[value].weight)
        added = {}
        for position, inputs in enumerate([*(op.inputs for op in program.ops), program.outputs]):
            views = [step for x in inputs for step in origin(x, self._views)[1]]
            added[position] = [*self._gathers[position], *views]
        program.insert(added)

    def _weights_of(self, op: Op) -> list[Value]:
        origins = (origin(x, self._views)[0] for x in op.inputs)
        return list(dict.fromkeys(x for x in origins if x in self._sources))


def _matmul_count(op: Op) -> int:
    if op.name == "scan":
        return IDLE_MATMULS + 1
    return op.name in ("dot_general", "conv_general_dilated")


def fence_lookup(op: Op, weight: Weight) -> list[Op]:
    """What follows `op`, which reads the gathered `weight`.

    XLA repeats a lookup in each kernel that needs its rows, those of the backward pass included.
    Where the table is split, the collective that joins the rows prevents that.
    """
    is_whole = weight.axes.size(axes_in(weight.used)) == 1
    return [barrier(op.outputs)] if is_whole and _is_lookup(op) else []


def _is_lookup(op: Op) -> bool:
    if op.name.startswith("custom_"):
        return any(_is_lookup(inner) for body in inner_programs(op) for inner in body.ops)
    return op.name == "gather"
