"""Tokens picked from anywhere in their row, with no device holding the whole row's features."""

import jax

from jshard.sharding.scope import current_scope
from jshard.utils.partition_specs import spec_of


def take_tokens(x: jax.Array, places: jax.Array) -> jax.Array:
    """From `[batch, texts, seq, ...]`. `places`, of `[batch, texts, seq]`, count through a row.

    On the `context` axis, each device trades its stretch for a part of every token's features.
    """
    scope = current_scope()
    if not scope or scope.for_solver or not (sequence := scope.axes.sequence) or x.ndim < 4:
        return _taken(x, places)
    if any(n % scope.axes.sequence_shards for n in (x.shape[2], places.shape[2], x.shape[-1])):
        return _taken(x, places)

    def on_shards(x: jax.Array, places: jax.Array) -> jax.Array:
        with jax.named_scope("context[tokens]"):
            x = jax.lax.all_to_all(x, sequence, x.ndim - 1, 2, tiled=True)
            return jax.lax.all_to_all(_taken(x, places), sequence, 2, x.ndim - 1, tiled=True)

    axes = scope.axes
    batch = axes.batch if len(x) % axes.batch_shards == 0 else ()
    heads = axes.tensor if x.ndim > 4 and x.shape[3] % axes.size(axes.tensor) == 0 else ()
    stretch = spec_of([batch, (), sequence, heads])
    specs = stretch, spec_of([batch])
    return jax.shard_map(on_shards, mesh=axes.mesh, in_specs=specs, out_specs=stretch)(x, places)


def _taken(x: jax.Array, places: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, own: row.at[own].get(mode="clip"))(
        jax.lax.collapse(x, 1, 3), places
    )
