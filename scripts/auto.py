"""`--auto`: have the solver choose whatever the flags leave open."""

import contextlib
import dataclasses
import functools
import math
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import psutil
from jax.sharding import AbstractMesh, Mesh

import jshard
from jshard import ShardingError
from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import planned_memory, usable_from_planned, usable_memory
from jshard.hardware.profiles import find_hardware, hardware_for
from jshard.hardware.topology import devices_of, devices_per_host, is_compile_only
from jshard.scripts.devices import reshaped
from jshard.scripts.flags import JobFlags
from jshard.scripts.loss import loss_for
from jshard.scripts.optimizers import Optimizer, make_optimizer
from jshard.scripts.shortlist import Candidate, CompileStep, devices_to_compile_for, rank_by_replay
from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.offload import read_offload
from jshard.sharding.rules import Table
from jshard.solver.estimate import needs_estimate, price
from jshard.solver.no_fit import no_fit
from jshard.solver.remat_mix import can_mix, with_mixed_remat
from jshard.solver.request import Answer, Priced, Request
from jshard.solver.search import Space, mesh_shapes, search
from jshard.solver.search_more_axes import search_more_axes
from jshard.solver.solve import WORTH_NEW_ROLES, make_request
from jshard.utils.defaults import is_given
from jshard.utils.runtime import processes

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
# Past this share of the usable memory, XLA starts to recompute arrays on its own.
_BEFORE_XLA_REMAT = 0.95
# Copies to the host compete with the data's loading and with checkpoints, which nothing prices.
_WORTH_OFFLOADING = 0.02


def request_for(
    flags: JobFlags,
    create: Callable[[], Any],
    batch: Any,
    mesh: Mesh | AbstractMesh,
    hardware: Hardware | None,
    overrides: Table,
    settings: dict[str, Any],
    optimizer: Optimizer = "adamw",
) -> Request:
    memory, devices = parse_bytes(flags.memory), devices_of(mesh)
    profile = _profile(flags, hardware, devices)
    if memory is None:  # Hosts must agree on the limit to agree on a plan.
        memory = planned_memory(min(processes.gather(usable_memory(profile, devices))))
    tx = make_optimizer(1e-4, 1000, optimizer)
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
    flags: JobFlags,
    request: Request,
    create: Callable[..., Any],
    table: Table,
    layers: int,
    compile_step: CompileStep,
) -> tuple[jshard.Plan, tuple[Candidate, ...]]:
    """The best plan, and every layout that was priced, the chosen one first."""
    # A scan is traced in a moment at any depth, so it stands in for the layers while searching.
    quick = request
    patterns = [*request.overrides, *(flags.no_zero or ())]
    if not flags.scan and not any(re.search(r"/\d", pattern) for pattern in patterns):
        with contextlib.suppress(ShardingError):  # Layers that differ cannot be scanned.
            scanned = abstract_params(functools.partial(create, scan=True))
            quick = dataclasses.replace(request, abstract=scanned, unroll=True)

    def deadline() -> float:
        return time.monotonic() + flags.time_limit

    devices = devices_to_compile_for(request) if flags.shortlist else []
    usable = request.memory if flags.memory else usable_from_planned(request.memory)
    # The very step that is compiled needs no margin for the solver's error.
    spendable = max(request.memory, int(usable * _BEFORE_XLA_REMAT) * bool(devices and flags.scan))
    ranked = _ranked(flags, quick, table, layers, spendable, deadline)
    ranked, compiled = rank_by_replay(flags, ranked, devices, usable, compile_step, deadline)

    solved = []
    for found in [x for x in ranked if x.fits][:_TRIES] or ranked[:1]:
        solved.append(_in_full(found, request, deadline))
        if solved[-1].fits:
            break
    else:
        least = min(solved, key=lambda x: x.peak)
        raise no_fit(least, least.request.changed(remat=flags.remat), functools.cache(deadline))
    if jax.process_count() > 1 and solved[-1].gap != 0:
        raise ShardingError(
            "The solver ran out of time, so hosts might disagree on the plan. Save one with "
            "jshard plan --auto --save FILE, and give every host --rules FILE."
        )
    pairs = zip([*solved, *ranked[len(solved) :]], ranked, strict=True)
    candidates = [Candidate.of(x, compiled.get(id(found))) for x, found in pairs]
    chosen = candidates.pop(len(solved) - 1)
    return solved[-1].plan(), (chosen, *sorted(candidates, key=lambda c: (not c.fits, c.step_ms)))


