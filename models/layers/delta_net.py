"""Gated DeltaNet (arXiv 2412.06464): a short convolution and the gated delta rule."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.models.layers.linear import dense, normal
from jshard.models.layers.mixers import Cache, Mixer, Mixing, as_cached
from jshard.models.layers.projections import narrow, widen
from jshard.models.layers.sequence_chunks import by_token
from jshard.nn import linear_attention, short_convolution
from jshard.nn.recurrence.operation import CHUNK
from jshard.nn.self_attention import repeat_to_divide
from jshard.utils.errors import ShardingError, require_count


@dataclasses.dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            require_count(f"Linear attention's {name}", count)
        if self.value_heads % self.key_heads:
            raise ShardingError("linear_num_key_heads must divide linear_num_value_heads.")

    @property
    def flops(self) -> int:
        """For each token, forward and backward: the matmuls within a chunk, and with the state."""
        within = CHUNK * (3 * self.key_dim + 2 * self.value_dim)
        return 6 * self.value_heads * (within + 3 * self.key_dim * self.value_dim)


class DeltaCache(NamedTuple):
    state: jax.Array
    recent: tuple[jax.Array, ...]  # the convolutions' last inputs, `[batch, heads, taps, width]`

    def with_slots(self, slots: int) -> Self:
        return self


@dataclasses.dataclass(frozen=True)
class DeltaRule(Mixer):
    """Its arrays are q, k and v before their convolutions, and the logits of decay and of beta."""

    def __call__(
        self, *arrays: jax.Array, documents: jax.Array | None, key: jax.Array | None, **weights: Any
    ) -> jax.Array:
        if documents is not None:  # As in transformers, padding is zeros inside a document.
            arrays = tuple(_only(x, documents >= 0) for x in arrays)
            documents = jax.lax.cummax(jnp.maximum(documents, 0), axis=1)
        log_decay, beta = _gates(arrays, weights)
        q, k, v = _convolved(arrays[:3], weights["taps"], documents)
        return linear_attention(q, k, v, log_decay, beta=beta, documents=documents)

    def prefill(
        self, *arrays: jax.Array, lengths: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        is_text = jnp.arange(arrays[0].shape[1]) < lengths[:, None]
        log_decay, beta = (_only(x, is_text) for x in _gates(arrays, weights))
        q, k, v = _convolved(arrays[:3], weights["taps"], None)
        out, state = linear_attention(q, k, v, log_decay, beta=beta, return_state=True)
        last = lengths[:, None] + jnp.arange(-len(weights["taps"][0]), 0)
        picked = jnp.maximum(last, 0)[..., None, None]
        recent = (_only(jnp.take_along_axis(x, picked, 1), last >= 0) for x in arrays[:3])
        return out, _cache(state, recent)

    def step(
        self, cache: Any, *arrays: jax.Array, positions: jax.Array, **weights: Any
    ) -> tuple[jax.Array, Cache]:
        pairs = zip(cache.recent, arrays[:3], strict=True)
        recent = [jnp.concatenate([old.swapaxes(1, 2)[:, 1:], x], 1) for old, x in pairs]
        heads, wide = cache.state.shape[1], cache.state.dtype
        q, k, v = (
            repeat_to_divide(x[:, -1], 1, heads).astype(wide)
            for x in _convolved(recent, weights["taps"], None)
        )
        log_decay, beta = (x[:, 0, :, None] for x in _gates(arrays, weights))
        state = cache.state * jnp.exp(log_decay)[..., None]
        written = beta * (v - (k[..., None] * state).sum(-2))
        state += k[..., None] * written[..., None, :]
        out = (q[..., None] * state).sum(-2) * q.shape[-1] ** -0.5
        return out[:, None].astype(arrays[2].dtype), _cache(state, recent)


def _cache(state: jax.Array, recent: Any) -> DeltaCache:
    return DeltaCache(as_cached(state), tuple(as_cached(x.swapaxes(1, 2)) for x in recent))


def _only(x: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(tokens, range(2, x.ndim)), x, 0)


def _gates(arrays: Any, weights: Any) -> tuple[jax.Array, jax.Array]:
    decay, beta = arrays[3:]
    wide = jnp.promote_types(decay.dtype, jnp.float32)
    rate = jnp.exp(weights["log_rate"].astype(wide))
    step = jax.nn.softplus(decay.astype(wide) + weights["step_bias"])
    return -rate * step, jax.nn.sigmoid(beta.astype(wide))


def _convolved(qkv: Any, taps: Any, documents: jax.Array | None) -> list[jax.Array]:
    """Queries and keys come out with a length of 1."""
    found: list[jax.Array] = []
    for x, own in zip(qkv, taps, strict=True):
        own = repeat_to_divide(own, 1, x.shape[2])  # as tensor parallelism by hand repeats heads
        y = short_convolution(x, own, documents=documents)
        y = jax.nn.silu(y.astype(jnp.promote_types(x.dtype, jnp.float32)))
        if len(found) < 2:
            y *= jax.lax.rsqrt(jnp.sum(y**2, -1, keepdims=True) + 1e-6)
        found.append(y.astype(x.dtype))
    return found


@by_token
class DeltaNet(nnx.Module):
    def __init__(self, c: Any, rngs: nnx.Rngs) -> None:
        shape: DeltaShape = c.delta
        keys, values = (shape.key_heads, shape.key_dim), (shape.value_heads, shape.value_dim)
        self.q, self.k = dense(c.width, keys, rngs), dense(c.width, keys, rngs)
        self.v, self.gate = dense(c.width, values, rngs), dense(c.width, values, rngs)
        self.decay, self.beta = dense(c.width, values[0], rngs), dense(c.width, values[0], rngs)
        self.q_taps, self.k_taps, self.v_taps = (
            nnx.Param(normal()(rngs.params(), (shape.taps, *heads), jnp.float32))
            for heads in (keys, keys, values)
        )
        rates = jax.random.uniform(rngs.params(), values[:1], jnp.float32, 0.01, 16)
        self.log_rate, self.step_bias = nnx.Param(jnp.log(rates)), nnx.Param(jnp.ones(values[0]))
        self.norm = nnx.RMSNorm(shape.value_dim, epsilon=c.norm_eps, rngs=rngs)
        self.o = dense(values, c.width, rngs, scale=(2 * c.layers) ** -0.5)

    def __call__(self, x: jax.Array, cos: None, sin: None, mixing: Mixing) -> jax.Array:
        v, gate, q, k, decay, beta = widen(
            x, self.v, self.gate, self.q, self.k, self.decay, self.beta
        )
        weights = {
            "taps": (self.q_taps[...], self.k_taps[...], self.v_taps[...]),
            "log_rate": self.log_rate[...],
            "step_bias": self.step_bias[...],
        }
        return narrow(
            self.norm(mixing(q, k, v, decay, beta, **weights)) * jax.nn.silu(gate), self.o
        )
