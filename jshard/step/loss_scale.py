"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow."""

import jax
import jax.numpy as jnp

INITIAL = 2.0**10
_LARGEST = 2.0**24
_STEPS_BETWEEN_RISES = 200


def next_scale(scale: jax.Array, step: jax.Array, is_finite: jax.Array) -> jax.Array:
    rises = (step + 1) % _STEPS_BETWEEN_RISES == 0
    factor = jnp.where(is_finite, jnp.where(rises, 2.0, 1.0), 0.5)
    return jnp.clip(scale * factor, 1 / _LARGEST, _LARGEST)
