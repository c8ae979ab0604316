"""Estimate every mesh of some devices, with each ZeRO stage, remat and number of microbatches."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from jax.sharding import AbstractMesh

from jshard.sharding.mesh import mesh_sizes
from jshard.sharding.offload import OFFLOADABLE
from jshard.sharding.plan import Plan
from jshard.sharding.remat import REMAT_POLICIES
from jshard.solver.search.estimate import Estimate, WeightCost, estimate, memory_of
from jshard.solver.search.example_cost import ExampleCost
from jshard.solver.search.request import Request
from jshard.step.gradients import NoLayersError
from jshard.utils.errors import ShardingError

# A shorter shard of a sequence leaves a GPU's kernels too small for the estimate to hold.
_SHORTEST_SHARD = 2048
_MOST_STAGES = 32
# A pipeline tries microbatches of so many sizes, from one example up.
_PIPELINE_SIZES = 3
# A layout whose compute alone is this much slower than the best step is not estimated.
_HOPELESS = 1.1


@dataclasses.dataclass(frozen=True)
class Space:
    """What may be chosen."""

    is_mesh_fixed: bool = False
    zeros: Sequence[int] = (3, 2, 1)
    remats: Sequence[str | None] = tuple(REMAT_POLICIES)  # None alone, with no `run_layers`
    microbatches: int | None = None
    virtual_stages: Sequence[int] = (1, 2, 4, 8)
    offloads: Sequence[Sequence[str]] = ((), ("activations",), ("optimizer",), OFFLOADABLE)
    host_memory: float = math.inf  # what each device may offload


def rank_layouts(request: Request, space: Space, deadline: Callable[[], float]) -> list[Estimate]:
    """The best of each mesh and remat, the quickest first. Any that do not fit come last."""
    found: list[Estimate] = []
    least: dict[str | None, float] = {}  # compute, for each remat
    errors, bound, devices, rows = [], math.inf, request.mesh.size, request.batch_size
    bases = tensor_meshes(devices, request.hardware.gpus_per_host, rows)
    for base in [request.mesh.abstract_mesh] if space.is_mesh_fixed else bases:
        priced = _Meshes(request, space, rows)
        for remat in (x for x in space.remats if least.get(x, 0) < bound):
            own = dataclasses.replace(request, mesh=base).changed(remat=remat, tx=None)
            if not space.is_mesh_fixed:
                own = own.changed(context_method=None, virtual_stages=1)
            try:
                outline = own.changed(offload=None).plan()
                cost = ExampleCost(own, outline, deadline)
            except NoLayersError:
                if len(space.remats) == 1:
                    raise
                return rank_layouts(request, dataclasses.replace(space, remats=[None]), deadline)
            except ShardingError as error:  # An override may divide on some meshes only.
                errors.append(error)
                break
            compute = cost.compute * rows * outline.axes.size(outline.axes.tensor) / devices
            least[remat] = min(compute, least.get(remat, math.inf))
            for mesh in [base] if space.is_mesh_fixed else _meshes(base, request, cost, remat):
                if compute < bound and (best := priced.best(mesh, remat, cost, bound / compute)):
                    found.append(best)
                    bound = min(bound, best.seconds * _HOPELESS) if best.fits else bound
    if errors and not found:
        raise errors[0]
    return sorted(found, key=lambda x: x.rank)


def mesh_of(devices: int, **sizes: int) -> AbstractMesh:
    sizes = mesh_sizes({"replica": 1, "data": -1, "model": 1, **sizes}, devices)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def tensor_meshes(devices: int, per_host: int, rows: int) -> list[AbstractMesh]:
    """Tensor parallelism stays in a host, unless the batch is too small for that."""
    sizes = [n for n in divisors(devices) if per_host % n == 0 or devices <= per_host]
    if all(rows % (devices // n) for n in sizes):
        sizes += [n for n in divisors(devices) if rows % (devices // n) == 0][:2]
    return [mesh_of(devices, model=n) for n in sizes]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _meshes(
    base: AbstractMesh, request: Request, cost: ExampleCost, remat: str | None
) -> Iterator[AbstractMesh]:
    """Those with the tensor axis of `base`. ZeRO spans 1, 4, 16 ... or all hosts."""
    model, per_host = base.shape["model"], request.hardware.gpus_per_host
    rest = base.size // model
    most_stages = min(cost.layers, _MOST_STAGES) if remat else 1
    stages = [n for n in divisors(rest) if n <= most_stages]
    contexts = [
        n for n in divisors(rest) if n == 1 or (cost.heads and cost.seq >= n * _SHORTEST_SHARD)
    ]
    experts = divisors(math.gcd(rest, cost.expert_shape[0] if cost.expert_shape else 1))
    for stage, context, expert in itertools.product(stages, contexts, experts):
        shards, spare = divmod(rest, stage * context * expert)
        if spare or request.batch_size % (shards * expert):
            continue
        spans = [per_host * 4**i for i in range(base.size.bit_length())] if stage == 1 else []
        for replica in sorted({1, *(base.size // n for n in spans if base.size % n == 0)}):
            if shards % replica == 0:
                sizes = {"stage": stage, "replica": replica, "expert": expert, "context": context}
                yield mesh_of(base.size, model=model, **sizes)


class _Meshes:
    """Meshes with the same tensor axes. Each gets one plan, whose settings are then varied."""

    def __init__(self, request: Request, space: Space, rows: int) -> None:
        self._request, self._space, self._rows = request, space, rows
        self._plans: dict[AbstractMesh, tuple[Plan, WeightCost]] = {}

    def best(
        self, mesh: AbstractMesh, remat: str | None, cost: ExampleCost, slack: float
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
        whole = dataclasses.replace(self._request, mesh=mesh_of(1), overrides={})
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
            if "activations" in offload and (plan.axes.stages or plan.remat in ("none", None)):
                continue
            plans = [
                dataclasses.replace(plan, microbatches=n, offload=tuple(offload))
                for n in (counts[-_PIPELINE_SIZES:] if plan.axes.stages else counts)
            ]
            plans = [x for x in plans if (1 - x.schedule.bubble) * slack > 1]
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
