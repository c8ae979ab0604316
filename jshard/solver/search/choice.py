"""Choose a whole layout: estimate them all, solve the best few, and replay those that are close."""

import dataclasses
import functools
import re
import time
from collections.abc import Callable

import jax
import psutil

from jshard.hardware.memory import usable_from_planned
from jshard.hardware.topology import devices_of, devices_per_host, is_compile_only
from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.mesh import reshaped
from jshard.sharding.offload import read_offload
from jshard.sharding.plan import Plan
from jshard.sharding.rules import Table
from jshard.solver.search.estimate import Estimate, needs_estimate, price
from jshard.solver.search.layouts import Space, rank_layouts
from jshard.solver.search.no_fit import no_fit
from jshard.solver.search.one_mesh import WORTH_NEW_ROLES, batch_axis_choices
from jshard.solver.search.remat_mix import can_mix, with_mixed_remat
from jshard.solver.search.request import Priced, Request
from jshard.solver.search.shortlist import Candidate, devices_to_compile_for, rank_by_replay
from jshard.utils.defaults import is_given
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.runtime import processes

Deadline = Callable[[], float]

# So many of the estimate's best go to the integer program, beside the best of each remat.
_SOLVED = 4
# So many layouts that fitted are solved on the model itself before giving up.
_TRIES = 4
# Past this share of the usable memory, XLA starts to recompute arrays on its own.
_BEFORE_XLA_REMAT = 0.95
# Copies to the host compete with the data's loading and with checkpoints, which nothing prices.
_WORTH_OFFLOADING = 0.02
# No mix of remats wins back more than this.
_WORTH_MIXING = 1.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    time_limit: float  # seconds for each integer program
    shortlist: int = 3
    is_mesh_fixed: bool = False
    is_memory_given: bool = False
    is_hardware_absent: bool = False
    usual_rules: Table | None = None  # the model's own, which spare the estimates a search


def choose_layout(request: Request, search: Search) -> tuple[Plan, tuple[Candidate, ...]]:
    """The best plan, and every layout that was priced, the chosen one first."""

    def deadline() -> float:
        return time.monotonic() + search.time_limit

    devices = []
    if search.shortlist != 0:
        require_count("shortlist", search.shortlist)
        devices = devices_to_compile_for(request, search.is_hardware_absent)
    usable = request.memory if search.is_memory_given else usable_from_planned(request.memory)
    spendable = request.memory
    if devices and _is_scanned(request):  # The very step is compiled, so it needs no margin.
        spendable = max(spendable, int(usable * _BEFORE_XLA_REMAT))
    ranked = _ranked(_scanned_twin(request), search, _space(request, search), spendable, deadline)
    ranked, compiled = rank_by_replay(ranked, search.shortlist, devices, usable, deadline)

    solved = []
    for found in [x for x in ranked if x.fits][:_TRIES] or ranked[:1]:
        solved.append(_in_full(found, request, deadline))
        if solved[-1].fits:
            break
    else:
        least = min(solved, key=lambda x: x.peak)
        asked = least.request.changed(remat=request.settings.get("remat"))
        raise no_fit(least, asked, functools.cache(deadline))
    if jax.process_count() > 1 and solved[-1].gap != 0:
        raise ShardingError(
            "The solver ran out of time, so hosts might disagree on the plan. Save one with "
            "jshard plan --auto --save FILE, and give every host --rules FILE."
        )
    pairs = zip([*solved, *ranked[len(solved) :]], ranked, strict=True)
    candidates = [Candidate.of(x, compiled.get(id(found))) for x, found in pairs]
    chosen = candidates.pop(len(solved) - 1)
    return solved[-1].plan(), (chosen, *sorted(candidates, key=lambda c: (not c.fits, c.step_ms)))


def _is_scanned(request: Request) -> bool:
    return any(leaf.stacked for leaf in request.abstract.leaves)


def _scanned_twin(request: Request) -> Request:
    """A scan is traced in a moment at any depth, so it stands in for a model's list of layers."""
    abstract, patterns = request.abstract, [*request.overrides, *request.rules]
    patterns += [*request.settings.get("no_zero", ()), *(request.settings.get("trainable") or ())]
    if _is_scanned(request) or any(re.search(r"/\d", pattern) for pattern in patterns):
        return request
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in abstract.leaves]
    model = abstract.statics.merge(abstract.structure.unflatten(shapes))
    scanned = model.scanned_shapes() if hasattr(model, "scanned_shapes") else None
    if scanned is None:
        return request
    return dataclasses.replace(request, abstract=abstract_params(scanned), unroll=True)


