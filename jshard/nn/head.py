"""A language model's head and its cross-entropy, in chunks, so the logits never exist whole."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jshard.nn.head_chunks import (
    Chunk,
    HeadLoss,
    each_loss,
    in_chunks,
    targets_first,
    total_loss,
    total_scores,
)
from jshard.utils.current_mesh import on_auto_axes
from jshard.utils.errors import ShardingError, require_count, require_positive


@on_auto_axes
def cross_entropy(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    tied: bool = False,
    vocabulary: int | None = None,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    logits_dtype: DTypeLike | None = None,
    sparse: bool = False,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ head` with `targets`, in float32 or wider.

    The logits are made a few positions at a time, and stay split by vocabulary if `head` is.

    Args:
      x: the last hidden states, `[batch, seq, width]` or `[seq, width]`.
      head: `[width, vocabulary]`.
      targets: an integer for each position. One outside the vocabulary gives NaN, unless its
        weight is 0.
      weights: what each position's loss is multiplied by, such as a mask. By default, 1.
      reduction: "sum" adds the weighted losses, "mean" divides that by the sum of the weights, and
        "none" returns them all, at the cost of making the logits again in the backward pass.
      tied: whether `head` is an embedding table, `[vocabulary, width]`.
      vocabulary: how many of the logits are real, if `head` is padded.
      soft_cap: each logit becomes `soft_cap * tanh(logit / soft_cap)`, as in Gemma 2.
      z_loss: each position's loss gains this times the square of its logits' log-sum-exp, which
        keeps the logits small, as in PaLM.
      logits_dtype: what the matmul's result is rounded to. By default, its operands' type.
      sparse: whether many weights are 0, as a chat's prompts' are. Under a plan, the head then runs
        on little but the other positions. With "none", the weights then have no gradient.
    """
    x, head, targets = (jnp.asarray(array) for array in (x, head, targets))
    weights = jnp.ones(targets.shape) if weights is None else jnp.asarray(weights)
    vocabulary = _check_shapes(x, head, targets, weights, tied, vocabulary)
    if reduction not in ("mean", "sum", "none"):
        raise ShardingError(f"reduction={reduction!r} is not one of mean, sum and none.")
    soft_cap = None if soft_cap is None else require_positive("soft_cap", soft_cap)
    loss = HeadLoss(vocabulary, soft_cap, read_z_loss("z_loss", z_loss))
    weights = weights.astype(jnp.promote_types(weights.dtype, jnp.float32))
    whole = Chunk(x, targets.astype(jnp.int32), weights)
    whole = whole if x.ndim == 3 else jax.tree.map(lambda array: array[None], whole)
    order = targets_first(whole, head.shape[not tied]) if sparse else None
    form, head, chunks = in_chunks(whole, head, loss, tied, logits_dtype, order)
    if reduction == "none" and order:
        losses = order.joined(each_loss(form, head, chunks), targets.shape)
        return losses * jax.lax.stop_gradient(weights)
    if reduction == "none":
        losses = jnp.moveaxis(each_loss(form, head, chunks), 0, 2 if form.is_strided else 1)
        losses = jax.lax.collapse(losses, 1)[:, : targets.shape[-1]]
        return losses.reshape(targets.shape) * weights
    total, count = total_loss(form, head, chunks)[0], weights.sum()
    return total if reduction == "sum" else total / jnp.where(count == 0, 1, count)


def _check_shapes(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    tied: bool,
    vocabulary: int | None,
) -> int:
    """The vocabulary's size, once the arrays are known to agree."""
    if vocabulary is not None:
        require_count("vocabulary", vocabulary)
    if x.ndim not in (2, 3) or 0 in (*x.shape, *head.shape):
        fix = "x must be [batch, seq, width] or [seq, width], and nothing may be empty."
    elif head.ndim != 2 or head.shape[bool(tied)] != x.shape[-1]:
        fix = "head must be [width, vocabulary], or [vocabulary, width] with tied=True."
    elif not targets.shape == weights.shape == x.shape[:-1]:
        fix = f"targets, and weights {weights.shape}, must have the shape {x.shape[:-1]}."
    elif not jnp.issubdtype(targets.dtype, jnp.integer):
        fix = f"targets must be integers, and not {targets.dtype}."
    elif vocabulary is not None and vocabulary > head.shape[not tied]:
        fix = f"vocabulary={vocabulary} is more than the head's {head.shape[not tied]} logits."
    else:
        return int(vocabulary or head.shape[not tied])
    raise ShardingError(
        f"cross_entropy got x {x.shape}, head {head.shape} and targets {targets.shape}. {fix}"
    )


def read_z_loss(name: str, weight: float | None) -> float:
    is_off = weight is None or (not isinstance(weight, jax.core.Tracer) and weight == 0)
    return 0.0 if is_off else require_positive(name, weight)


def head_loss(
    whole: Chunk, head: jax.Array, loss: HeadLoss, tied: bool, sparse: bool
) -> tuple[jax.Array, jax.Array]:
    """The weighted sum of the losses, and the z-loss's part in it, of arrays known to agree."""
    order = targets_first(whole, head.shape[not tied]) if sparse else None
    return total_loss(*in_chunks(whole, head, loss, tied, order=order))


def head_scores(
    whole: Chunk, head: jax.Array, loss: HeadLoss, tied: bool, sparse: bool
) -> tuple[jax.Array, jax.Array]:
    """As `head_loss`, but with the weight of the right guesses second, and with no gradient."""
    order = targets_first(whole, head.shape[not tied]) if sparse else None
    return total_scores(*in_chunks(whole, head, loss, tied, order=order))
