"""Hashes on the devices, for each element of an array, that fuse into the kernel that reads it."""

import jax
import jax.numpy as jnp


def places(shape: tuple[int, ...]) -> jax.Array:
    """A number for each element, which depends on its index alone."""
    place = jnp.uint32(1)
    for axis in range(len(shape)):
        place = scramble(place) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return place


def scramble(x: jax.Array) -> jax.Array:
    """One-to-one, and 0 stays 0. Checkpoints store sums of these, so it must not change."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x9E3779B1)
    return x ^ (x >> 15)
