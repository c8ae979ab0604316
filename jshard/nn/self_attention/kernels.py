"""Attention on one device: cuDNN's kernel, the plain mathematics, and a stand-in to compile."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.hardware.capabilities import lacks_bfloat16
from jshard.hardware.compile_only import attention_stand_in, stand_in_mask
from jshard.nn.logits import capped

Documents = tuple[jax.Array, jax.Array]  # the queries' and the keys', each `[batch, seq]`
KEY_TILE = 128  # cuDNN's own


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Which keys a query sees by their positions, and what its scores are multiplied by."""

    causal: bool
    window: int | None
    scale: float | None
    may_see_nothing: bool = False  # whether the documents can leave a query with no key
    soft_cap: float | None = None


def suits_flash(q: jax.Array, v: jax.Array, scoring: Scoring) -> bool:
    is_half = q.dtype in (jnp.bfloat16, jnp.float16)
    return is_half and not (q.shape[-1] % 8 or v.shape[-1] % 8 or scoring.soft_cap)


def attention_weights(
    scores: jax.Array, is_seen: jax.Array, soft_cap: float | None, sinks: jax.Array | None
) -> jax.Array:
    """The softmax over keys, the last dimension. A sink takes a share, and has no value."""
    scores = jnp.where(is_seen, capped(scores, soft_cap), -jnp.inf)
    if sinks is None:
        return jax.nn.softmax(scores)
    return jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, -1, keepdims=True), sinks))


def whole_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sinks: jax.Array | None,
    documents: Documents | None,
    scoring: Scoring,
) -> jax.Array:
    """With all of its scores at once, for what JAX's own function does not take."""
    wide, groups = jnp.promote_types(q.dtype, jnp.float32), k.shape[2]
    is_seen = visible(q.shape[1], k.shape[1], documents, scoring)
    is_seen = jnp.ones((1, 1, 1), bool) if is_seen is None else is_seen
    if scoring.may_see_nothing:  # Its result is dropped, but must be finite.
        is_seen |= ~is_seen.any(-1, keepdims=True)
    grouped = q.reshape(*q.shape[:2], groups, -1, q.shape[3]).astype(wide)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k.astype(wide))
    scores *= q.shape[3] ** -0.5 if scoring.scale is None else scoring.scale
    sinks = None if sinks is None else sinks.reshape(len(q), groups, -1, 1, 1)
    weights = attention_weights(scores, is_seen[:, None, None], scoring.soft_cap, sinks)
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights, v.astype(wide))
    return checkpoint_name(jax.lax.collapse(out, 2, 4).astype(q.dtype), "jshard.attention")


def flash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: Documents | None, scoring: Scoring
) -> jax.Array:
    length, keys = q.shape[1], k.shape[1]
    mask, options = _mask_and_options(q, k, documents, scoring)
    # JAX differentiates the kernel only at even lengths.
    spare_queries, spare_keys = length % 2, keys % 2
    # Before cuDNN 9.26, a mask and half a tile of keys gave NaN (NVIDIA/cudnn-frontend#628).
    if mask is not None and (keys + spare_keys) % KEY_TILE == KEY_TILE // 2:
        spare_keys = -keys % KEY_TILE
        spare_queries = spare_keys if options["is_causal"] else spare_queries
    if spare_queries or spare_keys:
        q, k, v = _padded(q, 1, spare_queries), _padded(k, 1, spare_keys), _padded(v, 1, spare_keys)
        if mask is not None:
            mask = _padded(_padded(mask, 3, spare_keys, False), 2, spare_queries, True)
        elif spare_keys and not options["is_causal"]:
            options["key_value_seq_lengths"] = jnp.full(len(k), keys, jnp.int32)
    out = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn", **options)
    return out[:, :length] if out.shape[1] > length else out


def plain_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: Documents | None,
    scoring: Scoring,
    device: Any,
) -> jax.Array:
    # JAX names the matmul's algorithm, and XLA refuses one that the device lacks.
    is_gpu = device is not None and device.platform == "gpu"
    lacks_dtype = not is_gpu if q.dtype == jnp.float16 else lacks_bfloat16(device)
    dtype = jnp.promote_types(q.dtype, jnp.float32) if lacks_dtype else q.dtype
    wide_q, k, v = (x.astype(dtype) for x in (q, k, v))
    mask, options = _mask_and_options(q, k, documents, scoring)
    out = jax.nn.dot_product_attention(wide_q, k, v, mask=mask, **options)
    return checkpoint_name(out.astype(q.dtype), "jshard.attention")


def stand_in(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: Documents | None, scoring: Scoring
) -> jax.Array:
    mask, options = _mask_and_options(q, k, documents, scoring)
    with stand_in_mask(options["is_causal"], scoring.window if options["is_causal"] else None):
        return attention_stand_in(q, k, v, mask)


def visible(
    queries: int, keys: int, documents: Documents | None, scoring: Scoring
) -> jax.Array | None:
    """`[batch or 1, queries, keys]`, or None if all are. The last query is at the last key."""
    conditions = []
    if documents is not None:
        conditions.append(documents[0][:, :, None] == documents[1][:, None, :])
    if scoring.causal or scoring.window:
        age = jnp.arange(keys - queries, keys)[None, :, None] - jnp.arange(keys)
        conditions += [age >= 0] if scoring.causal else []
        conditions += [abs(age) < scoring.window] if scoring.window else []
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def needs_mask(queries: int, keys: int, documents: Documents | None, scoring: Scoring) -> bool:
    """Whether one call of cuDNN's kernel would."""
    is_own = queries == keys if scoring.causal else not scoring.window
    return documents is not None or not is_own


def _mask_and_options(
    q: jax.Array, k: jax.Array, documents: Documents | None, scoring: Scoring
) -> tuple[jax.Array | None, dict[str, Any]]:
    """The kernel's own options skip whole blocks, but know only causal attention of one length."""
    queries, keys = q.shape[1], k.shape[1]
    options: dict[str, Any] = {"scale": scoring.scale, "is_causal": False}
    if scoring.causal and queries == keys and not scoring.may_see_nothing:
        reach = (scoring.window - 1, 0) if scoring.window else None
        options.update(is_causal=True, local_window_size=reach)
        scoring = Scoring(False, None, scoring.scale)
    mask = visible(queries, keys, documents, scoring)
    if mask is not None and scoring.may_see_nothing:  # Its result is dropped, but must be finite.
        mask |= ~mask.any(-1, keepdims=True)
    return None if mask is None else mask[:, None], options


def _padded(x: jax.Array, dim: int, spare: int, value: Any = 0) -> jax.Array:
    widths = [(0, spare if i == dim else 0) for i in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=value)
