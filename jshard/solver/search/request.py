"""One question to the solver, and its answer for each way of setting what was left open."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jshard.hardware.gpu import Hardware
from jshard.sharding.abstract_params import AbstractParams
from jshard.sharding.axes import BATCH_KEY
from jshard.sharding.plan import Plan
from jshard.sharding.plan.planner import make_plan
from jshard.sharding.rules import Table
from jshard.solver.graph.tracing import TracedGraph, trace_graph
from jshard.solver.ilp.conflicts import find_conflicts
from jshard.solver.ilp.optimum import Optimum, find_optimum
from jshard.solver.ilp.options import LEFT_OPEN, UNDECIDED
from jshard.solver.ilp.problem import Problem
from jshard.solver.ilp.report import predict, reasons
from jshard.solver.ilp.table import table_of
from jshard.utils.errors import ShardingWarning
from jshard.utils.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Request:
    loss_fn: Callable[..., Any]
    abstract: AbstractParams
    batch: PyTree  # shapes
    has_key: bool
    mesh: Mesh | AbstractMesh
    hardware: Hardware
    memory: int
    rules: Table
    overrides: Table
    settings: Mapping[str, Any]  # make_plan's other arguments
    unroll: bool = False
    extras: PyTree = None

    @property
    def batch_size(self) -> int:
        return max(x.shape[0] for x in jax.tree.leaves(self.batch) if x.shape)

    def changed(self, **settings: Any) -> "Request":
        return dataclasses.replace(self, settings={**self.settings, **settings})

    def with_memory(self, memory: int) -> "Request":
        return dataclasses.replace(self, memory=memory)

    def plan(self, solved: Table | None = None, *, quietly: bool = False) -> Plan:
        """Without `solved`, the plan of the user's constraints alone."""
        added = {LEFT_OPEN: PartitionSpec()} if solved is None else solved
        rules = {**self.rules, **{k: v for k, v in added.items() if k not in self.rules}}
        with warnings.catch_warnings():
            if solved is None or quietly:
                warnings.simplefilter("ignore", ShardingWarning)
            return make_plan(self.abstract, self.mesh, rules, self.overrides, **self.settings)

    def trace(self, plan: Plan) -> TracedGraph:
        return trace_graph(
            self.loss_fn, self.batch, plan, self.has_key, self.extras, unroll=self.unroll
        )

    def answer(self, deadline: Callable[[], float]) -> "Answer":
        """`deadline` is asked once the tracing is done."""
        plan = self.plan()
        problem = Problem(self.trace(plan), plan, self.hardware)
        return Answer.of(self, problem, find_optimum(problem, self.memory, deadline()))


@dataclasses.dataclass(frozen=True)
class Priced:
    """A layout with its predicted time and memory."""

    request: Request
    outline: Plan  # with its mesh and settings, though perhaps not yet its weights' layouts
    seconds: float
    memory: dict[str, int]  # by kind, at the peak

    @property
    def peak(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.request.memory

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.fits, self.seconds if self.fits else self.peak

    @property
    def gap(self) -> float | None:
        return 0

    @property
    def is_squeezed(self) -> bool:
        """Whether a quicker choice did not fit."""
        return False

    def limited_to(self, memory: int) -> "Priced":
        return dataclasses.replace(self, request=self.request.with_memory(memory))

    def plan(self, notes: tuple[str, ...] = ()) -> Plan:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Answer(Priced):
    """The integer program's."""

    problem: Problem
    optimum: Optimum

    @classmethod
    def of(cls, request: Request, problem: Problem, optimum: Optimum) -> "Answer":
        memory = problem.memory.by_kind(optimum.choice)
        return cls(request, problem.plan, optimum.seconds, memory, problem, optimum)

    @property
    def peak(self) -> int:
        return self.optimum.peak

    @property
    def gap(self) -> float | None:
        return self.optimum.gap

    @property
    def is_squeezed(self) -> bool:
        return self.optimum.is_squeezed

    def plan(self, notes: tuple[str, ...] = ()) -> Plan:
        request, problem, choice = self.request, self.problem, self.optimum.choice
        solved = table_of(problem, choice)
        plan, why = request.plan(solved), reasons(problem, choice)
        placements = [
            dataclasses.replace(p, source=f"solver: {why[i]}" if i in why else "solver")
            if given.source == UNDECIDED
            else p
            for i, (p, given) in enumerate(
                zip(plan.placements, problem.plan.placements, strict=True)
            )
        ]
        own = solved.keys() - request.rules.keys() - {BATCH_KEY}
        activations = [
            dataclasses.replace(rule, kind="solver")
            if rule.kind == "rule" and rule.pattern in own
            else rule
            for rule in plan.activations
            if rule.kind == "override" or rule.pattern not in request.overrides
        ]
        conflicts = (
            tuple(dict.fromkeys(find_conflicts(problem, choice))) if request.overrides else ()
        )
        if conflicts:
            warnings.warn("\n".join(conflicts), ShardingWarning, stacklevel=4)
        return dataclasses.replace(
            plan,
            placements=tuple(placements),
            activations=tuple(activations),
            notes=(*plan.notes, *conflicts, *notes),
            prediction=predict(problem, self.optimum, request.memory),
        )
