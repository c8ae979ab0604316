"""The best plan on one mesh, with as much remat as its memory calls for."""

import dataclasses
import functools
import operator
import time
from collections.abc import Callable, Iterator

import jax

from jshard.sharding.axes import BATCH_KEY
from jshard.sharding.plan import Plan
from jshard.sharding.remat import REMAT_POLICIES
from jshard.sharding.rules import read_table
from jshard.solver.search.estimate import needs_estimate, price
from jshard.solver.search.no_fit import no_fit
from jshard.solver.search.request import Priced, Request
from jshard.step.gradients import NoLayersError
from jshard.utils.partition_specs import axes_in, spec_of

# A smaller gain than this is within the cost model's error, so the mesh keeps the roles it has.
WORTH_NEW_ROLES = 0.05


def solve_request(request: Request, time_limit: float) -> Plan:
    deadline = functools.cache(lambda: time.monotonic() + time_limit)
    rank = operator.attrgetter("rank")
    ways = [min(_with_remats(way, deadline), key=rank) for way in batch_axis_choices(request)]
    best, notes = ways[0], []
    for other in ways[1:]:
        gain = 1 - other.seconds / best.seconds
        if other.rank < best.rank and (gain > WORTH_NEW_ROLES or not best.fits):
            best, other = other, best
        names = "+".join(other.outline.axes.wide(other.outline.axes.batch)) or "no axis"
        cost = f"take {other.seconds * 1e3:.2f} ms" if other.fits else "not fit"
        notes.append(f"With the batch split over {names}, a step would {cost}.")
    if not best.fits:
        raise no_fit(best, request, deadline)
    if best.outline.remat != request.settings.get("remat"):
        notes.append(f"The solver chose remat={best.outline.remat!r} to fit in memory.")
    return best.plan(tuple(notes))


def batch_axis_choices(request: Request) -> Iterator[Request]:
    """The mesh as it is, and then with its other axes given to the batch too, as in plain FSDP."""
    plan = request.plan()
    yield request
    axes, free = plan.axes, plan.axes.tensor
    given = read_table(request.overrides, "override", axes)
    given += read_table(request.rules, "rule", axes)
    if not free or needs_estimate(plan):
        return
    if any(r.pattern == BATCH_KEY or set(axes_in(r.spec)) & set(free) for r in given):
        return
    sizes = [x.shape[0] for x in jax.tree.leaves(request.batch) if x.shape]
    # ZeRO would spread a weight over these axes too, where an override has said that it is not.
    is_constrained = any(not rule.is_activation for rule in given)
    if sizes and sizes[0] % (plan.mesh.size * plan.microbatches) == 0 and not is_constrained:
        rules = {BATCH_KEY: spec_of([(*axes.batch, *free)]), **request.rules}
        yield dataclasses.replace(request, rules=rules)


def _with_remats(request: Request, deadline: Callable[[], float]) -> Iterator[Priced]:
    """The request as it is, and then with more recomputed for as long as memory is short."""
    answer = price(request, deadline)
    yield answer
    if request.settings.get("remat") is not None:
        return
    for remat in list(REMAT_POLICIES)[1:]:
        if answer.fits and not answer.is_squeezed:
            return
        try:
            answer = price(request.changed(remat=remat), deadline)
        except NoLayersError:
            return
        yield answer
