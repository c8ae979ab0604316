"""Keep the copies of a weight equal, bit for bit.

Tensor parallelism repeats on every device the work that it does not split. On a GPU the repeats
round differently, since cuDNN's backward passes and scatters add up in no fixed order. No sum
across devices follows, so the copies of a weight would drift apart.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.sharding.axes import Axes
from jshard.sharding.layout import Placement
from jshard.utils.partition_specs import axes_in


def repeating_axes(axes: Axes, stored: PartitionSpec) -> tuple[str, ...]:
    """Those along which devices hold the same shard, and each works out its gradient alone."""
    return tuple(name for name in axes.tensor if name not in axes_in(stored))


def from_first_replica(x: jax.Array, placement: Placement, axes: Axes) -> jax.Array:
    """A weight's gradient or new value, as the first of the devices that repeat it has it."""
    names = repeating_axes(axes, placement.stored)
    if not names or not x.size or not jnp.issubdtype(x.dtype, jnp.inexact):
        return x

    def broadcast(own: jax.Array) -> jax.Array:
        # XLA would drop a mean of what it takes to be equal. This sum rounds nothing, either.
        return jax.lax.psum(jnp.where(jax.lax.axis_index(names) == 0, own, 0), names)

    spec = placement.stored
    with jax.named_scope(f"reduce[{placement.path}]"):
        return jax.shard_map(broadcast, mesh=axes.mesh, in_specs=spec, out_specs=spec)(x)
