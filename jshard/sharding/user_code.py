"""Trace code that jshard did not write, on whichever kind of mesh it was written for."""

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jshard.ir.tracing import Traced, trace
from jshard.sharding.layout import ModelLayout
from jshard.utils.current_mesh import abstract_mesh
from jshard.utils.errors import ShardingError, ShardingWarning
from jshard.utils.linen_boxes import unconstrained_boxes
from jshard.utils.partition_specs import dims_of, spec_of
from jshard.utils.source_lines import blame
from jshard.utils.trees import PyTree

_ABOUT_MESHES = re.compile(r"mesh|sharding|partitionspec|shard_map", re.IGNORECASE)
_MESH_FIX = (
    "It was tried on Auto axes and on Explicit ones. Give the plan a mesh with the axes that the "
    "model names (make_plan takes data_axis= and model_axis=), and give each weight a rule with "
    "the layout that the model expects, or use jax.reshard on it there."
)
_UNBOUND_AXIS = re.compile(r"unbound axis name: ([^.\s]+)", re.IGNORECASE)
_AXIS_FIX = (
    "That is for pmap or shard_map. A loss here sees the whole batch, as on one device, so leave "
    "the collective out, or call it inside jax.shard_map."
)
_VALUE_FIX = (
    "Python needs that value while the step is traced, and every array among the parameters, the "
    "batch and the extras is unknown then, Python numbers too. Close over it, or use jax.lax.cond."
)


def first_that_traces(attempts: Iterable[Callable[[], Traced]]) -> Traced:
    """Each is tried for as long as JAX objects to the mesh. Other errors are the caller's own."""
    errors = []
    for attempt in attempts:
        try:
            with unconstrained_boxes():
                return attempt()
        except ShardingError:
            raise
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as x:
            raise _refusal(x, _VALUE_FIX) from x
        except Exception as error:  # JAX raises several types for these, some of them private.
            if _UNBOUND_AXIS.search(str(error)):
                raise _refusal(error, _AXIS_FIX) from error
            if not _ABOUT_MESHES.search(str(error)):
                raise
            errors.append(error)
    # The first may say only that the axes are of the other kind.
    cause = errors[min(1, len(errors) - 1)] if "Auto" in str(errors[0]) else errors[0]
    raise _refusal(cause, _MESH_FIX) from cause


def _refusal(error: Exception, fix: str) -> ShardingError:
    said = str(error).strip().partition("\n")[0].rstrip(".")
    return ShardingError(f"The model cannot be traced{blame(error)}: {said}.\n{fix}")


def _trace_as_one_replica(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    """Code for `pmap`, such as a BatchNorm with an axis_name, means what it does on one device."""
    try:
        return trace(function, *args)
    except NameError as error:
        if not (unbound := _UNBOUND_AXIS.search(str(error))):
            raise
        on_one = jax.vmap(function, None, None, axis_name=unbound[1], axis_size=1)
        try:
            traced = _trace_as_one_replica(on_one, *args)
        except ValueError:  # A result depends on the replica's index.
            raise error from None
        warnings.warn(
            f"The model uses the axis {unbound[1]!r}{blame(error)}, which no pmap or shard_map "
            "binds. It runs as the only replica on that axis, with the whole batch.",
            ShardingWarning,
            stacklevel=2,
        )
        return traced


def trace_model(
    function: Callable[..., PyTree], plan: ModelLayout, batch: PyTree, *others: PyTree
) -> Traced:
    """Trace `function(leaves, batch, *others)`, with the leaves as the passes supply them."""
    leaves = [jax.ShapeDtypeStruct(p.shape, plan.compute_dtype_of(p)) for p in plan.placements]

    def on_explicit(mesh: AbstractMesh, weights: Sequence[Any], names: Sequence[str]) -> Traced:
        def typed(x: Any, spec: PartitionSpec = PartitionSpec()) -> Any:  # noqa: B008
            aval = jax.typeof(x)
            divides = aval.shape and aval.shape[0] % plan.axes.size(dims_of(spec, 1)[0]) == 0
            sharding = NamedSharding(mesh, spec if divides else PartitionSpec())
            return jax.ShapeDtypeStruct(
                aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
            )

        inputs = jax.tree.map(lambda x: typed(x, spec_of([names])), batch)
        with abstract_mesh(mesh):
            arguments = list(map(typed, leaves, weights)), inputs, *jax.tree.map(typed, others)
            return trace(function, *arguments)

    def attempts() -> Iterator[Callable[[], Traced]]:
        yield lambda: _trace_as_one_replica(function, leaves, batch, *others)
        # Types only have to get the model traced. The plan still decides every weight's layout.
        written = [p.used if p.written is None else p.written for p in plan.placements]
        batches = dict.fromkeys([plan.axes.wide(plan.axes.batch), plan.axes.batch[-1:], ()])
        for mesh, weights, names in itertools.product(
            plan.axes.explicit_twins, [written, [PartitionSpec()] * len(written)], batches
        ):
            yield functools.partial(on_explicit, mesh, weights, names)

    return first_that_traces(attempts())
