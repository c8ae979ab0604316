"""A language model's head and its cross-entropy, in chunks, so the logits never exist whole."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.activations import constrain
from jshard.scope import current_scope

# Each chunk reads and writes the head's gradient, which a matmul of this many tokens hides.
_CHUNK_TOKENS = 4096
_CHUNK_LOGITS = 2**29
_FEWEST_CHUNKS = 4


class _Chunk(NamedTuple):
    x: jax.Array  # batch, seq, width
    targets: jax.Array  # batch, seq
    weights: jax.Array


def head_loss(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    *,
    vocabulary: int,
    is_table: bool,
) -> jax.Array:
    """The sum of `weights` times the cross-entropy of the logits `x @ head` with `targets`.

    `head` is `[width, padded]`, or `[padded, width]` if it `is_table`. Logits past `vocabulary` are
    padding, and a target out there gives NaN. Split logits are only reduced, and never gathered.
    """
    batch, length = targets.shape
    count = _chunk_count(batch, length, head.shape[not is_table])
    size = -(-length // count)

    def split(array: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, count * size - length), *[(0, 0)] * (array.ndim - 2)]
        return jnp.pad(array, padding).reshape(batch, count, size, *array.shape[2:]).swapaxes(0, 1)

    dtype = jnp.result_type(x, head)
    chunks = _Chunk(*map(split, (x.astype(dtype), targets, weights)))
    return _total("vd" if is_table else "dv", vocabulary, head.astype(dtype), chunks)


def _chunk_count(batch: int, length: int, logits: int) -> int:
    scope = current_scope()
    tokens = math.ceil(batch / (scope.axes.batch_shards if scope else 1)) * length
    needed = math.ceil(max(_FEWEST_CHUNKS, tokens / _CHUNK_TOKENS, tokens * logits / _CHUNK_LOGITS))
    even = (count for count in range(needed, 2 * needed) if length % count == 0)
    return min(length, next(even, needed))


def _softmax(dims: str, vocabulary: int, head: jax.Array, chunk: _Chunk) -> tuple[Any, Any]:
    """Each position's loss, and the gradient of their weighted sum by the logits."""
    logits = constrain(jnp.einsum(f"btd,{dims}->btv", chunk.x, head), "logits")
    ids = jnp.arange(logits.shape[-1])
    wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    if vocabulary < len(ids):
        wide += jnp.where(ids < vocabulary, 0, -jnp.inf)  # A mask would be kept at full size.
    is_target = ids == chunk.targets[..., None]
    largest = jax.lax.stop_gradient(wide.max(axis=-1))
    shifted = wide - largest[..., None]
    log_total = jnp.log(jnp.exp(shifted).sum(axis=-1))
    losses = log_total + (largest - jnp.where(is_target, wide, 0).sum(axis=-1))
    # A second exponential is cheaper than keeping the first, which XLA would do in float32.
    gradient = (jnp.exp(shifted - log_total[..., None]) - is_target) * chunk.weights[..., None]
    is_known = (chunk.targets >= 0) & (chunk.targets < vocabulary)
    return jnp.where(is_known, losses, jnp.nan), constrain(gradient.astype(logits.dtype), "logits")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _total(dims: str, vocabulary: int, head: jax.Array, chunks: _Chunk) -> jax.Array:
    losses = jax.lax.map(lambda chunk: _softmax(dims, vocabulary, head, chunk)[0], chunks)
    return (losses * chunks.weights).sum()


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _total_jvp(dims: str, vocabulary: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The total is a scalar, so its gradients can be taken at once, while a chunk's logits last."""
    (head, chunks), (head_tangent, chunk_tangents) = primals, tangents
    wide = jnp.promote_types(head.dtype, jnp.float32)

    def turn(by_head: jax.Array | None, chunk: _Chunk) -> tuple[jax.Array | None, Any]:
        losses, by_logits = _softmax(dims, vocabulary, head, chunk)
        if by_head is not None:
            by_head += jnp.einsum(
                f"btd,btv->{dims}", chunk.x, by_logits, preferred_element_type=wide
            )
        return by_head, (losses, jnp.einsum(f"btv,{dims}->btd", by_logits, head))

    start = None if _is_zero(head_tangent) else jnp.zeros(head.shape, wide)
    by_head, (losses, by_x) = jax.lax.scan(turn, start, chunks)
    total = (losses * chunks.weights).sum()
    pairs: Any = (by_head, head_tangent), (by_x, chunk_tangents.x), (losses, chunk_tangents.weights)
    terms = [jnp.sum(g.astype(wide) * t.astype(wide)) for g, t in pairs if not _is_zero(t)]
    return total, sum(terms, jnp.zeros_like(total))


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)
