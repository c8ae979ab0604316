"""When to gather each weight, in one straight run of operations.

A gather takes its shard through a barrier that also holds the operands of the matmul before its
first use. It cannot start sooner, which bounds the memory and stops XLA merging it with others,
and that matmul is left as the thing for XLA's scheduler to hide it behind.
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Mapping

import jax

from jshard.ir.matmuls import activation_of, depends_on, end_of_kernel, work
from jshard.ir.program import Op, Program, Value, barrier, single
from jshard.passes.fallbacks import give_up
from jshard.passes.lookups import fence_lookup
from jshard.passes.views import Views, origin
from jshard.passes.weights import Weight

# A weight is not worth freeing unless it lies idle for more matmuls than this.
IDLE_MATMULS = 3
# Tensor parallelism's own collectives contend for the same matmuls, so there a gather is left free
# to start this many times further ahead. Of 1, 4, 8, 12 and 100, this replayed fastest.
TENSOR_PARALLEL_LEAD = 8


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a weight comes from: a stored array, or the layer at `index` of a stored stack."""

    weight: Weight
    master: Value
    index: Value | None = None

    def fetch(self, target: Value, held: list[Value]) -> tuple[list[Op], Op]:
        """The barrier that waits for `held`, if there are any, and the gather that follows it."""
        inputs = [self.master] if self.index is None else [self.master, self.index]
        release = []
        if held:
            # Holding the index, not the slice, lets the slice fuse with the cast.
            last, inputs[-1] = inputs[-1], Value()
            release = [barrier([*held, last], [*held, inputs[-1]])]
        return release, single("fetch", inputs, target, self._gather)

    def _gather(self, master: jax.Array, index: jax.Array | None = None) -> jax.Array:
        if index is not None:
            master = jax.lax.dynamic_index_in_dim(master, index, keepdims=False)
        return self.weight.gather(master)


class Prefetcher:
    """Collects the gathers for `program`, and adds them in `finish`."""

    def __init__(self, program: Program, sources: Mapping[Value, Source], views: Views) -> None:
        self._program, self._sources, self._views = program, sources, views
        self._not_activations = {*sources, *views, *program.constants}
        self._is_loose = any(s.weight.axes.tensor for s in sources.values())
        self._work = [*map(work, program.ops), 0]
        self._matmuls = [
            position
            for position, op in enumerate(program.ops)
            if self._work[position] and activation_of(op, self._not_activations)
        ]
        self._gathers: dict[int, list[Op]] = collections.defaultdict(list)
        self._releases: dict[int, list[Op]] = collections.defaultdict(list)

    def residencies(self, *, free: bool) -> list[tuple[int, Value]]:
        """Where each weight is first needed and, with `free`, again after its longest rest."""
        program = self._program
        uses: dict[Value, list[int]] = collections.defaultdict(list)
        assigned: set[Value] = set()
        matmuls_before = [0]
        for position, op in enumerate([*program.ops, Op("return", program.outputs, [], list)]):
            for value in self._weights_of(op):
                if value not in assigned:
                    uses[value].append(position)
            assigned.update(op.outputs)  # A loop may leave its whole stack, gathered.
            count = IDLE_MATMULS + 1 if op.name == "scan" else self._work[position] > 0
            matmuls_before.append(matmuls_before[-1] + count)

        residencies = []
        for value, positions in uses.items():
            residencies.append((positions[0], value))
            pairs = itertools.pairwise(positions)
            rests = [(matmuls_before[b] - matmuls_before[a + 1], b) for a, b in pairs]
            if free and rests and max(rests)[0] > IDLE_MATMULS:
                residencies.append((max(rests)[1], value))
        return sorted(residencies, key=lambda residency: residency[0])

    def follows_a_matmul(self, position: int) -> bool:
        return bool(self._matmuls) and self._matmuls[0] < position

    def gather(self, position: int, value: Value, *, overlap: bool) -> None:
        """Have the weight `value` ready for the operation at `position`."""
        ops, source = self._program.ops, self._sources[value]
        if not overlap:
            release, gather = source.fetch(value, self._operands(position)[:1])
            self._gathers[position] += [*release, gather]
            return
        start = self._start(position, self._work[position])
        release, gather = source.fetch(value, self._operands(start))
        self._releases[start or 0] += release
        if source.weight.is_stack or start is None:
            give_up(gather, "stack" if source.weight.is_stack else "first", source.weight.path)
        if start is not None and position < len(ops):
            # Of two matmuls that do not need each other, XLA might run the waiting one first.
            matmul = self._matmuls[bisect.bisect_left(self._matmuls, position) - 1]
            if not depends_on(ops, position, matmul) and end_of_kernel(ops, matmul) < position:
                self._end_with(matmul, gather)
                return
        self._gathers[position].append(gather)

    def gather_for_next_iteration(self, position: int, source: Source, target: Value) -> None:
        """Gather into `target`, behind a loop body's last matmuls, what `position` next needs."""
        ops = self._program.ops
        start = self._start(len(ops), self._work[position])
        release, gather = source.fetch(target, self._operands(start))
        if start is None:
            self._gathers[0].append(give_up(gather, "first", source.weight.path))
            return
        self._releases[start] += release
        # Nothing in this iteration needs it, so XLA would leave it for after the last matmul.
        self._end_with(self._matmuls[-1], gather)

    def finish(self) -> None:
        """Add the gathers and their barriers, and put each view back ahead of every use."""
        program = self._program
        for position, op in enumerate(program.ops):
            for value in self._weights_of(op)[:1]:
                self._gathers[position + 1][:0] = fence_lookup(op, self._sources[value].weight)
        added = {}
        for position, inputs in enumerate([*(op.inputs for op in program.ops), program.outputs]):
            views = [step for x in inputs for step in origin(x, self._views)[1]]
            added[position] = [*self._gathers[position], *self._releases[position], *views]
        program.insert(added)

    def _end_with(self, matmul: int, gather: Op) -> None:
        """Tie the gather's result to the matmul's, ahead of any use: XLA drops an unused tie."""
        ops = self._program.ops
        end = end_of_kernel(ops, matmul)
        self._gathers[end + 1].append(gather)
        if not self._is_loose:
            self._gathers[end + 1].append(barrier([*ops[end].outputs[:1], *gather.outputs]))

    def _start(self, position: int, needed: float) -> int | None:
        """The matmul from which as much work as `needed` is left before `position`."""
        start, needed = None, needed * (TENSOR_PARALLEL_LEAD if self._is_loose else 1)
        for start in reversed(self._matmuls[: bisect.bisect_left(self._matmuls, position)]):
            needed -= self._work[start]
            if needed <= 0:
                break
        return start

    def _operands(self, position: int | None) -> list[Value]:
        """The activation, then the weights, of the operation at `position`."""
        if position is None or position == len(self._program.ops):
            return []
        op = self._program.ops[position]
        activation = activation_of(op, self._not_activations)
        return [activation, *self._weights_of(op)] if activation else []

    def _weights_of(self, op: Op) -> list[Value]:
        origins = (origin(x, self._views)[0] for x in op.inputs)
        return list(dict.fromkeys(x for x in origins if x in self._sources))
