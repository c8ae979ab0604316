"""A chunk of layers, forward and backward, on every stage at once.

The stages run one program, so a chunk is a fixed row of slots, each for one kind of layer. A stage
with no layer for a slot runs it on another's weights, and drops the result.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ir.on_stages import for_each_stage, update_in_place
from jshard.ir.program import Program
from jshard.sharding.plan import Plan
from jshard.sharding.plan.stages import on_one_stage
from jshard.step.pipeline.cut import Cut
from jshard.step.pipeline.layer_loop import Kind, Slice
from jshard.step.pipeline.segment import Arrays, Segment
from jshard.step.pipeline.sends import part_of, sending, with_part
from jshard.step.pipeline.storage import Collector, to_stages, to_stages_in_fp8


class Turn(NamedTuple):
    """What each stage does in one direction of a tick. Each has a dimension of stages."""

    is_real: jax.Array
    chunk: jax.Array  # a scalar where there is only one
    buffer: jax.Array


class Held(NamedTuple):
    """What a stage keeps for a row of like slots. Each array is `[stage, ...]`."""

    state: dict[int, jax.Array]  # the weights that its layers change
    saved: Arrays  # `[stage, buffer, slot, ...]`
    sums: Arrays


class Carry(NamedTuple):
    load: Arrays
    held: Held
    sent: Arrays  # the other direction's load, if the row sends that


class Layer:
    """One kind of layer, as a segment that gives back all that travels with a microbatch."""

    def __init__(self, plan: Plan, cut: Cut, kind: Kind) -> None:
        self.kind, positions, count = kind, list(kind.weights), len(cut.travelling)
        self.changing = [positions.index(position) for position in kind.written.values()]
        carries = len(cut.loop.first)

        def run(weights: Arrays, inputs: Arrays) -> Arrays:
            load, number, fixed = inputs[:count], inputs[count], inputs[count + 1 :]
            known = dict(zip([*cut.travelling, *cut.fixed], [*load, *fixed], strict=True))
            # What a layer's input started as may also be read by every layer, and travel twice.
            operands = dict(zip(positions, weights, strict=True))
            operands |= {i: known[x] for i, x in kind.shared.items()}
            operands |= {i: known[x][number] for i, x in kind.stacked.items()}
            results = kind.call.run(*(operands[i] for i in sorted(operands)), *load[:carries])
            return [*results[:carries], *load[carries:], *(results[i] for i in kind.written)]

        placements = [
            on_one_stage(
                plan.placements[own[0].leaf], plan.axes, one_layer=own[0].layer is not None
            )
            for own in kind.weights.values()
        ]
        number = jax.ShapeDtypeStruct((), jnp.int32)
        inputs = [*(x.abstract for x in cut.travelling), number, *(x.abstract for x in cut.fixed)]
        ways = {"wanted": cut.differentiable, "seeds": cut.differentiable}
        self.segment = Segment(
            plan, placements, run, inputs, batch_arrays=carries, is_layer=True, **ways
        )
        self.apart = self.segment.apart(len(cut.fixed), self.changing)
        self.forward = self.segment.finished(self.apart[0])

    @functools.cached_property
    def passes(self) -> tuple[Program, Program]:
        return self.segment.on_stacks(self.apart)


@dataclasses.dataclass
class Row:
    """Neighbouring slots of one kind, which are scanned."""

    plan: Plan
    layer: Layer
    members: np.ndarray  # `[stage, chunk, slot]`: which of the kind's layers, or -1 for none

    @functools.cached_property
    def _passes(self) -> tuple[Program, Program]:
        return self.layer.passes

    @property
    def has_collectives(self) -> bool:
        return any(op.collective for op in self.layer.forward.walk())

    def send_meanwhile(self, forward: Arrays, backward: Arrays) -> None:
        """From now on, each slot sends a part of the other direction's load, shaped as these."""
        slots = self.members.shape[2]
        sends = [sending(self.plan, x, step, slots) for x, step in ((backward, -1), (forward, 1))]
        self._passes = self.layer.segment.on_stacks(self.layer.apart, sends)

    def load(self, leaves: Sequence[jax.Array], fixed: Arrays, load: Sequence[Any]) -> Held:
        """Once a step: fetch its weights, and make room. `load` has the shapes of what travels."""
        segment, self._fixed = self.layer.segment, fixed
        self._weights: Arrays = []
        self._largest: Arrays = []
        for i, slices in enumerate(self._slices):
            with jax.named_scope(f"gather[{segment.weights[i].path}]"):
                self._weights.append(self._fetch(i, leaves, slices))
        count, chunks, slots = self.members.shape
        weights, largest = (
            [jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for x in stacks]
            for stacks in (self._weights, self._largest)
        )
        inputs = *weights, *load, jnp.int32(0), *self._fixed, *largest
        made = jax.eval_shape(self.layer.forward, *inputs)[len(segment.results) :]
        leading = count, self.plan.schedule.buffers, slots
        saved = [jnp.zeros((*leading, *x.shape), x.dtype) for x in made]
        state = {i: self._weights[i] for i in self.layer.changing}
        return Held(state, saved, segment.zeros(chunks * slots))

    def forward(self, carry: Carry, turn: Turn) -> Carry:
        run = self._passes[0]

        def one(slot: Any, own: Any, turn: Turn, load: Arrays, held: Held, parts: Arrays) -> Carry:
            at, number, weights, largest = self._slot(own, held, turn, slot)
            inputs = *load, jnp.maximum(number, 0), *self._fixed, *held.saved, turn.buffer, slot
            results = run(*weights, *inputs, *parts, *largest)
            results, parts = _without_last(results, len(parts))
            new_load, rest = results[: len(load)], results[len(load) :]
            state, is_real = {}, turn.is_real & (number >= 0)
            for i, new in zip(self.layer.changing, rest, strict=False):
                state[i] = self._put(held.state[i], jnp.where(is_real, new, weights[i]), at)
            held = held._replace(state=state, saved=rest[len(state) :])
            return Carry(self._unless_empty(number, new_load, load), held, parts)

        return self._scan(one, carry, turn, reverse=False)

    def backward(self, carry: Carry, turn: Turn) -> Carry:
        """Its load is the cotangents, and last what the microbatch counts for."""
        run = self._passes[1]

        def one(slot: Any, own: Any, turn: Turn, load: Arrays, held: Held, parts: Arrays) -> Carry:
            at, number, weights, largest = self._slot(own, held, turn, slot)
            *cotangents, weight = load
            saved = [_take(buffers, turn.buffer, slot) for buffers in held.saved]
            adding = *held.sums, weight, turn.is_real & (number >= 0), at
            inputs = *self._fixed, *saved, *cotangents, *adding
            results = run(*weights, *inputs, *parts, *largest)
            results, parts = _without_last(results, len(parts))
            sums = results[: len(held.sums)]
            cotangents = self._unless_empty(number, results[len(sums) :], cotangents)
            return Carry([*cotangents, weight], held._replace(sums=sums), parts)

        return self._scan(one, carry, turn, reverse=True)

    def collect(self, held: Held, count: jax.Array, gradients: Collector, state: Collector) -> None:
        segment, is_real = self.layer.segment, self.members.ravel() >= 0
        means = segment.means(held.sums, count, by_layer=True)
        for i, mean in zip(segment.trained, means, strict=True):
            gradients.add_stack(mean, self._slices[i], is_real)
        for i, stack in held.state.items():
            state.add_stack(stack, self._slices[i], is_real)

    def _fetch(self, i: int, leaves: Sequence[jax.Array], slices: list[Slice]) -> jax.Array:
        if self.layer.segment.is_in_fp8(i):
            stack, magnitude = to_stages_in_fp8(self.plan, leaves, slices)
            self._largest.append(magnitude)
        else:
            stack = to_stages(self.plan, leaves, slices)
        if fetch := self.layer.segment.fetcher(i):
            fetch_all = functools.partial(jax.lax.map, fetch)
            stack = for_each_stage(fetch_all, self.plan.axes.stages)(stack)
        return stack

    @property
    def _slices(self) -> list[list[Slice]]:
        return [[own[i] for i in self.members.ravel()] for own in self.layer.kind.weights.values()]

    def _slot(self, own: Any, held: Held, turn: Turn, slot: Any) -> tuple[Any, Any, Arrays, Arrays]:
        """Where it is in a stage's stacks, which of the kind's layers is there, and its weights."""
        (members, stacks, largest), at = own, turn.chunk * self.members.shape[2] + slot
        weights = [_take(held.state.get(i, stack), at) for i, stack in enumerate(stacks)]
        return at, _take(members, at), weights, [_take(x, at) for x in largest]

    def _put(self, stack: jax.Array, x: jax.Array, *index: Any) -> jax.Array:
        return update_in_place(stack, x, index, self.plan.mesh, self.plan.axes.stages, add=False)

    def _unless_empty(self, number: jax.Array, new: Arrays, old: Arrays) -> Arrays:
        if self.members.min() >= 0:
            return new
        return [jnp.where(number >= 0, x, y) for x, y in zip(new, old, strict=True)]

    def _scan(self, one: Any, carry: Carry, turn: Turn, *, reverse: bool) -> Carry:
        members = jnp.asarray(self.members.reshape(len(self.members), -1), jnp.int32)
        own = members, self._weights, self._largest
        in_axes = None, 0, Turn(0, 0 if turn.chunk.ndim else None, 0), 0, 0, 0  # type: ignore[arg-type]
        on_all = for_each_stage(one, self.plan.axes.stages, in_axes)
        slots = self.members.shape[2]

        def step(i: jax.Array, old: Carry) -> Carry:
            parts = [part_of(x, i, slots) for x in old.sent]
            new = on_all(slots - 1 - i if reverse else i, own, turn, old.load, old.held, parts)
            pairs = zip(old.sent, new.sent, strict=True)
            return new._replace(sent=[with_part(x, part, i, slots) for x, part in pairs])

        return jax.lax.fori_loop(0, slots, step, carry)


