"""Causal attention for every `count`th query, which gives all devices equal work.

The keys are cut into the same stripes. Against any one of them, a stripe of queries is plain causal
attention, a query later if those keys lie just after it. So the kernel needs no mask, and windows
and documents are spread as evenly as the whole. This is Striped Attention (arXiv 2311.09431).
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jshard.nn.self_attention.blocks import (
    SEES_NOTHING,
    Kernel,
    KeyBlock,
    Partial,
    Saved,
    wide_zeros,
)
from jshard.nn.self_attention.reach import Pattern
from jshard.nn.self_attention.tiles import Tiles

Total = TypeVar("Total")


@dataclasses.dataclass(frozen=True)
class Whole:
    """One call of the kernel, on the first so many keys."""

    kernel: Kernel
    block: KeyBlock
    keys: int

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array) -> Partial:
        return self.kernel.forward(q, k[:, : self.keys], v[:, : self.keys], self.block)

    def backward(self, saved: Saved, k: jax.Array, v: jax.Array) -> Sequence[jax.Array]:
        real = k[:, : self.keys], v[:, : self.keys]
        by_q, *by_keys = self.kernel.backward(saved, *real, self.block)
        widths = (0, 0), (0, k.shape[1] - self.keys), (0, 0), (0, 0)
        return by_q, *(jnp.pad(x, widths) for x in by_keys)


def aligned(kernel: Kernel, pattern: Pattern) -> Whole | Tiles:
    """Causal attention, with as many keys as queries."""
    if pattern.documents is not None:
        return Tiles(kernel, pattern)
    return Whole(kernel, KeyBlock(True, pattern.scoring.window), pattern.keys)


@dataclasses.dataclass(frozen=True)
class Stripes:
    kernel: Kernel
    pattern: Pattern  # Its stride counts the stripes.

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array) -> Partial:
        def add(total: Partial, part: Whole | Tiles, stripe: jax.Array, shift: Any) -> Partial:
            out, lse = part.forward(_ahead(q, shift), self._take(k, stripe), self._take(v, stripe))
            return total.joined(Partial(_back(out, shift), _back(lse, shift, -jnp.inf)))

        return self._fold(add, Partial.empty(q, v))

    def backward(self, saved: Saved, k: jax.Array, v: jax.Array) -> Sequence[jax.Array]:
        def add(totals: Any, part: Whole | Tiles, stripe: jax.Array, shift: Any) -> Any:
            own = Saved(*(_ahead(x, shift, SEES_NOTHING * (x is saved.lse)) for x in saved))
            by_q, *by_stripe = part.backward(own, self._take(k, stripe), self._take(v, stripe))
            return totals[0] + _back(by_q, shift), [
                jax.lax.dynamic_update_index_in_dim(x, y.astype(x.dtype), stripe, 2)
                for x, y in zip(totals[1], by_stripe, strict=True)
            ]

        zeros = [jnp.zeros_like(self._striped(x)) for x in (k, v)]
        by_q, by_keys = self._fold(add, (wide_zeros(saved.q), zeros))
        return by_q, *(x.reshape(*k.shape[:3], -1) for x in by_keys)

    def _fold(self, add: Callable[..., Total], total: Total) -> Total:
        """The stripe `lag` positions back has `ceil((window - lag) / count)` keys in a window."""
        count, window = self.pattern.stride, self.pattern.scoring.window
        keys, more = divmod(window or 0, count)
        spans = [(0, more, keys + 1), (more, count, keys)] if window else [(0, count, None)]
        for first, stop, reach in spans:
            if first == stop or reach == 0:
                continue

            def step(lag: jax.Array, total: Total, reach: int | None = reach) -> Total:
                stripe = (self.pattern.stripe - lag) % count
                shift = (lag > self.pattern.stripe).astype(jnp.int32)
                return add(total, self._part(stripe, shift, reach), stripe, shift)

            total = jax.lax.fori_loop(first, stop, step, total)
        return total

    def _part(self, stripe: jax.Array, shift: jax.Array, window: int | None) -> Whole | Tiles:
        whole = self.pattern
        scoring = dataclasses.replace(whole.scoring, window=window)
        pair = whole.documents
        pair = pair and (_ahead(pair[0], shift), self._take(pair[1], stripe))
        keys = whole.keys // whole.stride
        return aligned(self.kernel, Pattern(scoring, keys, pair, whole.are_runs))

    def _striped(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, self.pattern.stride, *x.shape[2:])

    def _take(self, x: jax.Array, stripe: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(self._striped(x), stripe, 2, keepdims=False)


def _ahead(x: jax.Array, shift: jax.Array, fill: float = 0) -> jax.Array:
    return _moved(x, (0, 1), shift, fill)


def _back(x: jax.Array, shift: jax.Array, fill: float = 0) -> jax.Array:
    return _moved(x, (1, 0), 1 - shift, fill)


def _moved(x: jax.Array, widths: tuple[int, int], start: jax.Array, fill: float) -> jax.Array:
    padded = jnp.pad(x, [(0, 0), widths, *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
    return jax.lax.dynamic_slice_in_dim(padded, start, x.shape[1], 1)
