"""Attention a tile of queries at a time, over only the keys that the tile can see.

XLA gives cuDNN's packed kernel a workspace of the whole length for each document, so one call for
a long sequence would not fit. In a tile, packed causal documents need no mask:

    keys:   ... | the first document's earlier keys | the tile's own keys                      |
                | in blocks, by their lengths       | a few documents a call, by their offsets |

Anything else, such as the edge of a window, is done in blocks with a mask of one block's size.

A loop of unknown length stops the host at every test. So with no documents, when the blocks of
every tile are known ahead of time, one loop runs through them all.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jshard.hardware.compile_only import iterations_scope
from jshard.nn.self_attention.blocks import (
    SEES_NOTHING,
    FlashKernel,
    Kernel,
    KeyBlock,
    Partial,
    Saved,
    wide_zeros,
)
from jshard.nn.self_attention.reach import Pattern, Reach

Total = TypeVar("Total")

PLAIN_TILE = 512
FLASH_TILE = 4096  # Much below this, moving a block's arrays takes as long as cuDNN's work on it.
# Documents x tokens x heads in one packed call. At a head_dim of 128 its workspace is 1 GiB.
PACKED_ROWS = 2**21


@dataclasses.dataclass(frozen=True)
class Tiles:
    kernel: Kernel
    pattern: Pattern

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array) -> Partial:
        grid = _Grid(self.kernel, self.pattern, q.shape, k.shape)
        keys = grid.in_one_row(k), grid.in_one_row(v)

        def add(queries: jax.Array, total: Partial, _: None, at: jax.Array, block: KeyBlock) -> Any:
            own_k, own_v = (grid.block(x, at) for x in keys)
            return total.joined(self.kernel.forward(queries, own_k, own_v, block)), None

        def finish(total: Partial, reach: Reach) -> Partial:
            total = total.only(reach.sees_any)
            return total._replace(out=total.out.astype(q.dtype))

        work = _Work(functools.partial(Partial.empty, v=v), add, finish)
        results, _ = grid.sweep(work, grid.tiled(q), None)
        return jax.tree.map(grid.untiled, results)

    def backward(self, saved: Saved, k: jax.Array, v: jax.Array) -> Sequence[jax.Array]:
        grid = _Grid(self.kernel, self.pattern, saved.q.shape, k.shape)
        keys, tiles = (grid.in_one_row(k), grid.in_one_row(v)), jax.tree.map(grid.tiled, saved)
        sees_any = grid.reaches[0].sees_any[:, None, :, None] & (tiles.lse > -jnp.inf)
        tiles = tiles._replace(lse=jnp.where(sees_any, tiles.lse, SEES_NOTHING))

        def add(tile: Saved, by_q: jax.Array, by_keys: Any, at: jax.Array, block: KeyBlock) -> Any:
            own_k, own_v = (grid.block(x, at) for x in keys)
            more, *by_block = self.kernel.backward(tile, own_k, own_v, block)
            return by_q + more, [
                jax.lax.dynamic_update_slice_in_dim(x, grid.block(x, at) + y, at, 1)
                for x, y in zip(by_keys, by_block, strict=True)
            ]

        work = _Work(lambda tile: wide_zeros(tile.q), add, lambda x, _: x.astype(saved.q.dtype))
        by_q, by_keys = grid.sweep(work, tiles, list(map(wide_zeros, keys)))
        by_keys = [x[0, : len(k) * k.shape[1]].reshape(*k.shape[:3], -1) for x in by_keys]
        return grid.untiled(by_q), *by_keys


class _Work(NamedTuple):
    """Each tile has a total of its own, and all of them add to a shared one."""

    begin: Callable[[Any], Any]  # tile -> its total
    add: Callable[..., Any]  # tile, its total, the shared one, first key, block -> both totals
    finish: Callable[[Any, Reach], Any]  # its total -> its result


class _Spans(NamedTuple):
    """A tile takes keys from `first` to `stop` with masks, and from there on with none."""

    first: Any
    stop: Any
    masked_blocks: Any
    earlier_blocks: Any


class _Grid:
    """The batch's rows are laid end to end, so that short ones share a tile."""

    def __init__(
        self, kernel: Kernel, pattern: Pattern, q: tuple[int, ...], k: tuple[int, ...]
    ) -> None:
        self._kernel, self._pattern, self._shape = kernel, pattern, (q[0], q[1], k[1])
        is_flash = isinstance(kernel, FlashKernel)
        most = FLASH_TILE * (1 + (q[2] < 16)) if is_flash else PLAIN_TILE  # Few heads idle a GPU.
        self._size, self._block_size = (_even_size(q[0] * x[1], most) for x in (q, k))
        self._count = -(-q[0] * q[1] // self._size)
        self._keys = k[0] * k[1] + -(k[0] * k[1]) % self._block_size
        self._slots = min(max(2, PACKED_ROWS // (self._size * q[2])), 64)
        self._may_pack = is_flash and pattern.is_aligned and pattern.are_runs is not False
        window = pattern.scoring.window or q[1]
        is_far = self._count > 1 and (window >= q[1] or window > 2 * self._size)
        self._has_earlier = self._may_pack and is_far

    def tiled(self, x: jax.Array) -> jax.Array:
        x = _padded(jax.lax.collapse(x, 0, 2), self._count * self._size)
        return x.reshape(self._count, 1, self._size, *x.shape[1:])

    def untiled(self, x: jax.Array) -> jax.Array:
        batch, queries, _ = self._shape
        return jax.lax.collapse(x, 0, 3)[: batch * queries].reshape(batch, queries, *x.shape[3:])

    def in_one_row(self, x: jax.Array) -> jax.Array:
        return _padded(jax.lax.collapse(x, 0, 2), self._keys)[None]

    def block(self, x: jax.Array, at: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, at, self._block_size, 1)

    @functools.cached_property
    def reaches(self) -> tuple[Reach, jax.Array]:
        """Each tile's, and its first query."""
        return self._by_tile(jnp, self._pattern.reach(*self._shape))

    def sweep(self, work: _Work, tiles: Any, shared: Total) -> tuple[Any, Total]:
        """Every tile's result, and the shared total."""
        if self._pattern.documents is None:
            return self._sweep_known_blocks(work, tiles, shared)

        def one_tile(shared: Total, inputs: tuple[Any, Reach, jax.Array]) -> tuple[Total, Any]:
            tile, reach, start = inputs

            def add(totals: Any, at: jax.Array, block: KeyBlock) -> Any:
                return work.add(tile, *totals, at, block)

            total, shared = self._fold(add, (work.begin(tile), shared), reach, start)
            return shared, work.finish(total, reach)

        shared, results = jax.lax.scan(one_tile, shared, (tiles, *self.reaches))
        return results, shared

    def _sweep_known_blocks(self, work: _Work, tiles: Any, shared: Total) -> tuple[Any, Total]:
        spans = self._widest_spans()
        numbers = np.repeat(np.arange(self._count), spans.masked_blocks)
        firsts = np.concatenate(
            [np.arange(*span, self._block_size) for span in zip(*spans[:2], strict=True)]
        )
        inputs = tiles, self.reaches[0]

        def one_block(carry: Any, step: Any) -> tuple[Any, None]:
            (total, shared, results), (number, first, is_new) = carry, step
            tile, reach = jax.tree.map(lambda x: x[number], inputs)
            total = jax.tree.map(functools.partial(jnp.where, is_new), work.begin(tile), total)
            at, mask = self._mask(reach, first, first + self._block_size)
            total, shared = work.add(tile, total, shared, at, KeyBlock(mask=mask))
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=number, axis=0)
            return (total, shared, jax.tree.map(write, results, work.finish(total, reach))), None

        empty = jax.vmap(lambda tile, reach: work.finish(work.begin(tile), reach))(*inputs)
        total = work.begin(jax.tree.map(lambda x: x[0], tiles))
        steps = numbers.astype(np.int32), firsts.astype(np.int32), firsts == spans.first[numbers]
        (_, shared, results), _ = jax.lax.scan(one_block, (total, shared, empty), steps)
        return results, shared

    def _widest_spans(self) -> _Spans:
        widest = self._by_tile(np, self._pattern.widest_reach(*self._shape))
        return self._spans(np, *widest, self._may_pack)

    def _fold(
        self, add: Callable[[Total, Any, KeyBlock], Total], total: Total, reach: Reach, start: Any
    ) -> Total:
        """`total = add(total, first key, block)` for each block that a tile's documents leave."""
        is_packed, size = self._pattern.are_runs & self._may_pack, self._block_size
        spans, most = self._spans(jnp, reach, start, is_packed), self._widest_spans()

        def run(total: Total, count: Any, usual: Any, nth: Callable[[Any], Any]) -> Total:
            with iterations_scope(float(np.mean(usual))):
                return jax.lax.fori_loop(0, count, lambda i, x: add(x, *nth(i)), total)

        def masked(i: jax.Array) -> tuple[jax.Array, KeyBlock]:
            at, mask = self._mask(reach, spans.first + i * size, spans.stop)
            return at, KeyBlock(mask=mask)

        def earlier(i: jax.Array) -> tuple[jax.Array, KeyBlock]:
            at = spans.stop + i * size
            return at, KeyBlock(counts=((reach.first < start).sum(), jnp.minimum(start - at, size)))

        total = run(total, spans.masked_blocks, most.masked_blocks, masked)
        if self._has_earlier:
            total = run(total, spans.earlier_blocks, most.earlier_blocks, earlier)
        if self._may_pack:
            count, own = self._own_keys(reach, start)
            total = run(total, count * is_packed, 1, lambda i: (start, own(i)))
        return total

    def _own_keys(self, reach: Reach, start: jax.Array) -> tuple[Any, Callable[[Any], KeyBlock]]:
        """How many calls a tile makes on its own keys, and each one's block."""
        size, slots, window = self._size, self._slots, self._pattern.scoring.window
        if not getattr(self._kernel, "takes_offsets", False):
            return 1, lambda _: KeyBlock(True, mask=self._mask(reach, start, start + size)[1])
        tokens = jnp.arange(size)
        numbers = jnp.cumsum((reach.first == start + tokens) | (tokens == 0)) - 1

        def block(i: jax.Array) -> KeyBlock:
            edges = (numbers < (i * slots + jnp.arange(slots + 1))[:, None]).sum(-1)
            return KeyBlock(True, window if window and window < size else None, edges=edges)

        return numbers[-1] // slots + 1, block

    def _mask(self, reach: Reach, first: Any, stop: Any) -> tuple[jax.Array, jax.Array]:
        """Where a block that holds the keys from `first` on starts, and its mask."""
        at = jnp.minimum(first, self._keys - self._block_size)
        keys = at + jnp.arange(self._block_size)
        mask = (keys >= reach.first[:, None]) & (keys <= reach.last[:, None])
        mask &= (keys >= first) & (keys < stop) & reach.sees_any[:, None]
        if documents := self._pattern.documents:
            mask &= reach.documents[:, None] == self.block(self.in_one_row(documents[1]), at)
        return at, mask

    def _spans(self, xp: Any, reach: Reach, start: Any, is_packed: Any) -> _Spans:
        first = xp.where(reach.sees_any, reach.first, self._keys).min(-1)
        stop = xp.where(reach.sees_any, reach.last + 1, 0).max(-1)
        unmasked = start
        if self._has_earlier:  # Every query that looks back past the tile sees the keys from here.
            latest = xp.where(reach.first < start[..., None], reach.first, -1).max(-1)
            unmasked = xp.where(latest < 0, start, latest)
        stop = xp.where(is_packed, unmasked, stop)
        lengths = xp.maximum(stop - first, 0), (start - unmasked) * is_packed
        return _Spans(first, stop, *(-(-n // self._block_size) for n in lengths))

    def _by_tile(self, xp: Any, reach: Reach) -> tuple[Reach, Any]:
        """The padding is one more document, which sees nothing."""
        real = len(reach.first)

        def tiled(x: Any, fill: Any) -> Any:
            widths = 0, self._count * self._size - real
            return xp.pad(x, widths, constant_values=fill).reshape(self._count, self._size)

        fills = Reach(real, 0, False, None if reach.documents is None else 0)
        return jax.tree.map(tiled, reach, fills), xp.arange(self._count) * self._size


def _even_size(length: int, most: int) -> int:
    """Of the fewest equal parts, in steps that suit a kernel's own tiles: 128 for cuDNN's."""
    size, step = -(-length // -(-length // most)), max(2, most // 32)
    return size + -size % step


def _padded(x: jax.Array, length: int) -> jax.Array:
    return jnp.pad(x, [(0, length - len(x)), *[(0, 0)] * (x.ndim - 1)])
