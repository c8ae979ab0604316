"""Linear attention within each chunk of tokens, as matmuls that need no state.

Arrays are `[..., token, width]`. A chunk takes a state `S` to `kept * S + keys.T @ written(S)`, and
gives the outputs `queries @ S + scores @ written(S)`. Every decay here is between an earlier token
and a later one, so none can overflow. See arXiv 2312.06635 and, for the delta rule, 2412.06464.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Chunks(NamedTuple):
    queries: jax.Array  # decayed from the chunk's start
    scores: jax.Array  # [..., token, token]
    keys: jax.Array  # decayed to its end
    kept: jax.Array  # [..., key width or 1, 1]
    values: jax.Array
    erased: jax.Array | None  # What a token writes is its value less this times the state.


def product(x: jax.Array, y: jax.Array, dtype: Any) -> jax.Array:
    """`x @ y` with operands in `dtype`, and a result in float32 or wider."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return jnp.matmul(x.astype(dtype), y.astype(dtype), preferred_element_type=wide)


def in_chunks(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array | None,
    is_start: jax.Array,
    dtype: Any,
) -> Chunks:
    """`log_decay`, `beta` and `is_start` have a last dimension too. A chunk is 2**n tokens."""
    total = jnp.cumsum(log_decay, -2)
    document = jnp.cumsum(is_start, -2, dtype=jnp.int32)  # 0 for the one that came in
    is_seen = jnp.tril(document == document.mT)
    from_start = jnp.where(document == 0, jnp.exp(total), 0)
    to_end = jnp.where(document == document[..., -1:, :], jnp.exp(total[..., -1:, :] - total), 0)
    scores = jnp.where(is_seen, _decayed_scores(q, k, total, dtype), 0)
    erased = None
    if beta is not None:
        overlaps = jnp.where(jnp.tril(is_seen, -1), _decayed_scores(k, k, total, dtype), 0)
        solved = _inverse(beta * overlaps) * beta.mT
        v, erased = (product(solved, x, dtype).astype(dtype) for x in (v, k * from_start))
    queries, scores, keys = (x.astype(dtype) for x in (q * from_start, scores, k * to_end))
    return Chunks(queries, scores, keys, from_start[..., -1:, :].mT, v.astype(dtype), erased)


def _decayed_scores(q: jax.Array, k: jax.Array, total: jax.Array, dtype: Any) -> jax.Array:
    """Each query's product with each key up to its own, decayed by what lies between them."""
    size = q.shape[-2]
    if total.shape[-1] == 1:
        return product(q, k.mT, dtype) * jnp.exp(jnp.tril(total - total.mT))
    # A decay for each channel goes into the operands, measured from a token between the two.
    scores = jnp.where(np.eye(size, dtype=bool), product(q, k.mT, dtype), 0)
    for level, pairs in enumerate(_halves(size)):
        blocks = total.reshape(*total.shape[:-2], -1, 2, 2**level, total.shape[-1])
        from_middle = (blocks - blocks[..., :1, -1:, :]) * np.array([-1, 1], np.float32)[
            :, None, None
        ]
        decay = jnp.exp(from_middle).reshape(total.shape)
        scores += jnp.where(pairs, product(q * decay, (k * decay).mT, dtype), 0)
    return scores


def _halves(size: int) -> np.ndarray:
    """For blocks of 2, 4, 8... tokens, the pairs of one in a second half and one in its first."""
    later, earlier = np.arange(size)[:, None], np.arange(size)
    levels = np.arange(size.bit_length() - 1)[:, None, None]
    return ((later ^ earlier) >> levels == 1) & (later > earlier)


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus `lower`, by blocks that double. A power series would lose all digits."""

    def join(inverse: jax.Array, pairs: jax.Array) -> tuple[jax.Array, None]:
        return inverse - inverse @ jnp.where(pairs, lower, 0) @ inverse, None

    first, *rest = _halves(lower.shape[-1])
    inverse = jnp.eye(lower.shape[-1], dtype=lower.dtype) - jnp.where(first, lower, 0)
    return jax.lax.scan(join, inverse, jnp.array(rest))[0]


@_inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
