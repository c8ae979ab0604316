"""FP8 numbers with one scale, which follows from their largest magnitude."""

from typing import Any

import jax
import jax.numpy as jnp

# Gradients need the range more than the precision.
FORWARD, BACKWARD = jnp.float8_e4m3fn, jnp.float8_e5m2


def largest_of(x: jax.Array, *, by_layer: bool = False) -> jax.Array:
    return jnp.max(jnp.abs(x), tuple(range(by_layer, x.ndim)), initial=0)


def quantize(x: jax.Array, largest: jax.Array, dtype: Any) -> jax.Array:
    """`largest` is one number, or one for each layer of a stack."""
    if jnp.iscomplexobj(x):  # FP8 has no complex numbers.
        return x
    scale = jnp.expand_dims(_scale(largest, dtype), range(largest.ndim, x.ndim))
    return (x.astype(jnp.float32) * (1 / scale)).astype(dtype)


def restore(x: jax.Array, largest: jax.Array, dtype: Any) -> jax.Array:
    return x.astype(dtype) * _scale(largest, x.dtype).astype(dtype)


def _scale(largest: jax.Array, dtype: Any) -> jax.Array:
    """A power of two, so that scaling rounds nothing. An overflow in `x` stays not finite."""
    least = jnp.maximum(largest.astype(jnp.float32) / float(jnp.finfo(dtype).max), 2.0**-100)
    return jnp.where(jnp.isfinite(least), jnp.ldexp(jnp.float32(1), jnp.frexp(least)[1]), jnp.nan)
