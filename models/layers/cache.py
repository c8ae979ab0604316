"""The keys and values that a layer keeps while it generates."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from jshard.nn.self_attention import causal_attention, head_axes, split_heads
from jshard.sharding.scope import current_scope
from jshard.sharding.specs import spec_of


class LayerCache(nnx.Module):
    """`[batch, heads, slots, head_dim]` twice, where a token's slot is its position.

    It is split as attention's heads are. With fewer KV heads than devices, each device has a copy
    of those that its queries read.
    """

    def __init__(self, k: jax.Array, v: jax.Array) -> None:
        self.k, self.v = nnx.Cache(k), nnx.Cache(v)

    @classmethod
    def empty(cls) -> "LayerCache":
        return cls(jnp.zeros(0), jnp.zeros(0))

    @property
    def slots(self) -> int:
        return self.k.shape[2]

    def with_slots(self, slots: int) -> "LayerCache":
        padding = [(0, 0), (0, 0), (0, slots - self.slots), (0, 0)]
        return LayerCache(*(_as_heads(jnp.pad(x[...], padding)) for x in (self.k, self.v)))

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        positions: jax.Array,
        window: int | None = None,
    ) -> jax.Array:
        """Attention for a whole prompt if the cache is empty, or else for one token a row."""
        q, k, v = split_heads(q, k, v)
        if self.k.size == 0:
            for variable, x in ((self.k, k), (self.v, v)):
                variable.set_raw_value(_as_heads(x.swapaxes(1, 2)))
            return causal_attention(q, k, v, window=window)
        for variable, x in ((self.k, k), (self.v, v)):
            written = jax.vmap(_write)(variable[...], x[:, 0], positions[:, 0])
            variable.set_raw_value(_as_heads(written))
        age = positions - jnp.arange(self.slots)
        is_seen = (age >= 0) & (age < min(window or self.slots, self.slots))
        return _attend_once(q[:, 0], self.k[...], self.v[...], is_seen)[:, None]


def cache_sharding(shape: tuple[int, ...]) -> NamedSharding:
    scope, (batch, heads, _, head_dim) = current_scope(), shape
    assert scope, "Generation always runs under a plan."
    return scope.axes.sharding(spec_of(head_axes(scope, (batch, 1, heads, head_dim))))


def _as_heads(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, cache_sharding(x.shape))


def _write(cache: jax.Array, x: jax.Array, position: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(cache, x, position, axis=1)


def _attend_once(q: jax.Array, k: jax.Array, v: jax.Array, is_seen: jax.Array) -> jax.Array:
    """One query a row, over the slots that it sees. The cache is read once, as it lies."""
    batch, heads, _, head_dim = k.shape
    wide = jnp.promote_types(q.dtype, jnp.float32)
    grouped = q.reshape(batch, heads, -1, head_dim)
    scores = jnp.einsum("bhgd,bhsd->bhgs", grouped, k, preferred_element_type=wide)
    weights = jax.nn.softmax(jnp.where(is_seen[:, None, None], scores * head_dim**-0.5, -jnp.inf))
    return jnp.einsum("bhgs,bhsd->bhgd", weights.astype(v.dtype), v).reshape(q.shape)
