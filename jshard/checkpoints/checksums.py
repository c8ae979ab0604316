"""Checksums of arrays, worked out on the devices that hold them.

Orbax does not notice a changed byte in an array, and no one host could read a large checkpoint back
to hash it. This sum is the same on every mesh, and padding with zeros does not change it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    # An array at a time, so that a deep model compiles no more than one layer does. Each is waited
    # for: with dozens of collectives queued, simulated devices deadlock.
    return {name: int(_checksum(x)) for name, x in arrays.items()}


@jax.jit
def _checksum(x: jax.Array) -> jax.Array:
    x = jnp.atleast_1d(x)
    words = x.view(f"uint{8 * min(x.dtype.itemsize, 4)}").astype(jnp.uint32)
    place = jnp.uint32(1)
    for axis in range(words.ndim):
        place = _scramble(place) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    # An odd factor loses nothing modulo 2**32, so a change to any one word changes the sum.
    return jnp.sum(_scramble(words) * (_scramble(place) | 1), dtype=jnp.uint32)


def _scramble(x: jax.Array) -> jax.Array:
    """One-to-one, and 0 stays 0."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x9E3779B1)
    return x ^ (x >> 15)
