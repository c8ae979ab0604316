"""A function of whole matrices, such as Muon's, with each matrix done once and on one device."""

import collections
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.sharding.axes import Axes
from jshard.utils.partition_specs import axes_in, dims_of

Function = Callable[[jax.Array], jax.Array]


def on_whole_matrices(
    functions: Sequence[Function],
    arrays: Sequence[jax.Array],
    specs: Sequence[PartitionSpec],
    counting: Sequence[int],
    axes: Axes,
) -> list[jax.Array]:
    """Each function keeps its array's shape. The first `counting` dimensions count matrices.

    A function takes them as one dimension. Arrays that are alike are dealt out together.
    """
    groups = collections.defaultdict(list)
    for i, x in enumerate(arrays):
        groups[functions[i], x.shape, x.dtype, specs[i], counting[i]].append(i)
    results: dict[int, jax.Array] = {}
    for (function, _, _, spec, count), own in groups.items():
        found = _dealt(function, [arrays[i] for i in own], spec, count, axes)
        results.update(zip(own, found, strict=True))
    return [results[i] for i in range(len(arrays))]


def _dealt(
    function: Function, arrays: list[jax.Array], spec: PartitionSpec, counting: int, axes: Axes
) -> list[jax.Array]:
    dims = enumerate(map(axes.wide, dims_of(spec, arrays[0].ndim)[counting:]), 1)
    splits = [(dim, names) for dim, names in dims if names]
    replicas = axes.wide(name for name in axes.mesh.axis_names if name not in axes_in(spec))
    devices = axes.size(replicas) * math.prod(axes.size(names) for _, names in splits)

    def on_shard(shards: list[jax.Array]) -> list[jax.Array]:
        x = jnp.concatenate([x.reshape(-1, *x.shape[counting:]) for x in shards])
        count = len(x)
        x = jnp.pad(x, [(0, -count % devices), *[(0, 0)] * (x.ndim - 1)])
        if replicas:
            share = len(x) // axes.size(replicas)
            x = jax.lax.dynamic_slice_in_dim(x, share * jax.lax.axis_index(replicas), share)
        for dim, names in splits:
            x = jax.lax.all_to_all(x, names, 0, dim, tiled=True)
        x = function(x)
        for dim, names in reversed(splits):
            x = jax.lax.all_to_all(x, names, dim, 0, tiled=True)
        if replicas:
            x = jax.lax.all_gather(x, replicas, tiled=True, to="invarying")
        return list(x[:count].reshape(len(shards), *shards[0].shape))

    return jax.shard_map(on_shard, mesh=axes.mesh, in_specs=spec, out_specs=spec)(arrays)
