"""Keep a checkpoint's copies within XLA's pool of pinned host memory.

On a GPU, Orbax copies a process's whole part of a checkpoint into that pool at once, and XLA may
stage any other copy between host and device there too. An allocation past its limit fails.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jshard.hardware.memory import pool_bytes


def fits(arrays: Mapping[str, Any]) -> bool:
    """Whether this process may copy all of its shards at once."""
    return sum(map(_local_bytes, arrays.values())) <= _budget()


def groups(arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Arrays or shapes, in groups that may each be copied at once."""
    group: dict[str, Any] = {}
    total = 0
    for name, x in arrays.items():
        if group and total + _local_bytes(x) > _budget():
            yield group
            group, total = {}, 0
        group[name] = x
        total += _local_bytes(x)
    if group:
        yield group


def fetch_in_groups(arrays: Mapping[str, jax.Array]) -> None:
    """Copy each shard's first replica to ordinary memory, where JAX keeps it for the next read."""
    for group in groups(arrays):
        shards = [s.data for x in group.values() for s in x.addressable_shards if not s.replica_id]
        for shard in shards:
            shard.copy_to_host_async()
        for shard in shards:
            np.asarray(shard)


def _budget() -> int:
    """The rest is for the allocator's gaps, and for what a run keeps in the pool itself."""
    return pool_bytes() // 3


def _local_bytes(x: Any) -> int:
    shard = math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
    return shard * len(x.sharding.addressable_devices)
