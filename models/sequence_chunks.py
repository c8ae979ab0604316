"""Interleaving by sequence, for tensor parallelism where a shard has too few examples to halve.

All of a block but its attention treats each token alone. So two chunks of the sequence can take
turns, as half-batches do, and be joined only for attention.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.sharding.scope import current_scope

_CHUNKS = 2


def stretches_to_halve(layers: Any, x: jax.Array) -> int:
    """How many devices' stretches the sequence has, or 0 if chunks gain nothing or are unsafe."""
    scope = current_scope()
    if not scope or not scope.overlap or not scope.axes.tensor or scope.for_solver:
        return 0
    axes = scope.axes
    stretches = axes.size((*axes.sequence, *axes.tensor))
    if len(x) % (2 * axes.batch_shards) == 0 or x.shape[1] % (_CHUNKS * stretches):
        return 0
    kinds = {type(module) for _, module in nnx.iter_modules(layers)}
    kinds -= {nnx.List, nnx.LayerNorm, nnx.RMSNorm}
    # A module of the user's own may mix tokens.
    return stretches if all(x.__module__.startswith("jshard.models.") for x in kinds) else 0


def split(x: jax.Array, stretches: int, dim: int = 1) -> list[jax.Array]:
    """Each chunk has a part of every stretch, so nothing moves between devices."""
    dim %= x.ndim
    parts = x.reshape(*x.shape[:dim], stretches, _CHUNKS, -1, *x.shape[dim + 1 :])
    chunks = (jax.lax.index_in_dim(parts, i, dim + 1, keepdims=False) for i in range(_CHUNKS))
    return [jax.lax.collapse(chunk, dim, dim + 2) for chunk in chunks]


def join(chunks: Sequence[jax.Array], stretches: int) -> jax.Array:
    parts = [x.reshape(len(x), stretches, -1, *x.shape[2:]) for x in chunks]
    return jax.lax.collapse(jnp.concatenate(parts, 2), 1, 3)


class _Reached(Exception):
    """Carries attention's arguments out of a block."""


def run_chunks(
    calls: Sequence[Callable[[Any], Any]], attend: Callable[..., jax.Array], stretches: int
) -> list[Any]:
    """Each of `calls` runs a block on one chunk, given the function to attend with.

    A block is traced twice: up to its attention, and then with that result. The second trace's
    queries, keys and values are never computed, since nothing reads them.
    """

    def stop(*arrays: jax.Array, **options: Any) -> None:
        raise _Reached(arrays, options)

    def given(result: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return result

    reached = []
    for call in calls:
        try:
            call(stop)
        except _Reached as arguments:
            reached.append(arguments.args)
    arrays, options = zip(*reached, strict=True)
    whole = attend(*(join(chunks, stretches) for chunks in zip(*arrays, strict=True)), **options[0])
    pairs = zip(calls, split(whole, stretches), strict=True)
    return [call(functools.partial(given, result)) for call, result in pairs]
