"""FP8 numbers with one scale, which follows from their largest magnitude."""

from typing import Any

import jax
import jax.numpy as jnp

# Gradients need the range more than the precision.
FORWARD, BACKWARD = jnp.float8_e4m3fn, jnp.float8_e5m2
# Bits of a float32. XLA would give each division of a scale a kernel of its own.
_ONE, _EXPONENT = 0x3F800000, 0x7F800000


def largest_of(x: jax.Array, *, by_layer: bool = False) -> jax.Array:
    return jnp.max(jnp.abs(x), tuple(range(by_layer, x.ndim)), initial=None if x.size else 0)


def quantize(x: jax.Array, largest: jax.Array, dtype: Any) -> jax.Array:
    """`largest` is one number, or one for each layer of a stack."""
    if jnp.iscomplexobj(x):  # FP8 has no complex numbers.
        return x
    inverse = (2 * _ONE - _scale(largest, dtype).view(jnp.int32)).view(jnp.float32)
    inverse = jnp.expand_dims(inverse, range(largest.ndim, x.ndim))
    # A recomputed array may be a rounding above the magnitude that it first had.
    most = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32) * inverse, -most, most).astype(dtype)


def restore(x: jax.Array, largest: jax.Array, dtype: Any) -> jax.Array:
    return x.astype(dtype) * _scale(largest, x.dtype).astype(dtype)


def _scale(largest: jax.Array, dtype: Any) -> jax.Array:
    """A power of two, so that scaling rounds nothing. An overflow in `x` stays not finite."""
    least = jnp.maximum(largest.astype(jnp.float32) * (1 / float(jnp.finfo(dtype).max)), 2.0**-100)
    below = (least.view(jnp.int32) & _EXPONENT).view(jnp.float32)
    return jnp.where(jnp.isfinite(least), 2 * below, jnp.nan)
