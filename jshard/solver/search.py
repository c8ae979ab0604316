"""Search meshes of `replica`, `data` and `model`, with the ZeRO stage, remat and microbatches."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence

from jax.sharding import AbstractMesh

from jshard.sharding.axes import AXIS_NAMES
from jshard.sharding.offload import OFFLOADABLE
from jshard.sharding.plan import Plan
from jshard.sharding.remat import REMAT_POLICIES
from jshard.solver.ilp.optimum import evaluate, find_optimum
from jshard.solver.ilp.problem import Problem
from jshard.solver.request import Answer, Request
from jshard.solver.solve import batch_axis_choices
from jshard.utils.errors import ShardingError

# A way of recomputing is not tried where its compute alone is this much slower than the best step.
_HOPELESS = 1.05
# A layout is traced if it would fit with this share of the activations that others suggest.
_HOPE = 0.8
_NEAR_MISS = 1.3


@dataclasses.dataclass(frozen=True)
class Space:
    """What may be chosen. Meshes in one group have the same number of data shards."""

    meshes: Sequence[Sequence[AbstractMesh]]
    zeros: Sequence[int] = (3, 2, 1)
    remats: Sequence[str] = tuple(REMAT_POLICIES)
    microbatches: int | None = None
    virtual_stages: Sequence[int] = (1, 2, 4, 8)
    offloads: Sequence[Sequence[str]] = ((), ("activations",), ("optimizer",), OFFLOADABLE)
    host_memory: float = math.inf  # what each device may offload
    may_widen: bool = False  # whether the model axis may split the batch too


def mesh_shapes(devices: int, per_host: int, batch_size: int) -> list[list[AbstractMesh]]:
    """Tensor parallelism stays in a host if it can, and ZeRO spans 1, 4, 16 ... or all hosts."""
    models = [n for n in divisors(devices) if batch_size % (devices // n) == 0]
    groups = []
    for model in [n for n in models if per_host % n == 0 or devices <= per_host] or models[:2]:
        spans = {devices, *(per_host * 4**i for i in range(devices.bit_length()))}
        spans = {n for n in spans if devices % n == 0 and n % model == 0}
        sizes = [(devices // n, n // model, model) for n in sorted(spans, reverse=True)]
        groups.append([AbstractMesh(each, AXIS_NAMES) for each in sizes])
    return groups


def search(request: Request, space: Space, time_limit: float) -> list[Answer]:
    """The best of each kind of layout, the quickest first. Any that do not fit come last."""
    answers: list[Answer] = []
    errors = []
    seen = {remat: _Seen() for remat in space.remats}
    for group in space.meshes:
        try:
            ways = list(batch_axis_choices(dataclasses.replace(request, mesh=group[0])))
            for way in ways if space.may_widen else ways[:1]:
                for remat in space.remats:
                    times = [a.seconds for a in answers if a.fits]
                    if seen[remat].compute > min(times, default=math.inf) * _HOPELESS:
                        continue
                    family = _Family(way.changed(remat=remat), space, seen[remat], time_limit)
                    found = family.answers(group, must=not times and remat == space.remats[-1])
                    answers += found
                    times = [a.seconds for a in found if a.fits]
                    if times and min(times) < seen[remat].compute * _HOPELESS:
                        break  # Recomputing more could only win back the little that waits.
        except ShardingError as error:  # An override may divide on some meshes only.
            errors.append(error)
    if not answers:
        raise errors[0]
    return sorted(answers, key=lambda answer: answer.rank)


@dataclasses.dataclass
class _Seen:
    """What one remat has come to so far, on any mesh. This only spares hopeless traces."""

    compute: float = 0  # the least
    example_bytes: float = 0  # the least activations of one example, over all its devices


class _Family:
    """Layouts that differ only in how the state is stored, and in their microbatches."""

    def __init__(self, request: Request, space: Space, seen: _Seen, time_limit: float) -> None:
        self._request, self._space, self._seen, self._time_limit = request, space, seen, time_limit
        self._solved: dict[int, Answer] = {}
        self._batch_size = request.batch_size

    def answers(self, meshes: Sequence[AbstractMesh], *, must: bool) -> list[Answer]:
        """For each way of storing, the fewest microbatches that fit. More only add traffic."""
        found: list[Answer] = []
        space = self._space
        for mesh in meshes:
            for zero in space.zeros:
                variant = dataclasses.replace(self._request, mesh=mesh).changed(zero=zero)
                plan = variant.changed(microbatches=1).plan()
                if zero != space.zeros[0] and not plan.axes.storage:
                    continue
                counts = divisors(max(1, self._batch_size // plan.axes.batch_shards))
                counts = [space.microbatches] if space.microbatches else counts
                if answer := self._fewest(variant, plan, counts, must=must and not found):
                    # With one microbatch, stages 1 and 2 are the same program.
                    is_twin = zero == 1 and 2 in space.zeros and answer.outline.microbatches == 1
                    found += [] if is_twin else [answer]
        return found

    def _fewest(self, variant: Request, plan: Plan, counts: list[int], must: bool) -> Answer | None:
        def may_fit(count: int) -> bool:
            state = dataclasses.replace(plan, microbatches=count).bytes_per_device
            held = sum(state.values()) - state["gradients"] * (count == 1)
            activations = self._seen.example_bytes * self._batch_size / count / plan.mesh.size
            return held / split + _HOPE * activations <= variant.memory

        split = plan.axes.size(plan.axes.tensor)  # The solver may yet split the state so.
        answers = []
        if not self._seen.example_bytes or must:
            answers.append(self._answer(variant, counts[-1]))
        for count in filter(may_fit, counts):
            answers.append(self._answer(variant, count))
            if answers[-1].fits:
                break
        return min(answers, key=lambda answer: answer.rank, default=None)

    def _answer(self, variant: Request, microbatches: int) -> Answer:
        """Variants share a trace and, as far as they are ranked, the choice made for the first."""
        request = variant.changed(microbatches=microbatches)
        plan, known = request.plan(), self._solved.get(microbatches)
        traced = known.problem.traced if known else request.trace(plan)
        problem = Problem(traced, plan, request.hardware)
        if known and _same_options(problem, known.problem):
            return Answer.of(
                request, problem, evaluate(problem, known.optimum.choice, request.memory)
            )
        # Squeezing into memory is left to the microbatches, unless it only just fails to fit.
        free = find_optimum(problem, 2**62, time.monotonic() + self._time_limit)
        held = problem.memory.by_kind(free.choice)["activations"] * plan.mesh.size
        seen = self._seen
        seen.example_bytes = min(
            held * microbatches / self._batch_size, seen.example_bytes or math.inf
        )
        seen.compute = min(problem.compute_seconds(free.choice), seen.compute or math.inf)
        if request.memory < free.peak < request.memory * _NEAR_MISS:
            free = find_optimum(problem, request.memory, time.monotonic() + self._time_limit)
        answer = Answer.of(request, problem, free)
        self._solved[microbatches] = answer
        return answer


def _same_options(a: Problem, b: Problem) -> bool:
    return list(map(len, a.options)) == list(map(len, b.options))


def divisors(number: int) -> list[int]:
    def pairs() -> Iterator[int]:
        for n in range(1, math.isqrt(number) + 1):
            yield from (n, number // n) if number % n == 0 else ()

    return sorted(set(pairs()))
