"""A Problem as an integer linear program for HiGHS.

Each class picks one option. Each link carries a unit of flow from its source's layout to each
reader's, which keeps the relaxation so tight that it is usually whole already.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jshard.solver.ilp.costs import STREAMS, overlap_terms
from jshard.solver.ilp.layouts import Layout
from jshard.solver.ilp.links import End, Link
from jshard.solver.ilp.problem import Problem
from jshard.utils.log import redirected

Allowed = Sequence[Sequence[int]]  # the options that each class may take

_TOLERANCE = 1e-6
# Times are counted in these parts of a trivial plan's, to suit HiGHS's absolute tolerances.
_TIME_UNITS = 1e6


class Solution(NamedTuple):
    choice: list[int] | None  # None if none was found
    bound: float  # no choice has a smaller objective; infinite if there is none at all


def count_variables(problem: Problem, allowed: Allowed) -> int:
    def layouts(end: End) -> int:
        return len({end.layouts[option] for option in allowed[end.owner]})

    links = (link for link in problem.links if link.point)
    return sum(layouts(link.source) * sum(map(layouts, link.targets)) for link in links)


class IntegerProgram:
    def __init__(self, problem: Problem, allowed: Allowed) -> None:
        self._problem = problem
        self._times: list[np.ndarray] = []
        self._rows: list[tuple[Mapping[int, float], float, float]] = []
        self._picks = [
            {option: self._variable(problem.own_times[owner][option]) for option in options}
            for owner, options in enumerate(allowed)
        ]
        self._integers = len(self._times)
        for picks in self._picks:
            self._rows.append((dict.fromkeys(picks.values(), 1), 1, 1))
        # For each link, the variables that are 1 where it sends an array from a layout to another.
        self._sends: dict[Link, dict[tuple[Layout, Layout], int]] = {}
        for link in problem.links:
            self._add_link(link)

    def _variable(self, times: np.ndarray | None = None) -> int:
        self._times.append(np.zeros(STREAMS) if times is None else times)
        return len(self._times) - 1

    def _by_layout(self, end: End) -> dict[Layout, list[int]]:
        found = collections.defaultdict(list)
        for option, variable in self._picks[end.owner].items():
            found[end.layouts[option]].append(variable)
        return found

    def _add_link(self, link: Link) -> None:
        problem, sources = self._problem, self._by_layout(link.source)
        readers = [self._by_layout(end) for end in link.targets]
        if link.point is None:
            for targets in readers:
                self._add_tie(sources, targets)
            return
        wanted = collections.Counter(target for targets in readers for target in targets)
        sends = self._sends[link] = {}
        for targets in readers:
            flows = {}
            for source in sources:
                for target in (t for t in targets if problem.is_possible(link, source, t)):
                    times = problem.link_times(link, source, target)
                    if not times.any():
                        flows[source, target] = self._variable()
                        continue
                    if (source, target) not in sends:
                        sends[source, target] = self._variable(times)
                    flows[source, target] = sends[source, target]
                    if wanted[target] > 1:  # One collective serves all the readers.
                        flows[source, target] = flow = self._variable()
                        self._rows.append(({sends[source, target]: 1, flow: -1}, 0, np.inf))
            for side, ends in enumerate((sources, targets)):
                rows = {layout: dict.fromkeys(picks, -1.0) for layout, picks in ends.items()}
                for pair, flow in flows.items():
                    rows[pair[side]][flow] = 1
                self._rows += [(row, 0, 0) for row in rows.values()]

    def _add_tie(self, one: dict[Layout, list[int]], other: dict[Layout, list[int]]) -> None:
        for layout in one | other:
            row = collections.Counter(one.get(layout, ()))
            row.subtract(other.get(layout, ()))
            self._rows.append((row, 0, 0))

    def _held_at(self, moment: int) -> np.ndarray:
        memory, row = self._problem.memory, np.zeros(len(self._times))
        counts = memory.counts(moment)
        for group in np.flatnonzero(counts).tolist():
            if buffer := memory.by_change.get(group):
                for change, variable in self._sends[buffer.link].items():
                    row[variable] += counts[group] * buffer.size(*change)
                continue
            owner, sizes = memory.by_option[group]
            for option, variable in self._picks[owner].items():
                row[variable] += counts[group] * sizes[option]
        return row

    def fastest(self, moments: Iterable[int], limit: float, seconds: float) -> Solution:
        """The quickest choice that holds at most `limit` bytes at each of `moments`."""
        base, excess = overlap_terms(self._problem.plan.microbatches)
        unit = max(self._problem.seconds([0] * len(self._picks)), 1e-12) / _TIME_UNITS
        times = np.array(self._times) / unit
        dense = [
            (np.append(times @ row, -np.eye(2)[phase]), 0.0)
            for phase, rows in enumerate(excess)
            for row in np.unique(rows, axis=0)
        ]
        dense += [(np.append(self._held_at(m) / limit * 1e3, [0, 0]), 1e3) for m in moments]
        answer = self._solve(np.append(times @ base, [1, 1]), dense, seconds)
        return answer._replace(bound=answer.bound * unit)

    def smallest(self, moments: Iterable[int], seconds: float) -> Solution:
        """The choice whose most bytes at any of `moments` are fewest."""
        rows = [self._held_at(moment) for moment in moments]
        unit = max(1, *(row.max() for row in rows)) / 1e3
        dense = [(np.append(row / unit, -1), 0.0) for row in rows]
        answer = self._solve(np.append(np.zeros(len(self._times)), 1), dense, seconds)
        return answer._replace(bound=answer.bound * unit)

    def _solve(
        self, objective: np.ndarray, dense: list[tuple[np.ndarray, float]], seconds: float
    ) -> Solution:
        """`dense` holds further rows with their upper bounds."""
        from scipy import optimize, sparse  # Most uses of jshard need not wait for this.

        terms, lower, upper = zip(*self._rows, strict=True)
        matrix = sparse.csr_array(
            (
                [value for row in terms for value in row.values()],
                [variable for row in terms for variable in row],
                np.cumsum([0, *map(len, terms)]),
            ),
            shape=(len(terms), len(objective)),
            dtype=float,
        )
        rows, limits = zip(*dense, strict=True)
        places = np.arange(len(objective))
        with redirected(1, 2):  # HiGHS prints a stray line to stdout, which would spoil JSON.
            result = optimize.milp(
                objective,
                integrality=places < self._integers,
                bounds=optimize.Bounds(0, np.where(places < len(self._times), 1, np.inf)),
                constraints=[
                    optimize.LinearConstraint(matrix, lower, upper),
                    optimize.LinearConstraint(sparse.csr_array(np.array(rows)), -np.inf, limits),
                ],
                options={"time_limit": max(seconds, 0), "mip_rel_gap": _TOLERANCE},
            )
        if result.x is None:
            return Solution(None, np.inf if result.status == 2 else 0)
        choice = [max(picks, key=lambda o: result.x[picks[o]]) for picks in self._picks]
        bound = result.fun if result.status == 0 else result.mip_dual_bound
        return Solution(choice, max(0, bound or 0))
