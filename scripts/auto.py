"""`--auto`: have the solver choose whatever the flags leave open."""

import contextlib
import dataclasses
import functools
import re
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

import jshard
from jshard import ShardingError
from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import planned_memory, usable_memory
from jshard.hardware.profiles import find_hardware, hardware_for
from jshard.hardware.topology import devices_of, devices_per_host
from jshard.scripts.flags import JobFlags
from jshard.scripts.loss import loss_for
from jshard.scripts.optimizers import make_optimizer
from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.mesh import describe_sizes
from jshard.sharding.rules import Table
from jshard.solver.no_fit import no_fit
from jshard.solver.request import Answer, Request
from jshard.solver.search import Space, mesh_shapes, search
from jshard.solver.solve import make_request
from jshard.utils import processes
from jshard.utils.defaults import is_given

_UNITS = {
    "": 1,
    "b": 1,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "mib": 2**20,
    "gib": 2**30,
    "tib": 2**40,
}
# So many layouts that fitted in the search are solved in full before giving up.
_TRIES = 4


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One whole layout, with its predicted time and memory."""

    mesh: str
    rows: str  # the axes that split the batch
    zero: int
    remat: str | None
    microbatches: int
    step_ms: float
    peak_bytes: int
    fits: bool

    @classmethod
    def of(cls, answer: Answer) -> "Candidate":
        plan, optimum = answer.problem.plan, answer.optimum
        mesh = describe_sizes({name: n for name, n in plan.mesh.shape.items() if n > 1})
        rows = "+".join(answer.problem.cluster.batch)
        settings = plan.zero, plan.remat, plan.microbatches
        return cls(
            mesh or "data=1", rows, *settings, optimum.seconds * 1e3, optimum.peak, optimum.fits
        )


def reshaped(mesh: Mesh | AbstractMesh, sizes: dict[str, int]) -> Mesh | AbstractMesh:
    """The same devices in another shape."""
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return jshard.make_mesh(**sizes, devices=list(mesh.devices.flat))


def request_for(
    flags: JobFlags,
    create: Callable[[], Any],
    batch: Any,
    mesh: Mesh | AbstractMesh,
    hardware: Hardware | None,
    overrides: Table,
    settings: dict[str, Any],
) -> Request:
    memory, devices = parse_bytes(flags.memory), devices_of(mesh)
    profile = _profile(flags, hardware, devices)
    if memory is None:  # Hosts must agree on the limit to agree on a plan.
        memory = planned_memory(min(processes.gather(usable_memory(profile, devices))))
    tx = make_optimizer(1e-4, steps=1000)
    return make_request(
        loss_for(flags),
        create,
        batch,
        mesh,
        profile,
        memory,
        overrides,
        tx=tx,
        **settings,
    )


def _profile(flags: JobFlags, hardware: Hardware | None, devices: list[Any]) -> Hardware:
    """--auto-hardware gives the rates, but the devices say how many of them share a host."""
    if not flags.auto_hardware:
        return hardware or hardware_for(devices)
    profile = find_hardware(flags.auto_hardware)
    if hardware:
        return dataclasses.replace(profile, gpus_per_host=hardware.gpus_per_host)
    if devices and devices[0].platform != "cpu":
        return dataclasses.replace(profile, gpus_per_host=devices_per_host(devices))
    return profile


def choose(
    flags: JobFlags, request: Request, create: Callable[..., Any]
) -> tuple[jshard.Plan, tuple[Candidate, ...]]:
    """The best plan, and every layout that was priced, the chosen one first."""
    mesh, rows = request.mesh, len(request.batch["tokens"])
    is_fixed = is_given(flags.mesh)
    space = Space(
        meshes=[[mesh.abstract_mesh]]
        if is_fixed
        else mesh_shapes(mesh.size, request.hardware.gpus_per_host, rows),
        zeros=[flags.zero] if is_given(flags.zero) else Space.zeros,
        remats=[flags.remat] if flags.remat else Space.remats,
        microbatches=flags.microbatches if is_given(flags.microbatches) else None,
        may_widen=is_fixed,
    )
    # A scan is traced in a moment at any depth, so it stands in for the layers while searching.
    quick = request
    patterns = [*request.overrides, *(flags.no_zero or ())]
    if not flags.scan and not any(re.search(r"/\d", pattern) for pattern in patterns):
        with contextlib.suppress(ShardingError):  # Layers that differ cannot be scanned.
            scanned = abstract_params(functools.partial(create, scan=True))
            quick = dataclasses.replace(request, abstract=scanned, unroll=True)
    ranked = search(quick, space, flags.time_limit)

    solved = []
    for found in [a for a in ranked if a.optimum.fits][:_TRIES] or ranked[:1]:
        shaped = reshaped(mesh, dict(found.request.mesh.shape))
        exact = dataclasses.replace(
            found.request, abstract=request.abstract, mesh=shaped, unroll=False
        )
        solved.append(exact.answer(lambda: time.monotonic() + flags.time_limit))
        if solved[-1].optimum.fits:
            break
    else:
        least = min(solved, key=lambda answer: answer.optimum.peak)
        raise no_fit(
            least, least.request, functools.cache(lambda: time.monotonic() + flags.time_limit)
        )
    if jax.process_count() > 1 and solved[-1].optimum.gap != 0:
        raise ShardingError(
            "The solver ran out of time, so hosts might disagree on the plan. Save one with "
            "jshard plan --auto --save FILE, and give every host --rules FILE."
        )
    others = [*solved[:-1], *ranked[len(solved) :]]
    candidates = sorted(map(Candidate.of, others), key=lambda c: (not c.fits, c.step_ms))
    return solved[-1].plan(), (Candidate.of(solved[-1]), *candidates)


def parse_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\d\d?)?)\s*([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise ShardingError(
            f"Cannot read --memory {text}. Give bytes, or a size like 70GiB or 75GB."
        )
    return int(float(found[1]) * _UNITS[found[2]])
