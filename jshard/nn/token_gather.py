"""Tokens picked from anywhere in their row, with no device holding the whole row's features."""

import jax

from jshard.nn.self_attention import head_axes
from jshard.sharding.scope import current_scope
from jshard.utils.partition_specs import spec_of


def take_tokens(x: jax.Array, places: jax.Array) -> jax.Array:
    """From `[batch, texts, seq, ...]`. `places`, of `[batch, texts, seq]`, count through a row.

    Heads stay where they are. On the `context` axis, each device trades its stretch for a part of
    every token's features.
    """
    scope = current_scope()
    if not scope or scope.for_solver or x.ndim < 4:
        return _taken(x, places)
    axes, sequence = scope.axes, scope.axes.sequence
    has_heads = x.ndim == 5 and x.shape[3] % axes.size(axes.tensor) == 0
    heads = head_axes(scope, (len(x), *x.shape[2:]))[1] if has_heads else ()
    is_even = all(n % axes.sequence_shards == 0 for n in (x.shape[2], places.shape[2], x.shape[-1]))
    if not (is_even and axes.wide([*sequence, *heads])):
        return _taken(x, places)

    def traded(x: jax.Array, split: int, joined: int) -> jax.Array:
        with jax.named_scope("context[tokens]"):
            return jax.lax.all_to_all(x, sequence, split, joined, tiled=True) if sequence else x

    def on_shards(x: jax.Array, places: jax.Array) -> jax.Array:
        return traded(_taken(traded(x, x.ndim - 1, 2), places), 2, x.ndim - 1)

    batch = axes.batch_for(len(x))
    stretch = spec_of([batch, (), sequence, heads])
    specs = stretch, spec_of([batch])
    return jax.shard_map(on_shards, mesh=axes.mesh, in_specs=specs, out_specs=stretch)(x, places)


def _taken(x: jax.Array, places: jax.Array) -> jax.Array:
    rows = jax.lax.collapse(x, 1, 3)
    return jax.vmap(lambda row, own: row.at[own].get(mode="clip"))(rows, places)
