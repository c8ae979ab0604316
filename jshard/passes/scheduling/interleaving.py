"""The order in which to run kernels, so that one is free while activations travel.

Two half-batches take turns: each runs until it must wait for a collective. Matmuls that lead to no
such collective, as those of the weights' gradients do, are kept to fill the gaps that remain.
"""

import functools
import random
from collections.abc import Iterable

from jshard.ir.program import Op
from jshard.passes.scheduling.graph import Graph, role_of
from jshard.passes.scheduling.timing import Timing

# The search times this many kernels in all, and moves none further than so many places.
_SEARCH_KERNELS, _REACH = 40_000, 6
_GOOD_ENOUGH, _PAUSE_CHANCE, _HURRY_CHANCE = 1.005, 0.25, 0.2
# As shares of the whole time: the loss that an early move may bring, and what a pause or a hurried
# weight must gain.
_FIRST_SLACK, _CHANGE_COST = 0.003, 0.002


def interleave(graph: Graph, kept_back: int, *, with_weights: bool = False) -> list[Op]:
    """At most `kept_back` such matmuls are put off, since each holds its operands in memory."""
    urgency = _urgencies(graph)
    position = {op: i for i, op in enumerate(graph.seconds)}
    waits = {op: len(needs) for op, needs in graph.needs.items()}
    kernels: list[Op] = []
    unsent: list[Op] = []

    def release(op: Op) -> None:
        if not op.collective:
            kernels.append(op)
        elif with_weights or role_of(op) == "activation":
            unsent.append(op)
        else:
            finish(op)

    def finish(op: Op) -> None:
        for user in graph.users[op]:
            waits[user] -= 1
            if not waits[user]:
                release(user)

    def rank(op: Op) -> tuple[float, int]:
        return -urgency[op], position[op]

    for op in [op for op, count in waits.items() if not count]:
        release(op)
    order: list[Op] = []
    sent: Op | None = None
    now = arrival = 0.0
    while kernels or unsent or sent:
        if unsent and not sent:
            unsent.remove(sent := min(unsent, key=rank))
            arrival = now + graph.seconds[sent]
        fillers = sorted((op for op in kernels if not urgency[op]), key=rank)
        kernel = fillers[0] if len(fillers) > kept_back else min(kernels, key=rank, default=None)
        now = now + graph.seconds[kernel] if kernel else arrival
        if kernel:
            kernels.remove(kernel)
            order.append(kernel)
            finish(kernel)
        if sent and arrival <= now:
            finish(sent)
            sent = None
    return order


def improve(graph: Graph, timings: list[Timing]) -> Timing:
    """What a search finds from the quickest of `timings`, or from several if it is short."""
    starts = sorted({x.seconds: x for x in reversed(timings)}.values(), key=lambda x: x.seconds)
    count = len(graph.kernels)
    tries = min(_SEARCH_KERNELS // max(1, count), 2 * _REACH * count**2)
    starts = starts[: _SEARCH_KERNELS // max(1, tries * count)]
    return min((_search(graph, start, tries) for start in starts), key=lambda x: x.seconds)


def _search(graph: Graph, timing: Timing, tries: int) -> Timing:
    """Each try moves or pauses a kernel, or hurries a weight. Every host finds the same."""
    weights = [op for op in graph.collectives if role_of(op) == "weight"]
    draw, count, may_idle = random.Random(0), len(timing.kernels), timing.may_idle
    ideal, best = sum(graph.seconds[op] for op in timing.kernels), timing

    def cost(timing: Timing) -> float:
        changes = len(timing.pauses) + len(timing.hurried)
        return timing.seconds * (1 + _CHANGE_COST * changes)

    @functools.cache  # Many tries repeat an earlier one.
    def timed(
        order: Iterable[Op], pauses: frozenset[Op], hurried: Iterable[tuple[Op, int]]
    ) -> Timing:
        return Timing(graph, [*order], may_idle=may_idle, pauses=pauses, hurried=dict(hurried))

    before: dict[Op, set[Op]] = {}  # the kernels that each one waits for, through collectives too
    for op, needs in graph.needs.items():
        before[op] = {y for x in needs for y in (before[x] if x.collective else [x])}
    for left in range(tries, 0, -1):
        if best.seconds <= ideal * _GOOD_ENOUGH:
            break
        order, pauses, old = [*timing.kernels], timing.pauses, draw.randrange(count)
        hurried = timing.hurried
        if weights and draw.random() < _HURRY_CHANCE:
            hurried = {**hurried, draw.choice(weights): max(0, draw.randint(-_REACH, _REACH))}
        elif draw.random() < _PAUSE_CHANCE:
            pauses ^= {order[old]}
        else:
            new, moved = max(0, old + draw.randint(-_REACH, _REACH)), order.pop(old)
            if before[moved] & {*order[new:old]} or any(moved in before[x] for x in order[old:new]):
                continue
            order.insert(new, moved)
        tried = timed(tuple(order), pauses, frozenset(x for x in hurried.items() if x[1]))
        if cost(tried) <= cost(timing) + ideal * _FIRST_SLACK * left / tries:
            timing, best = tried, min(best, tried, key=cost)
    return best


def _urgencies(graph: Graph) -> dict[Op, float]:
    """The longest chain of work that starts at the next collective of an activation."""
    chains: dict[Op, float] = {}
    urgency: dict[Op, float] = {}
    for op in reversed(graph.seconds):
        users = graph.users[op]
        chains[op] = graph.seconds[op] + max((chains[user] for user in users), default=0)
        later = max((urgency[user] for user in users), default=0)
        urgency[op] = chains[op] if role_of(op) == "activation" else later
    return urgency
