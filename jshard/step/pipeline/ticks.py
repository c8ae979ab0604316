"""The pipeline's loop. Each tick is a backward pass and a forward one, and hides the other's sends.

Every array has a leading dimension of stages. A direction has two sets of them. Its `load` passes
from stage to stage through the layers. Its `queue` turns once a tick past the stage where that
direction begins, which swaps a finished microbatch for the next. So a round's inputs come from all
the stages, and its results go back to them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jshard.hardware.startup import lacks_spare_threads
from jshard.nn.activations import check_overrides_matched
from jshard.passes.fallbacks import fallback
from jshard.sharding.pipeline_schedule import Phase
from jshard.sharding.plan import Plan
from jshard.sharding.user_code import trace_model
from jshard.step.gradients import Gradients
from jshard.step.losses import divisor
from jshard.step.objective import FlatLoss, Inputs, microbatch_inputs
from jshard.step.pipeline.chunks import Held, Row, Turn, rows_of
from jshard.step.pipeline.cut import Cut, leak_refusal
from jshard.step.pipeline.ends import Ends
from jshard.step.pipeline.segment import Arrays
from jshard.step.pipeline.storage import Collector
from jshard.utils.trees import PyTree


class Stream(NamedTuple):
    load: Arrays
    queue: Arrays


class State(NamedTuple):
    forward: Stream
    backward: Stream
    held: list[Held]
    totals: Any


def pipelined_gradients(
    objective: FlatLoss, leaves: Sequence[jax.Array], whole: Inputs
) -> Gradients:
    """What `compute_gradients` gives, on a mesh with a stage axis."""
    plan, stages = objective.plan, objective.plan.schedule.stages
    cut = _cut(objective, microbatch_inputs(whole._replace(scale=None), 0, plan))
    rows, ends = rows_of(plan, cut), Ends(plan, cut, leaves, whole)
    shapes = [x.abstract for x in cut.travelling]
    forward = [jnp.zeros((stages, *x.shape), x.dtype) for x in shapes]
    backward = [forward[i] for i in cut.differentiable]
    backward.append(jnp.zeros(stages, cut.means["loss"].count.dtype))
    held = [row.load(leaves, ends.fixed, shapes) for row in rows]
    state = State(Stream(forward, forward), Stream(backward, backward), held, ends.zeros())

    tick = _Ticks(plan, rows, ends).run
    with jax.named_scope(plan.schedule.name):
        run = functools.partial(jax.lax.fori_loop, 0, plan.schedule.ticks, tick)
        state = (fallback("unpipelined")(run) if cut.loop.others else run)(state)

    means, gradients, renewed = ends.means(state.totals), Collector(plan), Collector(plan)
    count = divisor(means["loss"].count)
    ends.collect(state.totals, count, gradients)
    for row, own in zip(rows, state.held, strict=True):
        row.collect(own, count, gradients, renewed)
    changed = ends.state | {i: renewed.total(i) for i in cut.loop.renewed}
    return Gradients([gradients.total(i) for i in plan.trained], means, changed)


def _cut(objective: FlatLoss, inputs: Inputs) -> Cut:
    plan = objective.plan
    try:
        traced = trace_model(lambda x, *rest: objective.evaluate(x, Inputs(*rest)), plan, *inputs)
    except jax.errors.UnexpectedTracerError as error:
        raise leak_refusal() from error
    check_overrides_matched(plan, traced.names)
    return Cut(traced, plan, inputs)


class _Ticks:
    def __init__(self, plan: Plan, rows: list[Row], ends: Ends) -> None:
        self._plan, self._schedule, self._rows, self._ends = plan, plan.schedule, rows, ends

    def run(self, tick: jax.Array, state: State) -> State:
        forward, backward, held, totals = self._between_rounds(tick, self._by_stage(state))
        backward, held, forward = self._layers(tick, backward, held, forward, is_backward=True)
        forward, held, backward = self._layers(tick, forward, held, backward, is_backward=False)
        return self._by_stage(State(forward, backward, held, totals))

    def _between_rounds(self, tick: jax.Array, state: State) -> State:
        schedule, ends = self._schedule, self._ends
        # The stages that a short last round leaves out are not the busiest.
        phases = ("embedding", "head", "embedding_backward")
        start, finish, back = (Phase(x, schedule.round_ticks(i), 0) for i, x in enumerate(phases))

        def embedding_backward(state: State) -> State:
            def add(number: jax.Array, totals: Any) -> Any:
                return ends.start_backward(number, state.backward.queue, totals)

            return state._replace(totals=_when(back, tick, add, state.totals))

        def head(state: State) -> State:
            def leave(number: jax.Array, old: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
                return ends.finish(number, state.forward.queue, old[1])

            queue, totals = _when(finish, tick, leave, (state.backward.queue, state.totals))
            return state._replace(backward=state.backward._replace(queue=queue), totals=totals)

        def embedding(state: State) -> State:
            def enter(number: jax.Array, old: Stream) -> Stream:
                # Idle stages start on real activations. Zeros would all go to the same expert.
                new = ends.start(number)
                return Stream(_chosen(number == 0, new, old.load), new)

            return state._replace(forward=_when(start, tick, enter, state.forward))

        if ends.has_trained_start:
            return self._run_parts([embedding_backward, head, embedding], state)
        return self._run_parts([head, embedding], state)

    def _layers(
        self, tick: jax.Array, own: Stream, held: list[Held], other: Stream, *, is_backward: bool
    ) -> tuple[Stream, list[Held], Stream]:
        """One direction's chunk, with the other direction's arrays on their way meanwhile."""
        schedule = self._schedule
        is_entry = np.arange(schedule.stages) == (schedule.stages - 1) * is_backward
        swaps = is_entry & (
            (tick - schedule.crossing * is_backward) % schedule.chunks < schedule.stages
        )
        load, queue = _chosen(swaps, own.queue, own.load), _chosen(swaps, own.load, own.queue)
        work, busy = schedule.work(backward=is_backward), schedule.busy_ticks(backward=is_backward)

        def chunk(number: jax.Array, carry: Any) -> Any:
            (load, held), now = carry, busy.start + number
            tables = work.is_real, work.chunk, schedule.buffer_indices[is_backward]
            turn = Turn(*(jnp.asarray(table)[now] for table in tables))
            turn = turn if schedule.virtual_stages > 1 else turn._replace(chunk=jnp.int32(0))
            held = [*held]
            for i, row in [*enumerate(self._rows)][:: -1 if is_backward else 1]:
                load, held[i] = (row.backward if is_backward else row.forward)(load, held[i], turn)
            return load, held

        filled = np.concatenate([row.members >= 0 for row in self._rows], 2).mean((1, 2)).max()
        idle = 1 - filled * (1 - schedule.bubble)
        phase = Phase("backward" if is_backward else "forward", busy, idle)

        def send(carry: Any) -> Any:
            load, held, other = carry
            if self._plan.overlap:
                load, other = jax.lax.optimization_barrier((load, other))
            with jax.named_scope("pipeline_send"):
                step = 1 if is_backward else -1
                other = Stream(self._passed_on(other.load, step), self._passed_on(other.queue, 1))
            if not self._plan.overlap:
                load, other = jax.lax.optimization_barrier((load, other))
            return load, held, other

        def compute(carry: Any) -> Any:
            load, held, other = carry
            return *_when(phase, tick, chunk, (load, held)), other

        load, held, other = self._run_parts([send, compute], (load, held, other))
        load, other = jax.lax.optimization_barrier((load, other))
        return Stream(load, queue), held, other

    def _run_parts(self, parts: Sequence[Callable[[Any], Any]], carry: Any) -> Any:
        """Parts may overlap, unless two collectives at once could hang simulated devices."""
        if lacks_spare_threads(self._plan.axes.device):
            # On a CPU, only a loop keeps XLA from running independent work side by side.
            return jax.lax.fori_loop(0, len(parts), lambda i, x: jax.lax.switch(i, parts, x), carry)
        for part in parts:
            carry = part(carry)
        return carry

    def _passed_on(self, arrays: Arrays, step: int) -> Arrays:
        return self._by_stage([jnp.roll(x, step, 0) for x in self._by_stage(arrays)])

    def _by_stage(self, tree: PyTree) -> PyTree:
        def constrain(x: jax.Array) -> jax.Array:
            axes, rest = self._plan.axes, [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
            sharding = NamedSharding(axes.mesh, PartitionSpec(axes.stages, *rest))
            return jax.lax.with_sharding_constraint(x, sharding)

        return jax.tree.map(constrain, tree)


def _when(phase: Phase, tick: jax.Array, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    """`body(n, carry)` if `tick` is the phase's nth. Unlike a branch, a loop works in place."""
    number, spare = jnp.divmod(jnp.int32(tick) - phase.ticks.start, phase.ticks.step)
    is_due = (spare == 0) & (number >= 0) & (number < len(phase.ticks))
    with jax.named_scope(phase.name):
        return jax.lax.fori_loop(number, number + is_due, body, carry)


def _chosen(condition: jax.Array | np.ndarray, these: Arrays, others: Arrays) -> Arrays:
    """`condition` is a scalar, or has one entry for each stage."""
    shaped = (condition.reshape(-1, *[1] * (x.ndim - 1)) for x in these)
    return [jnp.where(*each) for each in zip(shaped, these, others, strict=True)]