def _ranked(
    flags: JobFlags,
    request: Request,
    table: Table,
    layers: int,
    spendable: int,
    deadline: Callable[[], float],
) -> list[Priced]:
    """Layouts with more axes take the model's own `table`, and must win by a margin.

    A mix of remats may fill `spendable` bytes.
    """
    mesh, is_fixed = request.mesh, is_given(flags.mesh)
    space, plain, errors = _space(flags, request), list[Answer](), []
    if not flags.offload and not (is_fixed and needs_estimate(request.plan())):
        try:
            plain = search(request, space, flags.time_limit)
        except ShardingError as error:  # A flag may ask for an axis that these meshes lack.
            errors.append(error)
    own = dataclasses.replace(request, rules=table, mesh=mesh.abstract_mesh)
    ranked = [*plain, *search_more_axes(own, space, plain, deadline, is_fixed=is_fixed)]
    if not ranked:  # Pricing the flags as they stand says what is wrong with them.
        if errors:
            raise errors[0]
        return [price(own, deadline)]

    def rank(x: Priced) -> tuple[bool, float]:
        margin = WORTH_NEW_ROLES * needs_estimate(x.outline) + _WORTH_OFFLOADING * len(
            x.outline.offload
        )
        return not x.fits, x.rank[1] / (1 - margin)

    # The best of each remat may gain by mixing in the lighter ones, but not past their own speed.
    for i, remat in enumerate(space.remats[1:], 1):
        fitting = [x for x in plain if x.fits and x.outline.remat == remat and can_mix(x.outline)]
        best = min(map(rank, ranked))[1]
        quicker = {x.outline.remat for x in plain if x.seconds < best}
        quicker.discard("matmuls")  # It would give up attention's results, which save the most.
        # The nearest saves the most time for each byte.
        lighter = next((x for x in reversed(space.remats[:i]) if x in quicker), None)
        if fitting and lighter:
            mixed = with_mixed_remat(fitting[0].limited_to(spendable), layers, lighter, deadline)
            ranked += filter(None, [mixed])
    return sorted(ranked, key=rank)


def _space(flags: JobFlags, request: Request) -> Space:
    mesh, rows, is_fixed = request.mesh, request.batch_size, is_given(flags.mesh)
    per_host, chunks = request.hardware.gpus_per_host, flags.virtual_stages
    # A scan copies what it saves, so saving everything is slower than "minimal", and larger.
    remats = [x for x in Space.remats if not (flags.scan and x == "none")]
    return Space(
        meshes=[[mesh.abstract_mesh]] if is_fixed else mesh_shapes(mesh.size, per_host, rows),
        zeros=[flags.zero] if is_given(flags.zero) else Space.zeros,
        remats=[flags.remat] if flags.remat else remats,
        microbatches=flags.microbatches if is_given(flags.microbatches) else None,
        virtual_stages=[chunks] if is_given(chunks) else Space.virtual_stages,
        offloads=[read_offload(flags.offload, flags.remat)] if flags.offload else Space.offloads,
        host_memory=math.inf if flags.offload else _host_memory(request),
        may_widen=is_fixed,
    )


def _host_memory(request: Request) -> int:
    """For each device. A host that is not attached is taken to have as much as its GPUs do."""
    devices = devices_of(request.mesh)
    if not devices or is_compile_only(devices[0]):
        return request.hardware.memory_bytes
    return min(processes.gather(psutil.virtual_memory().total // 2 // devices_per_host(devices)))


def _in_full(found: Priced, request: Request, deadline: Callable[[], float]) -> Priced:
    """On the model and the devices themselves."""
    mesh = reshaped(request.mesh, dict(found.request.mesh.shape))
    exact = dataclasses.replace(found.request, abstract=request.abstract, mesh=mesh, unroll=False)
    if needs_estimate(found.outline):  # The model's table serves it scanned or not.
        return dataclasses.replace(found, request=exact)
    return exact.answer(deadline)


def parse_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\d\d?)?)\s*([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise ShardingError(
            f"Cannot read --memory {text}. Give bytes, or a size like 70GiB or 75GB."
        )
    return int(float(found[1]) * _UNITS[found[2]])
