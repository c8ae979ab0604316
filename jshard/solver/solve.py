"""`jshard.solve`."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh

from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import planned_memory, usable_memory
from jshard.hardware.profiles import find_hardware
from jshard.hardware.startup import attached_devices
from jshard.hardware.topology import devices_of
from jshard.sharding.abstract_params import abstract_params
from jshard.sharding.axes import ALL_AXES, Axes
from jshard.sharding.mesh import make_mesh
from jshard.sharding.plan import Plan
from jshard.sharding.rules import Table
from jshard.solver.search.choice import Search, choose_layout
from jshard.solver.search.layouts import mesh_of
from jshard.solver.search.one_mesh import solve_request
from jshard.solver.search.request import Request
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.trees import PyTree


def solve(
    loss_fn: Callable[..., Any],
    params: PyTree | Callable[[], PyTree],
    batch: PyTree,
    mesh: Mesh | AbstractMesh | None = None,
    tx: optax.GradientTransformation | None = None,
    hardware: str | Hardware = "h100",
    memory: float | None = None,
    overrides: Table | None = None,
    *,
    devices: int | Sequence[Any] | None = None,
    shortlist: int | None = None,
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
      devices: in place of `mesh`, a list of devices or their number. The solver then chooses the
        mesh too, and each of ZeRO's stage, remat, microbatches and offloading that is not given.
        If JAX does not have that number of devices, the plan's mesh is abstract.
      shortlist: with `devices`, how many of the best layouts to compile and replay. By default 3.
      rules: like `overrides`, but as lenient as `make_plan`'s. This prices a model's own table.
      time_limit: seconds of search, after which the best plan so far is given, with its gap.
      rng: any key, if the step will give `loss_fn` one that it does not insist on.
      extras: the step's keyword arguments, or their shapes. Each is priced as replicated.
      **settings: `zero`, `microbatches`, `compute_dtype`, `remat` and the rest of `make_plan`'s.
        With no `remat`, the solver has the layers recompute as much as the limit calls for.
    """
    if (mesh is None) == (devices is None):
        raise ShardingError("Give solve a mesh, or devices= to have it choose one, but not both.")
    if devices is None and shortlist is not None:
        raise ShardingError("shortlist= needs devices=, since one mesh has no rivals to compile.")
    if not _is_number(time_limit) or time_limit < 0:
        raise ShardingError(f"time_limit={time_limit!r} is not a number of seconds.")
    mesh = mesh or _flat_mesh(devices)
    given = hardware, memory, overrides, rules, rng, extras
    request = make_request(loss_fn, params, batch, mesh, *given, tx=tx, **settings)
    with no_mesh():
        if devices is None:
            return solve_request(request, time_limit)
        search = Search(
            time_limit=time_limit,
            shortlist=Search.shortlist if shortlist is None else shortlist,
            is_memory_given=memory is not None,
            # Simulated devices only stand in for that many of the hardware's.
            is_hardware_absent=isinstance(devices, numbers.Integral),
        )
        return choose_layout(request, search)[0]


def _flat_mesh(devices: Any) -> Mesh | AbstractMesh:
    if not isinstance(devices, Sequence | np.ndarray):
        require_count("devices", devices)
        if devices != len(attached_devices()):
            return mesh_of(int(devices))
        devices = attached_devices()
    return make_mesh(data=-1, devices=list(np.ravel(devices)))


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
        has_key=rng is not None or needs_key(loss_fn, extras or {}),
        extras=extras,
        mesh=mesh,
        hardware=profile,
        memory=int(min(memory, 2**62)),
        rules={} if rules is None else rules,
        overrides={} if overrides is None else overrides,
        settings=settings,
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    try:
        return jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x))
    except TypeError as error:
        raise ShardingError(
            f"The batch holds a {type(x).__name__}. Give a pytree of arrays or ShapeDtypeStructs."
        ) from error


def needs_key(loss_fn: Callable[..., Any], extras: Mapping[str, PyTree]) -> bool:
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
