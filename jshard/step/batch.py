"""Batches: split over the devices, and into microbatches."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jshard.hardware.compile_only import is_compile_only
from jshard.hardware.topology import by_host
from jshard.sharding.axes import Axes
from jshard.sharding.plan import Plan
from jshard.utils.current_mesh import no_mesh
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import spec_of
from jshard.utils.trees import PyTree, leaves_with_paths


@no_mesh()
def shard_batch(batch: PyTree, plan: Plan, *, local: bool = False) -> PyTree:
    """Split the first dimension of every array over the batch's axes. Scalars are replicated.

    With `local=True` each process gives its own examples, as many as every other process and
    none the same, on any mesh. Together they make the global batch.

    Given shapes, or a mesh of compile-only devices, it returns shapes to compile a step with.
    """
    axes = plan.axes
    axes.require_devices()
    processes = len({d.process_index for d in axes.mesh.devices.flat}) if local else 1
    check_batch(batch, axes, plan.microbatches, processes=processes)
    only_shapes = is_compile_only(axes.device)

    def place(x: Any) -> Any:
        sharding = axes.sharding(batch_spec(np.ndim(x), axes))
        if isinstance(x, jax.ShapeDtypeStruct) or only_shapes:
            shape = (len(x) * processes, *x.shape[1:]) if np.ndim(x) else ()
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x), sharding=sharding)
        if processes > 1 and np.ndim(x):
            return _from_local_rows(np.asarray(x), sharding, processes)
        if sharding.is_fully_addressable or isinstance(x, jax.Array):
            return jax.device_put(x, sharding)
        # device_put would compare the array between processes, which blocks.
        return jax.make_array_from_process_local_data(sharding, np.asarray(x), np.shape(x))

    return jax.tree.map(place, batch)


def _from_local_rows(rows: np.ndarray, sharding: NamedSharding, processes: int) -> jax.Array:
    shape = (len(rows) * processes, *rows.shape[1:])
    if len(_addressed_rows(sharding, shape[0])) == len(rows):
        return jax.make_array_from_process_local_data(sharding, rows, shape)
    # The model axis spans processes, so each needs rows that the others hold.
    devices = by_host(sharding.device_set)
    by_process = Mesh(np.array(devices).reshape(processes, -1), ("process", "local"))
    held = NamedSharding(by_process, PartitionSpec("process"))
    return jax.device_put(jax.make_array_from_process_local_data(held, rows, shape), sharding)


def needed_rows(count: int, plan: Plan) -> list[int]:
    """Which of a global batch's `count` rows this process's devices hold, in order."""
    return _addressed_rows(plan.axes.sharding(batch_spec(1, plan.axes)), count)


def shard_needed_rows(rows: PyTree, count: int, plan: Plan) -> PyTree:
    """The global batch of `count` rows, from each process's `needed_rows`. Nothing travels."""
    sharding = plan.axes.sharding(batch_spec(1, plan.axes))
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, x, (count, *x.shape[1:])), rows
    )


def _addressed_rows(sharding: NamedSharding, count: int) -> list[int]:
    indices = sharding.addressable_devices_indices_map((count,)).values()
    return sorted({row for index in indices if index for row in range(count)[index[0]]})


def batch_spec(rank: int, axes: Axes) -> PartitionSpec:
    return spec_of([axes.batch] if rank else [])


def check_batch(batch: PyTree, axes: Axes, microbatches: int, *, processes: int = 1) -> None:
    shapes = {path: np.shape(x) for path, x in leaves_with_paths(batch) if np.ndim(x)}
    if len({shape[0] for shape in shapes.values()}) > 1:
        listed = ", ".join(f"{path} {shape}" for path, shape in shapes.items())
        raise ShardingError(
            f"The batch's arrays differ in their number of rows: {listed}. Give each one a row "
            "for every example, and close over anything else in the loss."
        )
    parts = axes.batch_shards * microbatches
    for path, shape in shapes.items():
        rows = shape[0] * processes
        if rows == 0 or rows % parts:
            split = axes.describe(axes.batch) + f" x microbatches={microbatches}" * (
                microbatches > 1
            )
            raise ShardingError(
                f"The batch's {path or 'array'} of shape {shape} has {rows} rows in all, which do "
                f"not divide over {split}: {rows} % {parts} = {rows % parts}. Use a multiple of "
                f"{parts} rows, such as {(rows // parts + 1) * parts}."
            )


def constrain_batch(batch: PyTree, axes: Axes) -> PyTree:
    return jax.tree.map(
        lambda x: axes.constrain(jnp.asarray(x), batch_spec(np.ndim(x), axes)), batch
    )


def cast_batch(batch: PyTree, dtype: jnp.dtype | None) -> PyTree:
    """One number for each example, such as a timestep or a reward, keeps its precision."""

    def cast(x: Any) -> Any:
        return x if math.prod(getattr(x, "shape", ())[1:]) == 1 else cast_floats(x, dtype)

    return jax.tree.map(cast, batch)


def cast_floats(tree: PyTree, dtype: jnp.dtype | None) -> PyTree:
    def cast(x: jax.Array) -> jax.Array:
        is_floating = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return jnp.asarray(x, dtype) if is_floating else x

    return tree if dtype is None else jax.tree.map(cast, tree)
