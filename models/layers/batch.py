"""What the keys of a language model's batch mean, in jshard's spelling and in transformers'."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jshard.utils.errors import ShardingError, ShardingWarning

IGNORED_LABEL = -100
_OWN_KEYS = ("mask", "segments")
_TRANSFORMERS_KEYS = ("labels", "attention_mask", "position_ids")


class Rows(NamedTuple):
    """Arrays of `[batch, seq]`. A position's target is the token that follows it."""

    tokens: jax.Array
    targets: jax.Array
    weights: jax.Array
    documents: jax.Array | None  # where each token's document starts, or -1 for padding
    positions: jax.Array | None
    is_text: jax.Array | None = None  # false for padding, which a router must not count
    is_sparse: Any = False  # whether many tokens may be no targets


def as_tokens(tokens: Any, name: str = "Tokens") -> jax.Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ShardingError(
            f"{name} must be integers of shape [batch, seq], not {tokens.dtype} {tokens.shape}."
        )
    return tokens.astype(jnp.int32)


def read_batch(batch: Mapping[str, Any], *, every_token: bool = False) -> Rows:
    tokens, given = _known_keys(batch)
    weights = jnp.asarray(given.get("mask", jnp.ones(tokens.shape)), jnp.float32)
    targets, documents, positions = tokens, None, None
    if "labels" in given:
        targets = as_tokens(given["labels"], "labels")
        weights = jnp.where(targets == IGNORED_LABEL, 0, weights)
        targets = jnp.where(targets == IGNORED_LABEL, 0, targets)
    if "position_ids" in given:
        positions = as_tokens(given["position_ids"], "position_ids")

    if "segments" in given:
        is_start = given["segments"] != _previous(given["segments"])
        documents, weights = _starts(is_start), jnp.where(is_start, 0, weights)
    elif positions is not None and "attention_mask" not in given:  # Texts packed end to end.
        is_start = positions != _previous(positions) + 1
        documents = _starts(is_start)
        weights = weights if "labels" in given else jnp.where(is_start, 0, weights)

    # A document or a row with no target only fills the batch.
    is_text = _has_target(weights != 0, documents) if "mask" in given else None

    if "attention_mask" in given:
        is_real = given["attention_mask"] != 0
        if "labels" not in given:
            weights, targets = jnp.where(is_real, weights, 0), jnp.where(is_real, targets, 0)
        weights = _unless_after_padding(weights, is_real)
        documents = jnp.where(is_real, 0 if documents is None else documents, -1)
        tokens = jnp.where(is_real, tokens, 0)

    # The last token predicts nothing. Keep it if that leaves an even length, which shards.
    length = tokens.shape[1] if every_token else tokens.shape[1] // 2 * 2
    targets, weights = (jnp.pad(x[:, 1:], ((0, 0), (0, 1))) for x in (targets, weights))
    rows = Rows(tokens, targets, weights, documents, positions, is_text, None)
    rows = jax.tree.map(lambda x: x[:, :length], rows)
    return rows._replace(is_sparse="mask" in given or "labels" in given)


def _known_keys(batch: Mapping[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The tokens, and the other arrays that the loss reads, each of their shape."""
    if not isinstance(batch, Mapping) or not ("tokens" in batch or "input_ids" in batch):
        raise ShardingError(
            "The batch must be a dict with 'tokens' or 'input_ids', of shape [batch, seq]."
        )
    main = "tokens" if "tokens" in batch else "input_ids"
    tokens, given, unread = as_tokens(batch[main]), {}, []
    if tokens.shape[1] < 2:
        raise ShardingError(
            f"The batch has tokens {tokens.shape}. A row needs at least two tokens."
        )
    for name, value in batch.items():
        if name == main or value is None:
            continue
        array = jnp.asarray(value) if name in _OWN_KEYS + _TRANSFORMERS_KEYS else None
        if name == "position_ids" and array is not None and array.shape == (1, tokens.shape[1]):
            array = jnp.broadcast_to(array, tokens.shape)
        if array is not None and array.shape == tokens.shape:
            given[name] = array
        elif array is None or (main == "tokens" and name not in _OWN_KEYS):
            unread.append(repr(name))  # It may be the caller's own, as a class's `labels` are.
        else:
            raise ShardingError(
                f"The batch has tokens {tokens.shape} and {name} {array.shape}. Give each token "
                f"one: {name} needs the tokens' shape."
            )
    if unread:
        message = (
            f"The loss does not read the batch's {', '.join(unread)}. Beside {main!r} it reads "
            f"{', '.join(_OWN_KEYS + _TRANSFORMERS_KEYS)}, each of shape {tokens.shape}. Pass it "
            "only those."
        )
        if main == "input_ids":  # transformers might read them, and so give another loss.
            raise ShardingError(message)
        warnings.warn(message, ShardingWarning, stacklevel=4)
    return tokens, given


def _unless_after_padding(weights: jax.Array, is_real: jax.Array) -> jax.Array:
    """Padding predicts nothing.

    Given labels there, transformers would train it to predict more padding. That is refused, or
    made NaN where the values are not yet known.
    """
    is_wrong = (weights != 0) & ~is_real & ~_previous(is_real)
    is_wrong &= jnp.arange(weights.shape[1]) > 0
    if not isinstance(is_wrong, jax.core.Tracer) and is_wrong.any():
        raise ShardingError(
            f"The batch has labels where its attention_mask is 0. Set those to {IGNORED_LABEL}."
        )
    return jnp.where(is_wrong, jnp.nan, jnp.where(_previous(is_real), weights, 0))


def _has_target(is_target: jax.Array, starts: jax.Array | None) -> jax.Array:
    """For each token, whether its document has one."""
    if starts is None:
        return jnp.broadcast_to(is_target.any(1, keepdims=True), is_target.shape)
    before = jax.lax.cummax(jnp.where(is_target, starts, -1), axis=1)
    after = jax.lax.cummin(jnp.where(is_target, starts, starts.shape[1]), axis=1, reverse=True)
    return (before == starts) | (after == starts)


def _previous(x: jax.Array) -> jax.Array:
    return jnp.roll(x, 1, axis=1)


def _starts(is_start: jax.Array) -> jax.Array:
    """For each token, the position at which its document starts."""
    return jax.lax.cummax(jnp.where(is_start, jnp.arange(is_start.shape[1]), 0), axis=1)
