"""All of a block but its mixer treats each token alone, so it can take a sequence in chunks.

Under tensor parallelism, two chunks take turns as half-batches do, where a shard has too few
examples to halve. And a very long sequence goes through the MLP a chunk at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.sharding.scope import current_scope

Kind = TypeVar("Kind", bound=type)

_BY_TOKEN: set[type] = {nnx.Dict, nnx.List, nnx.LayerNorm, nnx.RMSNorm}
_CHUNKS = 2
# The backward pass holds about six arrays as large as the MLP's hidden one.
HIDDEN_BYTES, _MOST_CHUNKS = 2**30, 8


def gains_from_chunks(layers: Any, x: jax.Array) -> bool:
    scope = current_scope()
    if not scope or not scope.overlap or not scope.axes.tensor or scope.for_solver:
        return False
    has_halves = len(x) % (2 * scope.axes.batch_shards) == 0
    divides = x.shape[1] % (_CHUNKS * _sequence_shards()) == 0
    return divides and not has_halves and _are_by_token(layers)


def _sequence_shards() -> int:
    """Into how many parts the residual stream's sequence is split."""
    scope = current_scope()
    return scope.axes.size((*scope.axes.sequence, *scope.axes.tensor)) if scope else 1


def by_token(kind: Kind) -> Kind:
    """Declares that a module treats each token alone, but for a call of its `Mixing`."""
    _BY_TOKEN.add(kind)
    return kind


def _are_by_token(modules: Any) -> bool:
    """Any other may mix tokens, and so may a subclass. Chunks would repeat a random key's mask."""
    each = (module for _, module in nnx.iter_modules(modules))
    return all(type(x) in _BY_TOKEN and getattr(x, "key", None) is None for x in each)


def in_chunks(mlp: Any, x: jax.Array, hidden_width: int) -> jax.Array:
    """`mlp.at_once(x)`. Chunks cost no arithmetic where remat recomputes the MLP anyway."""
    scope = current_scope()
    if not scope or not scope.recomputes_mlps or x.ndim != 3:
        return mlp.at_once(x)
    shards = _sequence_shards()
    tokens = math.prod(x.shape[:2]) / scope.axes.batch_shards / shards
    hidden = tokens * hidden_width * x.dtype.itemsize
    counts = [n for n in range(1, _MOST_CHUNKS + 1) if x.shape[1] % (n * shards) == 0] or [1]
    count = next((n for n in counts if hidden / n <= HIDDEN_BYTES), counts[-1])
    if count == 1 or not _are_by_token(mlp):
        return mlp.at_once(x)
    results: list[jax.Array] = []
    for chunk in split(x, count=count):
        if results:
            results[-1], chunk = _one_after_another(results[-1], chunk)
        results.append(jax.checkpoint(type(mlp).at_once)(mlp, chunk))
    return join(results)


@jax.custom_vjp
def _one_after_another(result: jax.Array, chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In the backward pass, an earlier chunk's `result` waits for the gradient of the next."""
    return result, chunk


_one_after_another.defvjp(
    lambda *pair: (pair, None), lambda _, pair: jax.lax.optimization_barrier(pair)
)


def split(x: jax.Array, dim: int = 1, count: int = _CHUNKS) -> list[jax.Array]:
    """Each chunk has a part of every shard, so nothing moves between devices."""
    dim %= x.ndim
    parts = x.reshape(*x.shape[:dim], _sequence_shards(), count, -1, *x.shape[dim + 1 :])
    chunks = (jax.lax.index_in_dim(parts, i, dim + 1, keepdims=False) for i in range(count))
    return [jax.lax.collapse(chunk, dim, dim + 2) for chunk in chunks]


def join(chunks: Sequence[jax.Array]) -> jax.Array:
    parts = [x.reshape(len(x), _sequence_shards(), -1, *x.shape[2:]) for x in chunks]
    return jax.lax.collapse(jnp.concatenate(parts, 2), 1, 3)


class _Reached(Exception):
    """Carries the mixer's arguments out of a block."""


def run_chunks(calls: Sequence[Callable[[Any], Any]], mix: Callable[..., jax.Array]) -> list[Any]:
    """Each of `calls` runs a block on one chunk, given the function to mix tokens with.

    A block is traced twice: up to its mixer, and then with that result. The second trace's
    queries, keys and values are never computed, since nothing reads them.
    """

    weights: dict[str, Any] = {}

    def stop(*arrays: jax.Array, **own: Any) -> None:
        weights.update(own)
        raise _Reached(*arrays)

    def given(result: jax.Array, *_: jax.Array, **__: Any) -> jax.Array:
        return result

    reached = []
    for call in calls:
        try:
            call(stop)
        except _Reached as arguments:
            reached.append(arguments.args)
    mixed = split(mix(*map(join, zip(*reached, strict=True)), **weights))
    return [call(functools.partial(given, x)) for call, x in zip(calls, mixed, strict=True)]
