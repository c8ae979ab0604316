"""`jshard.solve`."""

import dataclasses
import functools
import inspect
import math
import numbers
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh

from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import planned_memory, usable_memory
from jshard.hardware.profiles import find_hardware
from jshard.hardware.topology import devices_of
from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.axes import ALL_AXES, BATCH_KEY, Axes
from jshard.sharding.plan import Plan
from jshard.sharding.remat import REMAT_POLICIES
from jshard.sharding.rules import Table, read_table
from jshard.sharding.specs import axes_in, spec_of
from jshard.solver.estimate import needs_estimate, price
from jshard.solver.no_fit import no_fit
from jshard.solver.request import Priced, Request
from jshard.step.gradients import NoLayersError
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError
from jshard.utils.trees import PyTree

# A smaller gain than this is within the cost model's error, so the mesh keeps the roles it has.
WORTH_NEW_ROLES = 0.05


def solve(
    loss_fn: Callable[..., Any],
    params: PyTree | Callable[[], PyTree],
    batch: PyTree,
    mesh: Mesh | AbstractMesh,
    tx: optax.GradientTransformation | None = None,
    hardware: str | Hardware = "h100",
    memory: float | None = None,
    overrides: Table | None = None,
    *,
    rules: Table | None = None,
    time_limit: float = 60,
    rng: jax.Array | None = None,
    extras: Mapping[str, PyTree] | None = None,
    **settings: Any,
) -> Plan:
    """The quickest plan that fits, from shapes alone. Its `prediction` holds what it should cost.

    Args:
      loss_fn: as for `make_train_step`.
      params: as for `make_plan`.
      batch: one step's batch, over all devices: arrays or their shapes.
      mesh: from `make_mesh`, or your own. It may be abstract, or of other devices than `hardware`.
      tx: an optimizer, to count its state. By default, Adam's is assumed.
      hardware: a name in `HARDWARE`, a `Hardware`, or the path of a profile.
      memory: bytes on each device. By default, a little under what JAX may use: that is read from
        attached GPUs, and otherwise comes to 85% of the hardware's.
      overrides: hard constraints. The rest is solved round them.
      rules: like `overrides`, but as lenient as `make_plan`'s. This prices a model's own table.
      time_limit: seconds of search, after which the best plan so far is given, with its gap.
      rng: any key, if the step will give `loss_fn` one that it does not insist on.
      extras: the step's keyword arguments, or their shapes. Each is priced as replicated.
      **settings: `zero`, `microbatches`, `compute_dtype`, `remat` and the rest of `make_plan`'s.
        With no `remat`, the solver has `run_layers` recompute as much as the limit calls for.
    """
    request = make_request(
        loss_fn,
        params,
        batch,
        mesh,
        hardware,
        memory,
        overrides,
        rules,
        rng,
        extras,
        tx=tx,
        **settings,
    )
    with no_mesh():
        return solve_request(request, time_limit)


def make_request(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    mesh: Mesh | AbstractMesh,
    hardware: str | Hardware,
    memory: float | None = None,
    overrides: Table | None = None,
    rules: Table | None = None,
    rng: jax.Array | None = None,
    extras: Mapping[str, PyTree] | None = None,
    **settings: Any,
) -> Request:
    profile = find_hardware(hardware)
    if memory is None:
        memory = planned_memory(usable_memory(profile, devices_of(mesh)))
    if not _is_number(memory) or memory < 1:
        raise ShardingError(f"memory={memory!r} is not a number of bytes, such as 70 * 2**30.")
    if not isinstance(rules, Mapping | None):
        raise ShardingError("rules must be a dict from a path pattern to a PartitionSpec.")
    own_names = {name: settings.get(f"{name}_axis") for name in ALL_AXES}
    return Request(
        loss_fn=loss_fn,
        abstract=abstract_params(params, Axes.of(mesh, **own_names)),
        batch=jax.tree.map(_shape_of, batch),
        has_key=rng is not None or _needs_key(loss_fn, extras or {}),
        extras=extras,
        mesh=mesh,
        hardware=profile,
        memory=int(min(memory, 2**62)),
        rules={} if rules is None else rules,
        overrides={} if overrides is None else overrides,
        settings=settings,
    )


def solve_request(request: Request, time_limit: float) -> Plan:
    if not _is_number(time_limit) or time_limit < 0:
        raise ShardingError(f"time_limit={time_limit!r} is not a number of seconds.")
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


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    try:
        return jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x))
    except TypeError as error:
        raise ShardingError(
            f"The batch holds a {type(x).__name__}. Give a pytree of arrays or ShapeDtypeStructs."
        ) from error


def _needs_key(loss_fn: Callable[..., Any], extras: Mapping[str, PyTree]) -> bool:
    if not callable(loss_fn):
        raise ShardingError(
            "solve's first argument must be the loss function, loss_fn(params, batch)."
        )
    try:
        inspect.signature(loss_fn).bind(None, None, **extras)
    except TypeError:
        return True
    except ValueError:  # It has no signature to read.
        pass
    return False
