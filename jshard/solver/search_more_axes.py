"""Search the layouts that have stages, a context axis, an expert axis or offloading."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from jax.sharding import AbstractMesh

from jshard.sharding.mesh import mesh_sizes
from jshard.sharding.plan import Plan
from jshard.solver.estimate import Estimate, WeightCost, estimate, memory_of, needs_estimate
from jshard.solver.example_cost import ExampleCost
from jshard.solver.request import Answer, Request
from jshard.solver.search import Space, divisors
from jshard.solver.solve import WORTH_NEW_ROLES
from jshard.utils.errors import ShardingError

# A shorter stretch of a sequence leaves a GPU's kernels too small for the estimate to hold.
_LEAST_STRETCH = 2048
_MOST_STAGES = 32
# A pipeline tries microbatches of so many sizes, from one example up.
_PIPELINE_SIZES = 3


def search_more_axes(
    request: Request,
    space: Space,
    plain: Sequence[Answer],
    deadline: Callable[[], float],
    *,
    is_fixed: bool,
) -> list[Estimate]:
    """The best of each mesh and remat, leaving out those that could not beat `plain`."""
    best = min((x.seconds for x in plain if x.fits), default=math.inf) * (1 - WORTH_NEW_ROLES)
    least: dict[str | None, float] = {}  # compute, for each remat
    for answer in plain:
        seconds = answer.problem.compute_seconds(answer.optimum.choice)
        least[answer.outline.remat] = min(seconds, least.get(answer.outline.remat, math.inf))
    found, devices, rows = list[Estimate](), request.mesh.size, request.batch_size
    for base in [request.mesh.abstract_mesh] if is_fixed else _tensor_meshes(request):
        priced = _Meshes(request, space, rows)
        for remat in space.remats:
            if least.get(remat, 0) >= best:
                continue
            own = dataclasses.replace(request, mesh=base).changed(remat=remat, tx=None)
            own = own if is_fixed else own.changed(context_method=None, virtual_stages=1)
            outline = own.changed(offload=None).plan()
            cost = ExampleCost(own, outline, deadline)
            compute = cost.compute * rows * outline.axes.size(outline.axes.tensor) / devices
            least[remat] = min(compute, least.get(remat, math.inf))
            for mesh in [base] if is_fixed else _meshes(base, request, cost, rows):
                x = priced.best(mesh, remat, cost, best / compute) if compute < best else None
                if x and not any(_makes_needless(answer, x.outline) for answer in plain):
                    found.append(x)
                    best = min(best, x.seconds * (1 + WORTH_NEW_ROLES)) if x.fits else best
    return sorted(found, key=lambda x: x.rank)


def _makes_needless(answer: Answer, plan: Plan) -> bool:
    """Whether `answer` is `plan` without offloading, and fits. A formula might rank it lower."""
    names, own = ("remat", "zero", "microbatches"), answer.outline
    is_same = all(getattr(own, name) == getattr(plan, name) for name in names)
    return answer.fits and is_same and own.mesh.shape == plan.mesh.shape and bool(plan.offload)


def _abstract(devices: int, **sizes: int) -> AbstractMesh:
    sizes = mesh_sizes({"replica": 1, "data": -1, "model": 1, **sizes}, devices)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def _tensor_meshes(request: Request) -> list[AbstractMesh]:
    devices = request.mesh.size
    return [
        _abstract(devices, model=n)
        for n in divisors(math.gcd(devices, request.hardware.gpus_per_host))
    ]


def _meshes(
    base: AbstractMesh, request: Request, cost: ExampleCost, rows: int
) -> Iterator[AbstractMesh]:
    model, per_host = base.shape["model"], request.hardware.gpus_per_host
    rest = base.size // model
    stages = [n for n in divisors(rest) if n <= min(cost.layers, _MOST_STAGES)]
    contexts = [
        n for n in divisors(rest) if n == 1 or (cost.heads and cost.seq >= n * _LEAST_STRETCH)
    ]
    experts = divisors(math.gcd(rest, cost.expert_shape[0] if cost.expert_shape else 1))
    for stage, context, expert in itertools.product(stages, contexts, experts):
        shards, spare = divmod(rest, stage * context * expert)
        if spare or rows % (shards * expert):
            continue
        spans = [per_host * 4**i for i in range(base.size.bit_length())] if stage == 1 else []
        for replica in sorted({1, *(base.size // n for n in spans if base.size % n == 0)}):
            if shards % replica == 0:
                sizes = {"stage": stage, "replica": replica, "expert": expert, "context": context}
                yield _abstract(base.size, model=model, **sizes)


class _Meshes:
    """Meshes with the same tensor axes. Each gets one plan, whose settings are then varied."""

    def __init__(self, request: Request, space: Space, rows: int) -> None:
        self._request, self._space, self._rows = request, space, rows
        self._plans: dict[AbstractMesh, tuple[Plan, WeightCost]] = {}

    def best(
        self, mesh: AbstractMesh, remat: str, cost: ExampleCost, slack: float
    ) -> Estimate | None:
        """`slack` is how many times its compute a step may take, to be of interest."""
        request, found = dataclasses.replace(self._request, mesh=mesh), []
        with contextlib.suppress(ShardingError):  # An override or a setting may not suit this mesh.
            if mesh not in self._plans:
                zero = max(self._space.zeros)
                plan = request.changed(zero=zero, tx=None, remat=None).plan(
                    cost.table, quietly=True
                )
                plan = dataclasses.replace(plan, optimizer_bytes=self._optimizer_bytes(plan))
                self._plans[mesh] = plan, WeightCost(plan, request.hardware)
            plan, weights = self._plans[mesh]
            zeros = self._space.zeros if plan.axes.storage else self._space.zeros[:1]
            for zero, chunks in itertools.product(zeros, self._virtual_stages(plan, cost)):
                own = dataclasses.replace(plan, remat=remat, zero=zero, virtual_stages=chunks)
                found += self._estimates(request, own, cost, weights, slack)
        if not found:
            return None
        best = min(found, key=lambda x: x.rank)
        names = "remat", "zero", "virtual_stages", "microbatches", "offload"
        settings = {name: getattr(best.outline, name) for name in names}
        return dataclasses.replace(best, request=request.changed(**settings))

    @functools.cached_property
    def _state_ratio(self) -> float:
        whole = dataclasses.replace(self._request, mesh=_abstract(1), overrides={})
        plan = whole.changed(context_method=None, virtual_stages=1, offload=None).plan()
        return plan.bytes_per_device["optimizer_state"] / _masters(plan)

    def _optimizer_bytes(self, plan: Plan) -> int:
        return round(self._state_ratio * _masters(plan))

    def _virtual_stages(self, plan: Plan, cost: ExampleCost) -> list[int]:
        counts = self._space.virtual_stages if plan.axes.stages else [1]
        return [n for n in counts if n * plan.schedule.stages <= cost.layers]

    def _estimates(
        self, request: Request, plan: Plan, cost: ExampleCost, weights: WeightCost, slack: float
    ) -> list[Estimate]:
        """With the least offloading that fits. If none does, the one that needs least memory."""
        space, tried = self._space, []
        counts = (
            [space.microbatches]
            if space.microbatches
            else divisors(self._rows // plan.axes.batch_shards)
        )
        counts = [n for n in counts if self._rows % (n * plan.axes.batch_shards) == 0]
        for offload in space.offloads:
            if "activations" in offload and (plan.axes.stages or plan.remat == "none"):
                continue
            plans = [
                dataclasses.replace(plan, microbatches=n, offload=tuple(offload))
                for n in (counts[-_PIPELINE_SIZES:] if plan.axes.stages else counts)
            ]
            plans = [x for x in plans if needs_estimate(x) and (1 - x.schedule.bubble) * slack > 1]
            plans = [x for x in plans if x.microbatches >= x.schedule.stages or space.microbatches]
            fits = functools.partial(_fits, request, cost, weights)
            fitting = filter(fits, plans if plans and fits(plans[-1]) else ())
            wanted = [*itertools.islice(fitting, _PIPELINE_SIZES if plan.axes.stages else 1)]
            if wanted or slack == math.inf:
                priced = (estimate(request, x, cost, weights) for x in wanted or plans[-1:])
                tried += [x for x in priced if x.host_bytes <= space.host_memory]
            if any(x.fits for x in tried):
                break
        return tried


def _fits(request: Request, cost: ExampleCost, weights: WeightCost, plan: Plan) -> bool:
    return memory_of(request, plan, cost, weights) <= request.memory


def _masters(plan: Plan) -> int:
    return max(1, sum(plan.placements[i].stored_bytes(plan.axes) for i in plan.trained))