def rows_of(plan: Plan, cut: Cut) -> list[Row]:
    layers, schedule = [Layer(plan, cut, kind) for kind in cut.loop.kinds], plan.schedule
    places = {n: (k, i) for k, x in enumerate(layers) for i, n in enumerate(x.kind.layers)}
    waiting = [[places[n] for n in chunk] for chunk in schedule.layers_by_chunk(len(places))]
    slots = []
    while any(waiting):  # The next slot is of the kind for which most layers wait.
        votes = collections.Counter(queue[0][0] for queue in waiting for _ in queue)
        [(kind, _)] = votes.most_common(1)
        slots.append((kind, [x.pop(0)[1] if x and x[0][0] == kind else -1 for x in waiting]))
    rows = []
    for kind, alike in itertools.groupby(slots, key=lambda slot: slot[0]):
        members = np.array([own for _, own in alike]).reshape(
            -1, schedule.virtual_stages, schedule.stages
        )
        rows.append(Row(plan, layers[kind], members.T))
    return rows


def _take(stack: jax.Array, *index: Any) -> jax.Array:
    rest = stack.shape[len(index) :]
    starts = [jnp.asarray(i, jnp.uint32) for i in (*index, *[0] * len(rest))]
    return jax.lax.dynamic_slice(stack, starts, (*[1] * len(index), *rest)).reshape(rest)


def _without_last(arrays: Arrays, count: int) -> tuple[Arrays, Arrays]:
    return arrays[: len(arrays) - count], arrays[len(arrays) - count :]
