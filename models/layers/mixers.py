"""Token mixers: the one part of a layer through which a token sees others, and its cache."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jshard.nn.self_attention import causal_attention, head_axes, split_heads
from jshard.nn.self_attention.dropout import dropped_attention
from jshard.sharding.scope import current_scope
from jshard.utils.partition_specs import spec_of


class Cache(Protocol):
    """A pytree of what a mixer keeps of the tokens so far."""

    def with_slots(self, slots: int) -> Self:
        """With room for that many tokens. A recurrence's state needs no more."""


class Mixer(abc.ABC):
    """Attention or a recurrence, over arrays of `[batch, seq, ...]`. It has no weights.

    It is hashable, and layers whose mixers are equal share a trace.
    """

    @abc.abstractmethod
    def __call__(
        self, *arrays: jax.Array, documents: jax.Array | None, key: jax.Array | None
    ) -> jax.Array:
        """Whole rows. `documents` is where each token's own starts, and `key` is for dropout."""

    @abc.abstractmethod
    def prefill(self, *arrays: jax.Array) -> tuple[jax.Array, Cache]:
        """Prompts that are padded on the right."""

    @abc.abstractmethod
    def step(
        self, cache: Cache, *arrays: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """One more token in each row."""


class Mixing(NamedTuple):
    """What a block is given: call it once, and it runs the layer's mixer as this pass needs."""

    mixer: Mixer
    run: Callable[..., jax.Array]
    key: jax.Array | None = None  # the layer's own, if dropout is on

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return self.run(*arrays)


class KeysAndValues(NamedTuple):
    """`[batch, heads, slots, head_dim]` twice, where a token's slot is its position.

    It is split as attention's heads are. With fewer KV heads than devices, each device has a copy
    of those that its queries read.
    """

    k: jax.Array
    v: jax.Array

    def with_slots(self, slots: int) -> "KeysAndValues":
        padding = [(0, 0), (0, 0), (0, slots - self.k.shape[2]), (0, 0)]
        return KeysAndValues(*(_as_heads(jnp.pad(x, padding)) for x in self))


@dataclasses.dataclass(frozen=True)
class SoftmaxAttention(Mixer):
    """Causal attention of queries, keys and values."""

    window: int | None = None  # how many tokens one sees, itself included
    dropout: float = 0.0

    def __call__(
        self, *arrays: jax.Array, documents: jax.Array | None, key: jax.Array | None
    ) -> jax.Array:
        if key is None or not self.dropout:
            return causal_attention(*arrays, documents=documents, window=self.window)
        return dropped_attention(
            *arrays, key=key, rate=self.dropout, documents=documents, window=self.window
        )

    def prefill(self, *arrays: jax.Array) -> tuple[jax.Array, Cache]:
        q, k, v = split_heads(*arrays)
        cache = KeysAndValues(_as_heads(k.swapaxes(1, 2)), _as_heads(v.swapaxes(1, 2)))
        return causal_attention(q, k, v, window=self.window), cache

    def step(
        self, cache: Cache, *arrays: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, Cache]:
        assert isinstance(cache, KeysAndValues)
        q, *new = split_heads(*arrays)
        k, v = (
            _as_heads(jax.vmap(_write)(old, x[:, 0], positions[:, 0]))
            for old, x in zip(cache, new, strict=True)
        )
        slots = k.shape[2]
        age = positions - jnp.arange(slots)
        is_seen = (age >= 0) & (age < min(self.window or slots, slots))
        return _attend_once(q[:, 0], k, v, is_seen)[:, None], KeysAndValues(k, v)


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
