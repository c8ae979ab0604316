"""Checksums of arrays, worked out on the devices that hold them.

Orbax does not notice a changed byte in an array, and no one host could read a large checkpoint back
to hash it. This sum is the same on every mesh, and padding with zeros does not change it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.sharding.offload import on_device
from jshard.utils.hashing import places, scramble
from jshard.utils.runtime import processes
from jshard.utils.runtime.dispatch import paced

Terms = Callable[[jax.Array], jax.Array]


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    names = sorted(arrays)
    return dict(zip(names, _sums(_hashes, [arrays[name] for name in names]), strict=True))


def are_finite(arrays: Sequence[jax.Array]) -> bool:
    return not any(_sums(_faults, arrays))


def _sums(terms: Terms, arrays: Sequence[jax.Array]) -> list[int]:
    """The sum of each array's terms, modulo 2**32. The processes talk once, not for each array."""
    # An array at a time, so that a deep model compiles no more than one layer does.
    parts = []
    for x in arrays:
        near = on_device(x)
        part = paced(_shard_summer(terms, near.sharding)(near))
        parts.append(part if near is x else part.block_until_ready())
    mine = [
        sum(np.asarray(shard.data).item() for shard in x.addressable_shards if not shard.replica_id)
        for x in parts
    ]
    return [sum(column) % 2**32 for column in zip(*processes.gather(mine), strict=True)]


@functools.cache
def _shard_summer(terms: Terms, sharding: Any) -> Any:
    """It gives one number for each shard, where that shard is, so nothing travels."""

    def summed(x: jax.Array) -> jax.Array:
        values = terms(jnp.atleast_1d(x))
        counts = np.floor_divide(x.shape, sharding.shard_shape(x.shape)).astype(int).tolist()
        split = [n for i, count in enumerate(counts) for n in (count, values.shape[i] // count)]
        inner = range(1, len(split), 2) if split else None
        return values.reshape(split or -1).sum(inner, dtype=jnp.uint32)

    return jax.jit(summed, out_shardings=sharding)


def _faults(x: jax.Array) -> jax.Array:
    return (~jnp.isfinite(x)).astype(jnp.uint32)


def _hashes(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.int8) if x.dtype == jnp.int4 else x
    words = x.view(f"uint{8 * min(x.dtype.itemsize, 4)}").astype(jnp.uint32)
    # An odd factor loses nothing modulo 2**32, so a change to any one word changes the sum.
    return scramble(words) * (scramble(places(words.shape)) | 1)
