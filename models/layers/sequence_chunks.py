"""All of a block but its attention treats each token alone, so it can take a sequence in chunks.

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

_BY_TOKEN: set[type] = {nnx.List, nnx.LayerNorm, nnx.RMSNorm}
_CHUNKS = 2
# The backward pass holds about six arrays as large as the MLP's hidden one.
HIDDEN_BYTES, _MOST_CHUNKS = 2**30, 8


def stretches_to_halve(layers: Any, x: jax.Array) -> int:
    """How many devices' stretches the sequence has, or 0 if chunks gain nothing or are unsafe."""
    scope = current_scope()
    if not scope or not scope.overlap or not scope.axes.tensor or scope.for_solver:
        return 0
    axes = scope.axes
    stretches = axes.size((*axes.sequence, *axes.tensor))
    if len(x) % (2 * axes.batch_shards) == 0 or x.shape[1] % (_CHUNKS * stretches):
        return 0
    return stretches if _are_by_token(layers) else 0


def by_token(kind: Kind) -> Kind:
    """Declares that a module treats each token alone, but for a call of `attend`."""
    _BY_TOKEN.add(kind)
    return kind


def _are_by_token(modules: Any) -> bool:
    """Any other may mix tokens, and so may a subclass."""
    return all(type(module) in _BY_TOKEN for _, module in nnx.iter_modules(modules))


def in_chunks(mlp: Any, x: jax.Array, hidden_width: int) -> jax.Array:
    """`mlp.at_once(x)`. Chunks cost no arithmetic where remat recomputes the MLP anyway."""
    scope = current_scope()
    if not scope or not scope.recomputes_mlps or x.ndim != 3:
        return mlp.at_once(x)
    axes = scope.axes
    stretches = axes.size((*axes.sequence, *axes.tensor))
    hidden = (
        math.prod(x.shape[:2]) * hidden_width * x.dtype.itemsize / axes.batch_shards / stretches
    )
    counts = [n for n in range(1, _MOST_CHUNKS + 1) if x.shape[1] % (n * stretches) == 0] or [1]
    count = next((n for n in counts if hidden / n <= HIDDEN_BYTES), counts[-1])
    if count == 1 or not _are_by_token(mlp):
        return mlp.at_once(x)
    results: list[jax.Array] = []
    for chunk in split(x, stretches, count=count):
        if results:
            results[-1], chunk = _one_after_another(results[-1], chunk)
        results.append(jax.checkpoint(type(mlp).at_once)(mlp, chunk))
    return join(results, stretches)


@jax.custom_vjp
def _one_after_another(result: jax.Array, chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In the backward pass, an earlier chunk's `result` waits for the gradient of the next."""
    return result, chunk


_one_after_another.defvjp(
    lambda *pair: (pair, None), lambda _, pair: jax.lax.optimization_barrier(pair)
)


def split(x: jax.Array, stretches: int, dim: int = 1, count: int = _CHUNKS) -> list[jax.Array]:
    """Each chunk has a part of every stretch, so nothing moves between devices."""
    dim %= x.ndim
    parts = x.reshape(*x.shape[:dim], stretches, count, -1, *x.shape[dim + 1 :])
    chunks = (jax.lax.index_in_dim(parts, i, dim + 1, keepdims=False) for i in range(count))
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
