"""Blocks that are attention or a head with its loss, or that differ from one in a single detail."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.generated.builder import wide
from tests.generated.layers import constrained, dense

FIRST_SEED = 200_000


def _ids(x, count):
    rows, length = (lax.broadcasted_iota(jnp.int32, x.shape[:2], i) for i in range(2))
    return (rows + length // 2 + (rows * length) % 3) % count


def _condition(b):
    """A function of the queries' positions, the keys' and each token's number."""
    shift, size = b.random.choice([0, 0, 0, 1, -1]), b.random.choice([1, 2, 3])
    forms = {
        "causal": lambda i, j, _: i + shift >= j,
        "table": lambda i, *_: np.tril(np.ones((len(i),) * 2, bool), shift),
        "future": lambda i, j, _: j - i >= shift,
        "window": lambda i, j, _: j > i - size,
        "band": lambda i, j, _: abs(i - j + shift) < size,
        "blocks": lambda i, j, _: i // size == j // size,
        "prefix": lambda i, j, _: (i >= j) | (j < size),
        "documents": lambda i, j, ids: ids[:, None, :, None] == ids[:, None, None],
        "other_documents": lambda i, j, ids: ids[:, None, :, None] != ids[:, None, None],
        "shifted_documents": lambda i, j, ids: ids[:, None, :, None] == ids[:, None, None, ::-1],
        "keys": lambda i, j, ids: ids[:, None, None] > 0,
        "queries": lambda i, j, ids: ~(ids == 1)[:, None, :, None],
    }
    return forms[b.pick("condition", ["causal"] * 3 + ["documents", "keys", *forms])]


def attention(b):
    dim, kv_heads = b.pick("dim", [1, 2, b.length]), b.pick("kv_heads", [1, 2, 4])
    names = [b.weight(b.width, heads, dim, scale=0.5) for heads in (4, kv_heads, kv_heads)]
    out, conditions = (
        b.weight(4 * dim, b.width),
        [_condition(b) for _ in range(b.random.randrange(3))],
    )
    copy = b.pick("copies", ["repeat", "tile"])
    how = b.pick("masking", ["where", "where", "inverted", "added", "each", "mild"])
    axis, order = (
        b.pick("axis", [-1] * 6 + [-2, 1]),
        b.pick("order", ["rhlm"] * 3 + ["hrml", "lmrh"]),
    )
    cap, detail = b.pick("cap", [0, 0, 2]), b.pick("detail", [None] * 6 + ["bias", "read", "swap"])

    def run(p, x):
        q, k, v = (jnp.einsum("rlw,whd->rlhd", x, wide(p[name])) for name in names)
        k, v = (
            jnp.repeat(k, 4 // kv_heads, 2),
            getattr(jnp, copy)(
                v, *((4 // kv_heads, 2) if copy == "repeat" else ((1, 1, 4 // kv_heads, 1),))
            ),
        )
        scores = jnp.einsum(f"{order}->rhlm", jnp.einsum(f"rlhd,rmhd->{order}", q / 2, k))
        scores = cap * jnp.tanh(scores) if cap else scores
        i, j = jnp.arange(x.shape[1])[:, None], jnp.arange(x.shape[1])
        masks = [condition(i, j, _ids(x, 3)) for condition in conditions]
        for mask in masks if how == "each" or len(masks) < 2 else [masks[0] & masks[1]]:
            if how == "added":
                scores += (1.0 - mask) * -1e35
            elif how == "inverted":
                scores = jnp.where(~mask, -1e9, scores)
            else:
                scores = jnp.where(mask, scores, -3.0 if how == "mild" else -1e9)
        weights = jax.nn.softmax(scores + (i - j) / 4 if detail == "bias" else scores, axis)
        y = jnp.einsum("rhml,rmhd->rlhd" if detail == "swap" else "rhlm,rmhd->rlhd", weights, v)
        y = y.reshape(*x.shape[:2], -1) @ wide(p[out])
        return x + y + (jnp.mean(weights**2) if detail == "read" else 0)

    return run


def head(b):
    count, is_tied = b.width + b.pick("spare", [0, 4]), b.flag("tied")
    name, bias = b.weight(*(count, b.width)[:: 1 if is_tied else -1]), b.weight(count)
    has_bias, is_shifted, is_flat = map(b.flag, ("bias", "shifted", "flat"))
    scale = b.pick("scale", [1, 1, 0.5])
    forms = {
        "integers": lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y % count),
        "one_hot": lambda x, y: optax.softmax_cross_entropy(x, jax.nn.one_hot(y, count)),
        "picked": lambda x, y: jax.nn.logsumexp(x, -1) - (x * jax.nn.one_hot(y, count)).sum(-1),
        "clipped": lambda x, y: jnp.take_along_axis(
            jax.nn.log_softmax(x), y[..., None], -1, "clip"
        )[..., 0],
        "z_loss": lambda x, y: (
            (x * jax.nn.one_hot(y, count)).sum(-1) + jax.nn.logsumexp(x, -1) ** 2 / 8
        ),
        "smoothed": lambda x, y: optax.softmax_cross_entropy(
            x, jax.nn.one_hot(y, count) * 0.9 + 0.01
        ),
        "other_axis": lambda x, y: (jax.nn.log_softmax(x, -2) * jax.nn.one_hot(y, count)).sum(-1),
        "with_largest": lambda x, y: (
            optax.softmax_cross_entropy(x, jax.nn.one_hot(y, count)) + x.max(-1)
        ),
    }
    form, total = forms[b.pick("loss", list(forms))], b.pick("total", ["mean", "masked", "squares"])
    b.traits.add("coupled")

    def run(p, x):
        logits = x @ (wide(p[name]).T if is_tied else wide(p[name]))
        logits, labels = (
            scale * (logits + wide(p[bias]) if has_bias else logits),
            _ids(x, count + 2),
        )
        if is_shifted and x.shape[1] > 1:
            logits, labels = logits[:, :-1], labels[:, 1:]
        if is_flat:
            logits, labels = logits.reshape(-1, count), labels.ravel()
        losses = form(logits, labels)
        losses = {"mean": losses, "masked": jnp.where(labels > 1, losses, 0), "squares": losses**2}
        return x * jnp.cos(losses[total].mean() / 8)

    return run


RECOGNIZABLE = [attention] * 4 + [head] * 3 + [dense, constrained]
