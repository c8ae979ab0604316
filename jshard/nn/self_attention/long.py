"""Attention with no array of seq x seq, on one device or across the context axis."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.nn.per_example import merging_vmap
from jshard.nn.self_attention.blocks import FlashKernel, Kernel, KeyBlock, Saved
from jshard.nn.self_attention.context_exchange import Cargo, Exchange
from jshard.nn.self_attention.kernels import Documents, Scoring
from jshard.nn.self_attention.reach import Pattern, are_runs
from jshard.nn.self_attention.stripes import Stripes, Whole, aligned
from jshard.nn.self_attention.tiles import Tiles
from jshard.sharding.axes import Axes
from jshard.sharding.context_method import Split
from jshard.utils.partition_specs import spec_of

MOST_ROUNDS = 4
# Queries x heads that a round needs, to keep a GPU busy and to be worth a collective of its own.
ROUND_ROWS = 2**16


@dataclasses.dataclass(frozen=True)
class AttentionLayout:
    """Where the work is done. With no `axes`, wherever the arrays are."""

    axes: Axes | None = None
    batch: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()
    split: Split = Split(1, 1)  # noqa: RUF009
    overlap: bool = False


def long_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sinks: jax.Array | None,
    documents: Documents | None,
    scoring: Scoring,
    kernel: Kernel,
    layout: AttentionLayout,
) -> jax.Array:
    """The KV heads must divide among all of `layout`'s groups of heads.

    `sinks` are `[batch, heads]`.
    """
    job = _Job(scoring, kernel, layout, q.shape[1], k.shape[1])
    # Each device's stretch holds as many queries of every stripe.
    unit = math.prod(layout.split) * layout.split.stripes

    def padded(x: jax.Array, mode: str = "constant") -> jax.Array:
        spare = -x.shape[1] % unit
        return jnp.pad(x, [(0, 0), (0, spare), *[(0, 0)] * (x.ndim - 2)], mode) if spare else x

    documents = jax.tree.map(lambda x: padded(x, "edge"), documents)
    qkv, sinks = _varying_alike((tuple(map(padded, (q, k, v))), sinks), documents)
    return _attend(job, qkv, sinks, documents)[:, : q.shape[1]]


@dataclasses.dataclass(frozen=True)
class _Job:
    scoring: Scoring
    kernel: Kernel
    layout: AttentionLayout
    queries: int  # before padding
    keys: int

    def forward(self, qkv: Any, sinks: Any, documents: Documents | None) -> tuple[Any, Any]:
        (q, k, v), local = qkv, self._local(qkv, documents)
        rounds = self._rounds(q, documents)

        def work(i: int, cargo: Cargo) -> tuple[Cargo, jax.Array]:
            partial = local.forward(*cargo.queries, *cargo.keys)
            if sinks is not None:
                partial = partial.with_sinks(self._exchange.own_heads(sinks, rounds)[i])
            return Cargo([partial.out.astype(q.dtype)]), partial.lse

        result, lses = self._exchange.in_rounds(work, Cargo([q], [k, v]), rounds)
        return result.queries[0], jnp.concatenate(lses, 2)

    def backward(self, arrays: Any, sinks: Any, documents: Documents | None) -> tuple[Any, Any]:
        """It sends the inputs again, so nothing but the log-sum-exp is kept in a second layout."""
        q, k, v, out, lse, cotangent = arrays
        local, rounds = self._local((q, k, v), documents), self._rounds(q, documents)

        def work(i: int, cargo: Cargo) -> tuple[Cargo, jax.Array | None]:
            own_q, own_out, own_cotangent = cargo.queries
            saved = Saved(own_q, own_out, jnp.split(lse, rounds, 2)[i], own_cotangent)
            by_q, *by_keys = local.backward(saved, *cargo.keys)
            back = Cargo([by_q.astype(q.dtype)], by_keys)
            if sinks is None:
                return back, None
            return back, saved.by_sinks(self._exchange.own_heads(sinks, rounds)[i])

        result, kept = self._exchange.in_rounds(work, Cargo([q, out, cotangent], [k, v]), rounds)
        by_qkv = tuple(x.astype(q.dtype) for x in (*result.queries, *result.keys))
        return by_qkv, None if sinks is None else self._exchange.all_heads(kept)

    def on_shards(self, fn: Callable[..., Any], arrays: Any, sinks: Any, documents: Any) -> Any:
        """The log-sum-exp has three dimensions, and lies as the devices made it."""
        axes, batch, heads = self.layout.axes, self.layout.batch, self.layout.heads
        if axes is None or axes.mesh.size == 1:
            return merging_vmap(fn)(arrays, sinks, documents)
        stretch, by_head = spec_of([batch, axes.sequence, heads]), spec_of([batch, heads])
        as_made = spec_of([batch, (), (*heads, *axes.sequence)])
        in_specs = tuple(stretch if x.ndim == 4 else as_made for x in arrays)
        run = jax.shard_map(
            fn,
            mesh=axes.mesh,
            in_specs=(in_specs, by_head, spec_of([batch])),
            out_specs=(stretch, as_made if fn == self.forward else by_head),
        )
        return merging_vmap(run)(arrays, sinks, documents)

    @property
    def _exchange(self) -> Exchange:
        return Exchange(self.layout.axes.sequence if self.layout.axes else (), self.layout.split)

    def _rounds(self, q: jax.Array, documents: Documents | None) -> int:
        """`q` is one device's."""
        heads, rows = q.shape[2] // self.layout.split.head_groups, math.prod(q.shape[:3])
        if documents is not None and isinstance(self.kernel, FlashKernel):
            rows = min(rows, heads * ROUND_ROWS // 4)  # The kernel gets one tile at a time.
        most = min(MOST_ROUNDS, rows // ROUND_ROWS) * (
            self.layout.overlap and bool(self._exchange.axes)
        )
        return max((n for n in range(1, most + 1) if heads % n == 0), default=1)

    def _local(self, qkv: Any, documents: Documents | None) -> Whole | Stripes | Tiles:
        scoring, kernel, split = self.scoring, self.kernel, self.layout.split
        stripe, padded_keys = self._exchange.stripe, qkv[1].shape[1] * math.prod(split)
        runs: Any = False
        if documents is not None:
            runs = not scoring.may_see_nothing and are_runs(documents[1])
            own = documents[0].reshape(len(documents[0]), -1, split.stripes)
            documents = jax.lax.dynamic_index_in_dim(own, stripe, 2, keepdims=False), documents[1]
        start = self.keys - self.queries
        pattern = Pattern(scoring, self.keys, documents, runs, start, stripe, split.stripes)
        if not isinstance(kernel, FlashKernel) or min(self.queries, self.keys) < 2:
            return Tiles(kernel, pattern)
        if scoring.causal and self.queries == self.keys and not scoring.may_see_nothing:
            pattern = dataclasses.replace(pattern, keys=padded_keys)  # No real query sees padding.
            return aligned(kernel, pattern) if split.stripes == 1 else Stripes(kernel, pattern)
        if scoring.causal or scoring.window or documents is not None:
            return Tiles(kernel, pattern)
        return Whole(kernel, KeyBlock(), self.keys)


def _forward(job: _Job, qkv: Any, sinks: Any, documents: Any) -> tuple[jax.Array, Any]:
    results = job.on_shards(job.forward, qkv, sinks, documents)
    out, lse = (checkpoint_name(x, "jshard.attention") for x in results)
    return out, ((*qkv, out, lse), sinks, documents)


def _backward(job: _Job, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    arrays, sinks, documents = saved
    return *job.on_shards(job.backward, (*arrays, cotangent), sinks, documents), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(job: _Job, qkv: Any, sinks: Any, documents: Documents | None) -> jax.Array:
    return _forward(job, qkv, sinks, documents)[0]


_attend.defvjp(_forward, _backward)


def _varying_alike(floats: Any, documents: Documents | None) -> Any:
    """Inside a caller's own `shard_map`, a loop's totals must vary as all of its inputs do."""
    arrays = jax.tree.leaves((floats, documents))
    every = frozenset().union(*(jax.typeof(x).mat.varying for x in arrays))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(every - jax.typeof(x).mat.varying), to="varying"), floats
    )
