"""Attention's traffic over the context axis, in rounds of a few heads that hide each other's.

Outside attention a device has one stretch of the sequence, with all its heads. Inside, it has one
group of heads, with every key and one stripe of the queries. Devices count groups fastest.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard.sharding.context_method import Split


class Cargo(NamedTuple):
    """Arrays `[batch, seq, heads, head_dim]` of one dtype, that travel as queries or as keys do."""

    queries: Sequence[jax.Array] = ()
    keys: Sequence[jax.Array] = ()


@dataclasses.dataclass(frozen=True)
class Exchange:
    axes: tuple[str, ...]
    split: Split

    @property
    def stripe(self) -> jax.Array | int:
        if self.split.stripes == 1:
            return 0
        return jax.lax.axis_index(self.axes) // self.split.head_groups

    def own_heads(self, x: jax.Array, rounds: int) -> list[jax.Array]:
        """Of `[batch, heads]`, those that this device works on in each round."""
        by_group = x.reshape(len(x), self.split.head_groups, -1)
        return jnp.split(jax.lax.dynamic_index_in_dim(by_group, self._group, 1, False), rounds, 1)

    def all_heads(self, by_round: Sequence[jax.Array]) -> jax.Array:
        """The transpose of `own_heads`, summed over the devices."""
        own = jnp.concatenate(by_round, 1)
        if not self.axes:
            return own
        is_own = jnp.arange(self.split.head_groups)[:, None] == self._group
        return jax.lax.psum(jnp.where(is_own, own[:, None], 0), self.axes).reshape(len(own), -1)

    @property
    def _group(self) -> jax.Array | int:
        return jax.lax.axis_index(self.axes) % self.split.head_groups if self.axes else 0

    def in_rounds(
        self,
        work: Callable[[int, Cargo], tuple[Cargo, Any]],
        given: Cargo,
        rounds: int,
    ) -> tuple[Cargo, list[Any]]:
        """`work(round, cargo)` gives what to send back, and what to keep.

        While it runs, the next round's heads arrive and the last one's leave. Rounds that read the
        same KV heads fetch them once, and send back the sum of their gradients.
        """
        if not self.axes:
            result, kept = work(0, given)
            return result, [kept]
        key_rounds = math.gcd(rounds, given.keys[0].shape[2] // self.split.head_groups)
        sharing = rounds // key_rounds

        def wanted(given: Cargo, i: int) -> Cargo:
            keys = [self._part(x, i // sharing, key_rounds) for x in given.keys]
            return Cargo(
                [self._part(x, i, rounds) for x in given.queries], keys * (i % sharing == 0)
            )

        arrived = self._send(wanted(given, 0), Cargo())[0]
        keys, leaving, returned, kept = arrived.keys, Cargo(), [], []
        sums: Sequence[jax.Array] = ()
        for i in range(rounds):
            coming = wanted(given, i + 1) if i + 1 < rounds else Cargo()
            # XLA would otherwise send everything at once, or run the kernel first.
            current, coming, leaving = jax.lax.optimization_barrier(
                (Cargo(arrived.queries, arrived.keys or keys), coming, leaving)
            )
            moved = self._send(coming, leaving)
            (result, own), (arrived, back) = jax.lax.optimization_barrier((work(i, current), moved))
            keys = current.keys
            sums = [x + _wide(y) for x, y in zip(sums, result.keys, strict=False)] or result.keys
            leaving = Cargo(result.queries)
            if (i + 1) % sharing == 0:
                leaving, sums = Cargo(result.queries, [x.astype(keys[0].dtype) for x in sums]), ()
            returned.append(back)
            kept.append(own)
        returned.append(self._send(Cargo(), leaving)[1])
        queries, keys = (
            [self._joined(x) for x in _columns(kind)] for kind in zip(*returned, strict=True)
        )
        return Cargo(queries, keys), kept

    def _part(self, x: jax.Array, i: int, count: int) -> jax.Array:
        """Round `i`'s share of each group's heads: `[batch, seq, groups, heads, head_dim]`."""
        return x.reshape(*x.shape[:2], self.split.head_groups, count, -1, x.shape[3])[:, :, :, i]

    def _joined(self, parts: Sequence[jax.Array]) -> jax.Array:
        return jax.lax.collapse(jnp.concatenate(parts, 3), 2, 4)

    def _send(self, coming: Cargo, leaving: Cargo) -> tuple[Cargo, Cargo]:
        """One all-to-all carries both ways, since XLA hides only so many collectives at a time."""
        (groups, stripes), devices = self.split, math.prod(self.split)
        gathers = groups == 1

        def by_target(x: jax.Array) -> jax.Array:
            """From `[batch, seq, stripes, groups, ...]`."""
            return jnp.moveaxis(jax.lax.collapse(x, 2, 4), 2, 0)

        def by_source(x: jax.Array) -> jax.Array:
            return x.reshape(len(x), devices, -1, *x.shape[2:]).swapaxes(0, 1)

        def in_order(x: jax.Array) -> jax.Array:
            return jax.lax.collapse(x.swapaxes(0, 1), 1, 3)

        def by_stripe(x: jax.Array) -> jax.Array:
            return jnp.moveaxis(x.reshape(stripes, groups, *x.shape[1:]), (0, 1), (2, 3))

        with jax.named_scope(f"context[{groups}x{stripes}]"):
            queries, keys, results, gradients = self._all_to_all(
                [by_target(x.reshape(len(x), -1, stripes, *x.shape[2:])) for x in coming.queries],
                [by_target(x[:, :, None].repeat(stripes, 2)) for x in coming.keys if not gathers],
                [by_source(x) for x in leaving.queries],
                [by_source(x) for x in leaving.keys if not gathers],
            )
            gradients = [by_stripe(x).sum(2) for x in gradients]
            if gathers and coming.keys:
                both = _packed([x[None, :, :, 0] for x in coming.keys])
                arrived = jax.lax.all_gather(both, self.axes, tiled=True)
                keys = _unpacked(arrived, [x.shape[:2] + x.shape[3:] for x in coming.keys])
            if gathers and leaving.keys:
                parts = [by_source(x) for x in leaving.keys]
                summed = jax.lax.psum_scatter(_packed(parts), self.axes, tiled=True)
                gradients = [x[0, :, :, None] for x in _unpacked(summed, _shapes(parts))]
        return (
            Cargo([in_order(x) for x in queries], [in_order(x) for x in keys]),
            Cargo([jax.lax.collapse(by_stripe(x), 1, 3) for x in results], gradients),
        )

    def _all_to_all(self, *lists: list[jax.Array]) -> Sequence[list[jax.Array]]:
        """Each array has a leading dimension of devices."""
        arrays, structure = jax.tree.flatten(lists)
        if not arrays:
            return lists
        moved = jax.lax.all_to_all(_packed(arrays), self.axes, 0, 0)
        return jax.tree.unflatten(structure, _unpacked(moved, _shapes(arrays)))


def _packed(arrays: Sequence[jax.Array]) -> jax.Array:
    """One array for one collective. Each has a leading dimension of devices."""
    width = math.gcd(*(x.shape[-1] for x in arrays))
    return jnp.concatenate([x.reshape(len(x), -1, width) for x in arrays], 1)


def _unpacked(packed: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    ends = np.cumsum([math.prod(shape) // packed.shape[2] for shape in shapes])
    parts = jnp.split(packed, ends[:-1], 1)
    return [x.reshape(len(x), *shape) for x, shape in zip(parts, shapes, strict=True)]


def _shapes(arrays: Sequence[jax.Array]) -> list[tuple[int, ...]]:
    return [x.shape[1:] for x in arrays]


def _columns(rounds: Sequence[Sequence[jax.Array]]) -> list[Sequence[jax.Array]]:
    return list(zip(*filter(None, rounds), strict=True))


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
