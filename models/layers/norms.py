"""Forms of RMSNorm that NNX's own does not have."""

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.models.layers.sequence_chunks import by_token


def unit_rms(x: jax.Array, epsilon: float, dims: int | tuple[int, ...] = -1) -> jax.Array:
    """With no scale, in float32 or wider."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return wide * jax.lax.rsqrt(jnp.mean(wide**2, dims, keepdims=True) + epsilon)


@by_token
class OffsetNorm(nnx.Module):
    """RMSNorm whose scale is stored less 1."""

    def __init__(self, width: int, *, epsilon: float, rngs: nnx.Rngs) -> None:
        self.scale, self.epsilon = nnx.Param(jnp.zeros(width)), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = unit_rms(x, self.epsilon)
        return (wide * (1 + self.scale[...].astype(wide.dtype))).astype(x.dtype)