def _space(request: Request, search: Search) -> Space:
    """A setting that is given is not chosen."""
    given = {name: x for name, x in request.settings.items() if is_given(x) and x != ()}
    # A scan copies what it saves, so to save everything never pays.
    remats = [x for x in Space.remats if not (x == "none" and _is_scanned(request))]
    space = Space(
        is_mesh_fixed=search.is_mesh_fixed,
        zeros=[given["zero"]] if "zero" in given else Space.zeros,
        remats=[given["remat"]] if "remat" in given else remats,
        microbatches=given.get("microbatches"),
    )
    if "virtual_stages" in given:
        space = dataclasses.replace(space, virtual_stages=[given["virtual_stages"]])
    if offload := given.get("offload"):
        return dataclasses.replace(space, offloads=[read_offload(offload, given.get("remat"))])
    return dataclasses.replace(space, host_memory=_host_memory(request))


def _host_memory(request: Request) -> float:
    """For each device. A host that is not attached is taken to have as much as its GPUs do."""
    devices = devices_of(request.mesh)
    if not devices or is_compile_only(devices[0]):
        return request.hardware.memory_bytes
    return min(processes.gather(psutil.virtual_memory().total // 2 // devices_per_host(devices)))


def _rank(x: Priced) -> tuple[bool, float]:
    """A layout with more axes, or with offloading, must win by a margin."""
    margin = WORTH_NEW_ROLES * needs_estimate(x.outline) + _WORTH_OFFLOADING * len(
        x.outline.offload
    )
    return not x.fits, x.rank[1] / (1 - margin)


def _ranked(
    request: Request, search: Search, space: Space, spendable: int, deadline: Deadline
) -> list[Priced]:
    """A mix of remats may fill `spendable` bytes."""
    usual = dataclasses.replace(
        request, rules=search.usual_rules or request.rules, mesh=request.mesh.abstract_mesh
    )
    estimates = rank_layouts(usual, space, deadline)
    if not estimates:  # Pricing the settings as they stand says what is wrong with them.
        return [price(usual, deadline)]
    plain = [x for x in estimates if not needs_estimate(x.outline)]
    firsts = {x.outline.remat: x for x in reversed(plain) if x.fits}.values()
    plain = [x for i, x in enumerate(plain) if i < _SOLVED or any(x is first for first in firsts)]
    solved = [answer for x in plain for answer in _solved(x, request, space, deadline)]
    ranked = sorted([*solved, *(x for x in estimates if needs_estimate(x.outline))], key=_rank)

    # The best of a remat may gain by giving some layers the next lighter one.
    for i, remat in enumerate(space.remats[1:], 1):
        fitting = [x for x in solved if x.fits and x.outline.remat == remat and can_mix(x.outline)]
        # "matmuls" would give up attention's results, which save the most.
        lighter = next((x for x in reversed(space.remats[:i]) if x != "matmuls"), None)
        best = min(fitting, key=_rank, default=None)
        if best and lighter and best.seconds < _WORTH_MIXING * ranked[0].seconds:
            mixed = with_mixed_remat(
                best.limited_to(spendable), plain[0].cost.layers, lighter, deadline
            )
            ranked += filter(None, [mixed])
    return sorted(ranked, key=_rank)


def _solved(found: Estimate, request: Request, space: Space, deadline: Deadline) -> list[Priced]:
    """With each operation's layout chosen for this very mesh, batch and memory."""
    own = dataclasses.replace(found.request, rules=request.rules)
    ways = batch_axis_choices(own) if space.is_mesh_fixed else [own]
    return [way.answer(deadline) for way in ways]


def _in_full(found: Priced, request: Request, deadline: Deadline) -> Priced:
    """On the model and the devices themselves."""
    mesh = reshaped(request.mesh, dict(found.request.mesh.shape))
    exact = dataclasses.replace(found.request, abstract=request.abstract, mesh=mesh, unroll=False)
    if needs_estimate(found.outline):  # Its table serves the model scanned or not.
        return dataclasses.replace(found, request=exact)
    return exact.answer(deadline)
