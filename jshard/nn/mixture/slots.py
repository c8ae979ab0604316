"""Tokens into their experts' slots and out again. Each device sorts only its own tokens.

A token's choice of an expert has a rank among that device's choices of the same expert. The first
ranks have a slot each, and the rest are left to `overflow.py`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jshard.nn.mixture.layout import ExpertLayout, Sizes


class Sorted(NamedTuple):
    """Each array has a leading dimension of devices. A choice's number is `token * top_k + k`."""

    order: jax.Array  # [choices]: their numbers, by expert and then by rank
    counts: jax.Array  # [experts]
    most: jax.Array  # [experts]: the largest count among the devices that exchange tokens
    chosen: jax.Array  # [tokens, top_k]
    ranks: jax.Array  # [tokens, top_k]

    def local(self) -> "Sorted":
        return Sorted(*(x[0] for x in self))

    def choices_at(self, experts: jax.Array, ranks: jax.Array) -> jax.Array:
        """On a shard, their numbers. Where there is no such choice, one past the last."""
        starts = jnp.cumsum(self.counts) - self.counts
        found = self.order.at[starts[experts] + ranks].get(mode="clip")
        return jnp.where(ranks < self.counts[experts], found, self.order.size)


def sort_choices(layout: ExpertLayout, chosen: jax.Array, experts: int) -> Sorted:
    def sort(chosen: jax.Array) -> Sorted:
        chosen = chosen.reshape(-1, chosen.shape[-1])
        flat = chosen.ravel()
        numbers = jnp.arange(flat.size, dtype=jnp.int32)
        order = jax.lax.sort((flat, numbers), num_keys=1)[1]
        counts = (flat[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
        places = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
        ranks = places - (jnp.cumsum(counts) - counts).at[flat].get(mode="clip")
        most, peers = counts, (*layout.expert, *layout.features)
        if peers:
            most = jax.lax.pcast(jax.lax.pmax(counts, peers), peers, to="varying")
        return Sorted(
            *(x[None] for x in (order, counts, most, chosen, ranks.reshape(chosen.shape)))
        )

    return layout.on_shards(sort, layout.tokens, layout.own)(chosen)


def rows_at(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Zeros for an index past the end."""
    return jnp.asarray(x).at[indices].get(mode="fill", fill_value=0)


def _in_slots(layout: ExpertLayout, sizes: Sizes, own: Sorted, span: slice) -> jax.Array:
    """The choices in those slots, `[destination, slot, expert there]`."""
    experts = jnp.arange(sizes.experts).reshape(layout.size(layout.expert), 1, -1)
    return own.choices_at(experts, jnp.arange(span.start, span.stop)[:, None])


def _as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])


def exchange(layout: ExpertLayout, rows: jax.Array) -> jax.Array:
    """Rows go to their experts' devices, or come back from them."""

    def swap(rows: jax.Array) -> jax.Array:
        by_device = rows.reshape(layout.size(layout.expert), -1, *rows.shape[1:])
        return _as_rows(layout.swap(by_device))

    return layout.on_shards(swap, layout.rows, layout.rows)(rows) if layout.expert else rows


def send_weights(
    layout: ExpertLayout, sizes: Sizes, own: Sorted, weights: jax.Array
) -> list[jax.Array]:
    """The router's weight of each row, in chunks, on its expert's device."""

    def send(own: Sorted, weights: jax.Array) -> list[jax.Array]:
        choices = _in_slots(layout, sizes, own.local(), slice(0, sizes.slots))
        arrived = layout.swap(rows_at(weights.ravel(), choices))
        return [_as_rows(arrived[:, span]) for span in sizes.spans]

    return layout.on_shards(send, (layout.own, layout.tokens), layout.rows)(own, weights)


# These two are each other's transposes. JAX's own would be scatters, which need atomics.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def dispatch(
    layout: ExpertLayout, sizes: Sizes, batch: int, own: Sorted, x: jax.Array
) -> list[jax.Array]:
    """`[batch, seq, width]` -> chunks of `[row, expert, width]`, ready to exchange."""

    def gather(own: Sorted, x: jax.Array) -> list[jax.Array]:
        own, x = own.local(), x.reshape(-1, x.shape[-1])
        tokens = (_in_slots(layout, sizes, own, s) // own.chosen.shape[1] for s in sizes.spans)
        return [_as_rows(rows_at(x, each)) for each in tokens]

    with jax.named_scope("dispatch"):
        return layout.on_shards(gather, (layout.own, layout.tokens), layout.rows)(own, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def combine(
    layout: ExpertLayout, sizes: Sizes, batch: int, own: Sorted, chunks: list[jax.Array]
) -> jax.Array:
    """The reverse of `dispatch`, in which each token's rows are added up."""
    devices = layout.size(layout.expert)

    def add_up(own: Sorted, chunks: list[jax.Array]) -> jax.Array:
        own, (*_, here, width) = own.local(), chunks[0].shape
        device, expert = jnp.divmod(own.chosen, here)
        total = jnp.zeros((), jnp.promote_types(chunks[0].dtype, jnp.float32))
        for span, chunk in zip(sizes.spans, chunks, strict=True):
            is_in = (own.ranks >= span.start) & (own.ranks < span.stop) & (device < devices)
            row = (device * (span.stop - span.start) + own.ranks - span.start) * here + expert
            rows = chunk.reshape(-1, width)
            total += rows_at(rows, jnp.where(is_in, row, len(rows))).astype(total.dtype)
        y = total.sum(1).astype(chunks[0].dtype)
        return y.reshape(batch // layout.size(layout.batch), -1, width)

    with jax.named_scope("combine"):
        return layout.on_shards(add_up, (layout.own, layout.rows), layout.tokens)(own, chunks)


dispatch.defvjp(lambda *args: (dispatch(*args), args[3]), lambda *args: (None, combine(*args)))
combine.defvjp(lambda *args: (combine(*args), args[3]), lambda *args: (None, dispatch(*args)))
