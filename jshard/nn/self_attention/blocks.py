"""Attention to one block of keys, in a form that can be joined with that to other blocks.

Going forward, a block gives its output and each query's log-sum-exp, by which blocks are weighted.
Going back, it takes the output and log-sum-exp of all the blocks, and gives its share of the
gradients. Nothing is differentiated through the log-sum-exp.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.nn.logits import capped
from jshard.nn.self_attention import cudnn

# As a log-sum-exp, this gives every key a weight of zero.
SEES_NOTHING = 1e9


class Partial(NamedTuple):
    out: jax.Array  # [batch, queries, heads, head_dim]
    lse: jax.Array  # [batch, queries, heads]; -inf for a query that has seen no key

    @classmethod
    def empty(cls, q: jax.Array, v: jax.Array) -> "Partial":
        out = wide_zeros(q, (*q.shape[:-1], v.shape[-1]))
        return cls(out, out[..., 0] - jnp.inf)

    def only(self, queries: jax.Array) -> "Partial":
        """Whatever the kernel left for the other queries is dropped."""
        lse = jnp.where(queries[..., None], self.lse, -jnp.inf)
        return Partial(only(self.out, queries), lse)

    def joined(self, other: "Partial") -> "Partial":
        lse = jnp.logaddexp(self.lse, other.lse)
        finite = jnp.where(lse == -jnp.inf, 0, lse)
        ours, theirs = (x.out * jnp.exp(x.lse - finite)[..., None] for x in (self, other))
        return Partial(ours + theirs, lse)

    def with_sinks(self, sinks: jax.Array) -> "Partial":
        """A sink, of `[batch, heads]`, is one more block: a single key whose value is zero."""
        return self.joined(Partial(jnp.zeros((), self.out.dtype), sinks[:, None]))


class Saved(NamedTuple):
    """What the backward pass has for each query."""

    q: jax.Array
    out: jax.Array
    lse: jax.Array
    cotangent: jax.Array

    def by_sinks(self, sinks: jax.Array) -> jax.Array:
        mean = (self.out.astype(self.lse.dtype) * self.cotangent).sum(-1)
        shares = jnp.exp(sinks[:, None] - jnp.where(self.lse == -jnp.inf, 0, self.lse))
        return -(shares * mean).sum(1)


class KeyBlock(NamedTuple):
    """Which keys the queries see. The last three are for a batch of one."""

    causal: bool = False
    window: int | None = None
    mask: jax.Array | None = None  # [queries, keys]
    counts: tuple[jax.Array, jax.Array] | None = None  # only the first so many queries and keys
    edges: jax.Array | None = None  # of documents that queries and keys share; no others are read


def only(x: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.where(tokens[..., None, None], x, 0)


def wide_zeros(x: jax.Array, shape: tuple[int, ...] | None = None) -> jax.Array:
    return jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32), shape)


@dataclasses.dataclass(frozen=True)
class PlainKernel:
    """XLA's own operations, which hold a block's scores. It reads only a `Block`'s mask."""

    scale: float
    dtype: Any  # of the matmuls' operands
    soft_cap: float | None = None

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, block: KeyBlock) -> Partial:
        scores = self._scores(q, k, block)
        lse = jax.nn.logsumexp(scores, axis=-1)
        weights = jnp.exp(scores - jnp.where(lse == -jnp.inf, 0, lse)[..., None])
        out = self._product("bhqgk,bkhd->bqhgd", weights, v).reshape(*q.shape[:3], -1)
        return Partial(out, lse.swapaxes(1, 2).reshape(q.shape[:3]))

    def backward(
        self, saved: Saved, k: jax.Array, v: jax.Array, block: KeyBlock
    ) -> Sequence[jax.Array]:
        q, out, lse, cotangent = (_grouped(x, k) for x in saved)
        scores = self._scores(saved.q, k, block)
        weights = jnp.exp(scores - lse.swapaxes(1, 2)[..., None])
        mean = (out.astype(scores.dtype) * cotangent).sum(-1).swapaxes(1, 2)[..., None]
        by_weights = self._product("bqhgd,bkhd->bhqgk", cotangent, v)
        by_scores = weights * (by_weights - mean) * self.scale
        if self.soft_cap:
            by_scores *= jnp.maximum(1 - (scores / self.soft_cap) ** 2, 0)
        return (
            self._product("bhqgk,bkhd->bqhgd", by_scores, k).reshape(saved.q.shape),
            self._product("bhqgk,bqhgd->bkhd", by_scores, q),
            self._product("bhqgk,bqhgd->bkhd", weights, cotangent),
        )

    def _scores(self, q: jax.Array, k: jax.Array, block: KeyBlock) -> jax.Array:
        assert block.mask is not None
        scores = self._product("bqhgd,bkhd->bhqgk", _grouped(q, k), k) * self.scale
        return jnp.where(block.mask[:, None], capped(scores, self.soft_cap), -jnp.inf)

    def _product(self, subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
        wide = jnp.promote_types(self.dtype, jnp.float32)
        x, y = x.astype(self.dtype), y.astype(self.dtype)
        return jnp.einsum(subscripts, x, y, preferred_element_type=wide)


def _grouped(x: jax.Array, k: jax.Array) -> jax.Array:
    """Query heads, by the KV head that they read."""
    return x.reshape(*x.shape[:2], k.shape[2], -1, *x.shape[3:])


@dataclasses.dataclass(frozen=True)
class FlashKernel:
    """cuDNN's kernel."""

    scale: float
    takes_offsets: bool
    stand_in: bool

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, block: KeyBlock) -> Partial:
        out, lse = cudnn.forward(q, k, v, self._call(q, k, block), stand_in=self.stand_in)
        if block.edges is not None:  # Each document has a row of its own, from its own start.
            tokens = jnp.arange(q.shape[1])
            document = (tokens[:, None] >= block.edges[1:-1]).sum(-1)
            lse = lse[document, :, jnp.maximum(tokens - block.edges[document], 0)].T[None]
        result, read = Partial(out, lse.swapaxes(1, 2)), _read(q, k, block)[0]
        if block.mask is not None:
            read = block.mask.any(-1)
        return result if read is None else result.only(read)

    def backward(
        self, saved: Saved, k: jax.Array, v: jax.Array, block: KeyBlock
    ) -> Sequence[jax.Array]:
        q, lse = saved.q, saved.lse
        if block.edges is not None:
            lse = jnp.take(lse[0], block.edges[:-1, None] + jnp.arange(q.shape[1]), 0, mode="clip")
        results = lse.swapaxes(1, 2), saved.out, saved.cotangent
        call = self._call(q, k, block)
        by_q, by_k, by_v = cudnn.backward(q, k, v, *results, call=call, stand_in=self.stand_in)
        queries, keys = _read(q, k, block)
        if queries is None or keys is None:
            return by_q, by_k, by_v
        return only(by_q, queries), only(by_k, keys), only(by_v, keys)

    def _call(self, q: jax.Array, k: jax.Array, block: KeyBlock) -> cudnn.Call:
        call = cudnn.Call(self.scale, block.causal, block.window)
        if block.mask is not None:
            return call._replace(bias=cudnn.as_bias(block.mask, q.dtype))
        if block.counts is not None:
            return call._replace(lengths=tuple(n.astype(jnp.int32)[None] for n in block.counts))
        if block.edges is not None:
            edges = block.edges.astype(jnp.int32)[None]
            offsets = tuple(edges * (x.shape[2] * x.shape[3]) for x in (q, k))
            return call._replace(lengths=(jnp.diff(edges),) * 2, offsets=offsets)
        return call


def _read(q: jax.Array, k: jax.Array, block: KeyBlock) -> Sequence[jax.Array | None]:
    """The queries and the keys that cuDNN reads, and so writes results for. None is all."""
    queries, keys = jnp.arange(q.shape[1]), jnp.arange(k.shape[1])
    if block.counts is not None:
        return queries < block.counts[0], keys < block.counts[1]
    if block.edges is not None:
        return [(queries >= block.edges[0]) & (queries < block.edges[-1])] * 2
    return None, None


Kernel = PlainKernel | FlashKernel
