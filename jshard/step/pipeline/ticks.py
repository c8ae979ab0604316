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

from jshard.hardware.startup import lacks_spare_threads
from jshard.nn.activations import check_overrides_matched
from jshard.passes.fallbacks import fallback
from jshard.sharding.pipeline_schedule import Phase
from jshard.sharding.plan import Plan
from jshard.sharding.user_code import trace_model
from jshard.step.gradients import Gradients
from jshard.step.losses import divisor
from jshard.step.objective import FlatLoss, Inputs, microbatch_inputs
from jshard.step.pipeline.chunks import Carry, Held, Row, Turn, rows_of
from jshard.step.pipeline.cut import Cut, leak_refusal
from jshard.step.pipeline.ends import Ends
from jshard.step.pipeline.segment import Arrays
from jshard.step.pipeline.sends import by_stage, passed_on
from jshard.step.pipeline.storage import Collector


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

    # With no virtual stages, a chunk is so long that its sends do not matter.
    sender = max(rows, key=lambda row: row.members.shape[2])
    is_busy = plan.virtual_stages > 1 and plan.overlap and sender.has_collectives
    if sends_in_parts := is_busy and not lacks_spare_threads(plan.axes.device):
        sender.send_meanwhile(forward, backward)
    tick = _Ticks(plan, rows, ends, sender if sends_in_parts else None).run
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
    """`sender` is the row that sends the loads in parts, if one does."""

    def __init__(self, plan: Plan, rows: list[Row], ends: Ends, sender: Row | None) -> None:
        self._plan, self._schedule, self._rows, self._ends = plan, plan.schedule, rows, ends
        self._sender = sender

    def run(self, tick: jax.Array, state: State) -> State:
        forward, backward, held, totals = self._between_rounds(tick, by_stage(self._plan, state))
        backward, held, forward = self._layers(tick, backward, held, forward, is_backward=True)
        forward, held, backward = self._layers(tick, forward, held, backward, is_backward=False)
        return by_stage(self._plan, State(forward, backward, held, totals))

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
            (load, held, sent), now = carry, busy.start + number
            tables = work.is_real, work.chunk, schedule.buffer_indices[is_backward]
            turn = Turn(*(jnp.asarray(table)[now] for table in tables))
            turn = turn if schedule.virtual_stages > 1 else turn._replace(chunk=jnp.int32(0))
            held = [*held]
            for i, row in [*enumerate(self._rows)][:: -1 if is_backward else 1]:
                run, sends = row.backward if is_backward else row.forward, row is self._sender
                load, held[i], arrived = run(Carry(load, held[i], sent if sends else []), turn)
                sent = arrived if sends else sent
            return load, held, sent

        filled = np.concatenate([row.members >= 0 for row in self._rows], 2).mean((1, 2)).max()
        idle = 1 - filled * (1 - schedule.bubble)
        phase = Phase("backward" if is_backward else "forward", busy, idle)
        if self._sender:
            other = self._send_the_rest(tick, other, is_backward=not is_backward)
            load, held, sent = _when(phase, tick, chunk, (load, held, other.load))
            return Stream(load, queue), held, other._replace(load=sent)
        pass_on = functools.partial(passed_on, self._plan)

        def send(carry: Any) -> Any:
            load, held, other = carry
            if self._plan.overlap:
                load, other = jax.lax.optimization_barrier((load, other))
            other = Stream(pass_on(1 if is_backward else -1, other.load), pass_on(1, other.queue))
            if not self._plan.overlap:
                load, other = jax.lax.optimization_barrier((load, other))
            return load, held, other

        def compute(carry: Any) -> Any:
            load, held, other = carry
            return *_when(phase, tick, chunk, (load, held, []))[:2], other

        load, held, other = self._run_parts([send, compute], (load, held, other))
        load, other = jax.lax.optimization_barrier((load, other))
        return Stream(load, queue), held, other

    def _send_the_rest(self, tick: jax.Array, stream: Stream, *, is_backward: bool) -> Stream:
        """Its queue while that is in use, and its load while no chunk runs the other way."""
        schedule = self._schedule
        forward, backward = (schedule.busy_ticks(backward=flag) for flag in (False, True))
        alone = range(1, backward.start)
        if is_backward:
            alone = range(max(forward.stop, backward.start), backward.stop)
        first = schedule.crossing * is_backward
        turns = range(first, schedule.round_ticks(1 + is_backward)[-1], schedule.chunks)

        def send(phase: Phase, step: int, arrays: Arrays) -> Arrays:
            return _when(phase, tick, lambda _, x: passed_on(self._plan, step, x), arrays)

        load = send(Phase("send", alone, 0), -1 if is_backward else 1, stream.load)
        return Stream(load, send(Phase("queue", turns, 0, schedule.stages), 1, stream.queue))

    def _run_parts(self, parts: Sequence[Callable[[Any], Any]], carry: Any) -> Any:
        """Parts may overlap, unless two collectives at once could hang simulated devices."""
        if lacks_spare_threads(self._plan.axes.device):
            # On a CPU, only a loop keeps XLA from running independent work side by side.
            return jax.lax.fori_loop(0, len(parts), lambda i, x: jax.lax.switch(i, parts, x), carry)
        for part in parts:
            carry = part(carry)
        return carry


def _when(phase: Phase, tick: jax.Array, body: Callable[[jax.Array, Any], Any], carry: Any) -> Any:
    """`body(n, carry)` if `tick` is the phase's nth. Unlike a branch, a loop works in place."""
    number, spare = jnp.divmod(jnp.int32(tick) - phase.ticks.start, phase.ticks.step)
    is_due = (spare < phase.run) & (number >= 0) & (number < len(phase.ticks))
    with jax.named_scope(phase.name):
        return jax.lax.fori_loop(number, number + is_due, body, carry)


def _chosen(condition: jax.Array | np.ndarray, these: Arrays, others: Arrays) -> Arrays:
    """`condition` is a scalar, or has one entry for each stage."""
    shaped = (condition.reshape(-1, *[1] * (x.ndim - 1)) for x in these)
    return [jnp.where(*each) for each in zip(shaped, these, others, strict=True)]
