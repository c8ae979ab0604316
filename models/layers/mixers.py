"""Token mixers: the one part of a layer through which a token sees others, and its cache."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jshard.nn.self_attention import causal_attention, head_axes, split_heads
from jshard.nn.self_attention.dropout import dropped_attention
from jshard.nn.self_attention.kernels import attention_weights
from jshard.sharding.scope import current_scope
from jshard.utils.partition_specs import spec_of


class Cache(Protocol):
    """A pytree of what a mixer keeps of the tokens so far, as `[batch, heads, ...]`."""

    def with_slots(self, slots: int) -> Self:
        """With room for that many tokens. A recurrence's state needs no more."""


@dataclasses.dataclass(frozen=True)
class Mixer(abc.ABC):
    """Attention or a recurrence, over arrays of `[batch, seq, ...]`.

    It holds no weights, and is given any that it needs as keywords. Layers whose mixers are equal
    share a trace.
    """

    # Which of the model's rotary positions its layer uses, if any.
    rotation: int | None = dataclasses.field(default=0, kw_only=True)

    @abc.abstractmethod
    def __call__(
        self, *arrays: jax.Array, documents: jax.Array | None, key: jax.Array | None, **weights: Any
    ) -> jax.Array:
        """Whole rows. `documents` is where each token's own starts, and `key` is for dropout."""

    @abc.abstractmethod
    def prefill(
        self, *arrays: jax.Array, lengths: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        """Prompts that are padded on the right."""

    @abc.abstractmethod
    def step(
        self, cache: Any, *arrays: jax.Array, positions: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        """One more token in each row."""


class Mixing(NamedTuple):
    """What a block is given: call it once, and it runs the layer's mixer as this pass needs."""

    mixer: Mixer
    run: Callable[..., jax.Array]
    key: jax.Array | None = None  # the layer's own, if dropout is on

    def __call__(self, *arrays: jax.Array, **weights: Any) -> jax.Array:
        return self.run(*arrays, **weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenCache:
    """Arrays of `[batch, heads, slots, width]`. A token's slot is its position, modulo the slots.

    They are split as attention's heads are. With fewer KV heads than devices, each device has a
    copy of those that its queries read.
    """

    arrays: tuple[jax.Array, ...]
    window: int | None = dataclasses.field(metadata={"static": True})  # It never needs more slots.

    @classmethod
    def of(cls, prompts: Sequence[jax.Array], lengths: jax.Array, window: int | None) -> Self:
        arrays = [x.swapaxes(1, 2) for x in prompts]
        if window and window < arrays[0].shape[2]:
            last = lengths[:, None] - 1
            held = jnp.maximum(last - (last - jnp.arange(window)) % window, 0)
            arrays = [jnp.take_along_axis(x, held[:, None, :, None], 2) for x in arrays]
        return cls(tuple(map(as_cached, arrays)), window)

    def with_slots(self, slots: int) -> Self:
        more = min(slots, self.window or slots) - self.arrays[0].shape[2]
        padded = (jnp.pad(x, [(0, 0), (0, 0), (0, more), (0, 0)]) for x in self.arrays)
        return dataclasses.replace(self, arrays=tuple(map(as_cached, padded)))

    def with_token(self, new: Sequence[jax.Array], positions: jax.Array) -> Self:
        slots = positions[:, 0] % self.arrays[0].shape[2]
        pairs = zip(self.arrays, new, strict=True)
        written = (jax.vmap(_write)(old, x[:, 0], slots) for old, x in pairs)
        return dataclasses.replace(self, arrays=tuple(map(as_cached, written)))

    def seen_from(self, positions: jax.Array) -> jax.Array:
        """`[batch, slots]`: those that hold a token so far."""
        return jnp.arange(self.arrays[0].shape[2]) <= positions


@dataclasses.dataclass(frozen=True)
class SoftmaxAttention(Mixer):
    """Causal attention of queries, keys and values. Its one weight may be `sinks`."""

    window: int | None = None  # how many tokens one sees, itself included
    dropout: float = 0.0
    scale: float | None = None
    soft_cap: float | None = None

    def __call__(
        self, *arrays: jax.Array, documents: jax.Array | None, key: jax.Array | None, **weights: Any
    ) -> jax.Array:
        options = {"window": self.window, "scale": self.scale, "soft_cap": self.soft_cap, **weights}
        if key is None or not self.dropout:
            return causal_attention(*arrays, documents=documents, **options)
        return dropped_attention(
            *arrays, key=key, rate=self.dropout, documents=documents, **options
        )

    def prefill(
        self, *arrays: jax.Array, lengths: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        q, k, v = split_heads(*arrays)
        out = self(q, k, v, documents=None, key=None, **weights)
        return out, TokenCache.of((k, v), lengths, self.window)

    def step(
        self, cache: Any, *arrays: jax.Array, positions: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        q, *new = split_heads(*arrays)
        cache = cache.with_token(new, positions)
        k, v = cache.arrays
        return self.attend_once(q, k, v, cache.seen_from(positions), **weights), cache

    def attend_once(
        self, q: jax.Array, k: jax.Array, v: jax.Array, is_seen: jax.Array, sinks: Any = None
    ) -> jax.Array:
        """One query a row, over the slots that it sees. The cache is read once, as it lies."""
        batch, heads, _, head_dim = k.shape
        wide = jnp.promote_types(q.dtype, jnp.float32)
        grouped = q.reshape(batch, heads, -1, head_dim)
        scores = jnp.einsum("bhgd,bhsd->bhgs", grouped, k, preferred_element_type=wide)
        scores *= self.scale or head_dim**-0.5
        sinks = None if sinks is None else sinks.reshape(heads, -1, 1)
        weights = attention_weights(scores, is_seen[:, None, None], self.soft_cap, sinks)
        return jnp.einsum("bhgs,bhsd->bhgd", weights.astype(v.dtype), v).reshape(*q.shape[:3], -1)


def cache_sharding(shape: tuple[int, ...]) -> NamedSharding:
    scope, (batch, heads, _, head_dim) = current_scope(), shape
    assert scope, "Generation always runs under a plan."
    return scope.axes.sharding(spec_of(head_axes(scope, (batch, 1, heads, head_dim))))


def as_cached(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, cache_sharding(x.shape))


def _write(cache: jax.Array, x: jax.Array, position: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(cache, x, position, axis=1)
