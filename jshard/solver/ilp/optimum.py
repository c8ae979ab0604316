"""The best choice under a memory limit and a deadline."""

import time
from typing import NamedTuple

import numpy as np

from jshard.solver.ilp.links import Choice
from jshard.solver.ilp.problem import Problem
from jshard.solver.ilp.program import Allowed, IntegerProgram, count_variables

# Past this many variables, several free axes are solved one at a time rather than together.
MAX_VARIABLES = 60_000


class Optimum(NamedTuple):
    """If it does not fit, it is the choice that needs the least memory."""

    choice: Choice
    seconds: float
    objective: float  # the seconds, with penalties
    peak: int
    fits: bool
    gap: float | None = 0  # how much quicker the best could be, as a share; None if not known
    is_squeezed: bool = False  # a quicker choice did not fit


def find_optimum(problem: Problem, limit: int, deadline: float) -> Optimum:
    everything = [range(len(options)) for options in problem.options]
    best = evaluate(problem, [0] * len(everything), limit)
    if all(len(options) == 1 for options in everything):
        return best
    axes = range(len(problem.plan.axes.tensor))
    if len(axes) == 1 or count_variables(problem, everything) <= MAX_VARIABLES:
        return _improve(problem, everything, best, limit, deadline)

    # The last axis has the fastest links, so it chooses first.
    settled, axis = 0, len(axes) - 1
    while settled < len(axes) and time.monotonic() < deadline:
        found = _improve(problem, _along(problem, best.choice, axis), best, limit, deadline)
        gain = 1 - (found.objective / best.objective if best.fits else found.peak / best.peak)
        settled = 1 if gain > 1e-4 or found.fits > best.fits else settled + 1
        best, axis = found, (axis - 1) % len(axes)
    return best._replace(gap=None)


def evaluate(problem: Problem, choice: Choice, limit: int) -> Optimum:
    peak, objective = problem.memory.peak(choice)[0], problem.seconds(choice, with_penalty=True)
    return Optimum(choice, problem.seconds(choice), objective, peak, peak <= limit)


def _along(problem: Problem, choice: Choice, axis: int) -> Allowed:
    """The options that differ from `choice` on one axis alone."""

    def others(picks: tuple[int, ...]) -> tuple[int, ...]:
        return picks[:axis] + picks[axis + 1 :]

    return [
        [
            i
            for i, option in enumerate(options)
            if others(option.picks) == others(options[now].picks)
        ]
        for options, now in zip(problem.options, choice, strict=True)
    ]


def _improve(
    problem: Problem, allowed: Allowed, known: Optimum, limit: int, deadline: float
) -> Optimum:
    """Memory is limited only at the moments where a choice has been seen to exceed it."""
    model, memory = IntegerProgram(problem, allowed), problem.memory
    moments: set[int] = set()
    bound = 0.0
    if memory.floor() > limit:
        bound = np.inf
    while bound < np.inf:
        answer = model.fastest(sorted(moments), limit, deadline - time.monotonic())
        bound = max(bound, answer.bound)
        if answer.choice is None:
            break
        found, moment = evaluate(problem, answer.choice, limit), memory.peak(answer.choice)[1]
        known = min(found, known, key=_rank)
        if found.fits or moment in moments:
            break
        moments.add(moment)

    moments_seen = {*moments, memory.peak(known.choice)[1]}
    while not known.fits:
        choice = model.smallest(sorted(moments_seen), deadline - time.monotonic()).choice
        if choice is None:
            break
        known = min(evaluate(problem, choice, limit), known, key=_rank)
        if (moment := memory.peak(choice)[1]) in moments_seen:
            break
        moments_seen.add(moment)
    gap = max(0, 1 - bound / known.objective) if known.objective else 0
    return known._replace(gap=gap if gap > 1e-5 else 0, is_squeezed=bool(moments))


def _rank(optimum: Optimum) -> tuple[bool, float]:
    return not optimum.fits, optimum.objective if optimum.fits else optimum.peak
