"""Attention as people write it is recognized, and what only looks like it is left alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jshard
from tests.helpers import random
from tests.recognition.common import compared, said

ROWS, SEQ, HEADS, DIM = 2, 6, 4, 8
PARAMS = {"q": random(5, HEADS, DIM, scale=0.4), "kv": random(2, 5, 2, DIM, scale=0.4)}
BATCH = {
    "x": random(ROWS, SEQ, 5),
    "ids": np.array([[0, 1, 1, 0, 2, 2], [3, 3, 3, 3, 0, 0]]),  # 0 is also padding
}
LOWEST = float(jnp.finfo("float32").min)
CAUSAL = np.tril(np.ones((SEQ, SEQ), bool))


def model(attend):
    def fn(params, batch):
        q = jnp.einsum("bsd,dhe->bshe", batch["x"], params["q"])
        return attend(q, *jnp.einsum("bsd,ndhe->nbshe", batch["x"], params["kv"]), batch["ids"])

    return fn


def repeated(x):
    return jnp.repeat(x, 2, 2)


def by_hand(change, softmax=jax.nn.softmax):
    def attend(q, k, v, ids):
        q, k, v = (x.swapaxes(1, 2) for x in (q, repeated(k), repeated(v)))
        return softmax(change(q @ k.swapaxes(2, 3) / jnp.sqrt(DIM), ids)) @ v

    return attend


def ages():
    return jnp.arange(SEQ)[:, None] - jnp.arange(SEQ)


def keys_kept(ids):
    return (ids != 0)[:, None, None]


def grouped(q, k, v, _):
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(ROWS, SEQ, 2, 2, DIM) * 0.3, k)
    scores = 2 * jnp.tanh(scores / 2) + jnp.triu(jnp.full((SEQ, SEQ), -jnp.inf), 1)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return jnp.einsum("bkgts,bskd->btkgd", weights / weights.sum(-1, keepdims=True), v[..., :3])


def joined(q, k, v, _):
    tiled = (jnp.broadcast_to(x[:, :, None], (ROWS, SEQ, 2, 2, DIM)) for x in (k, v))
    q, k, v = (x.reshape(q.shape).swapaxes(1, 2).reshape(-1, SEQ, DIM) for x in (q, *tiled))
    table = np.tril(np.ones((9, 9)))
    return jax.nn.softmax(jnp.where(table[2:6, :SEQ] == 0, -1e4, q[:, 2:] @ k.mT)) @ v


def in_linen(q, k, v, ids):
    masks = linen.make_causal_mask(ids), linen.make_attention_mask(ids, ids, jnp.equal)
    return linen.dot_product_attention(
        q, repeated(k), repeated(v), mask=linen.combine_masks(*masks)
    )


def in_nnx(q, k, v, ids):
    mask = nnx.make_attention_mask(ids > 0, ids > 0)
    return nnx.dot_product_attention(q, repeated(k), repeated(v), mask=mask)


def in_equinox(q, k, v, _):
    def one_head(q, k, v):
        return eqx.nn._attention.dot_product_attention(
            q, k, v, jnp.tril(jnp.ones((SEQ, SEQ), bool))
        )

    return jax.vmap(jax.vmap(one_head, 1, 1))(q, repeated(k), repeated(v))


def in_a_scan(q, k, v, ids):
    mask = CAUSAL & (ids[:, None, :, None] == ids[:, None, None])

    @jax.checkpoint
    def step(q, _):
        return jax.nn.dot_product_attention(q, k, v, mask=mask), None

    return jax.lax.scan(step, q, length=2)[0]


RECOGNIZED = {
    "jax": lambda *x: jax.nn.dot_product_attention(
        *x[:3], is_causal=True, local_window_size=(2, 0)
    ),
    "both ways": by_hand(lambda s, _: jnp.where(abs(ages()) < 3, s, -1e9)),
    "cross": lambda q, k, v, _: jax.nn.dot_product_attention(q, k[:, :4], v[:, :4]),
    "all heads kept": by_hand(
        lambda s, _: s,
        lambda s: jnp.einsum("...hqk,h->...hqk", jax.nn.softmax(s), jnp.ones((2, 4))[1]),
    ),
    "padding": by_hand(lambda s, ids: jnp.where(CAUSAL & keys_kept(ids), s, -1e9)),
    "added padding": by_hand(lambda s, ids: s + jnp.where(CAUSAL & keys_kept(ids), 0, LOWEST)),
    **{f.__name__: f for f in (grouped, joined, in_linen, in_nnx, in_equinox, in_a_scan)},
}


@pytest.mark.parametrize("case", RECOGNIZED)
def test_it_is_recognized_and_gives_the_same(case):
    notes = compared(model(RECOGNIZED[case]), PARAMS, BATCH)
    assert "runs as jshard.nn.attention" in notes
    assert "recognition/test_attention.py:" in notes
    assert "stays" not in notes


def own_gradient(scores):
    softmax = jax.custom_jvp(lambda x: jax.nn.softmax(x))
    softmax.defjvps(lambda tangent, *_: tangent)
    return softmax(scores)


def dropped(scores):
    return jax.nn.softmax(scores) * jax.random.bernoulli(jax.random.key(0), 0.5, scores.shape)


def with_entropy(q, k, v, _):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, repeated(k)))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, repeated(v)), (weights * jnp.log(weights)).sum()


def own_values(q, k, v, _):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, repeated(k)))
    return jnp.einsum("bhqk,bqkhd->bqhd", weights, q[:, :, None] * repeated(v)[:, None])


def unchanged(scores, _):
    return scores


NEARLY_CAUSAL = CAUSAL.copy()
NEARLY_CAUSAL[3, 1] = False
LOOK_ALIKES = [
    (by_hand(unchanged, lambda s: jax.nn.softmax(s, -2)), "another dimension"),
    (by_hand(unchanged, lambda s: jax.nn.softmax(s, 1)), "another dimension"),
    (by_hand(lambda s, _: jnp.where(NEARLY_CAUSAL, s, -1e9)), "its mask cannot be shown"),
    (by_hand(lambda s, _: jnp.where(ages() > 0, s, -1e9)), "its mask cannot be shown"),
    (by_hand(lambda s, _: jnp.where(ages() >= -1, s, -1e9)), "its mask cannot be shown"),
    (by_hand(lambda s, _: jnp.where(ages() >= 0, -1e9, s)), "its mask cannot be shown"),
    (by_hand(lambda s, ids: jnp.where(CAUSAL | keys_kept(ids), s, -1e9)), "mask cannot be shown"),
    (by_hand(lambda s, _: jnp.where(ages() >= np.arange(4)[:, None, None], s, -1e9)), "its mask"),
    (by_hand(lambda s, _: jnp.where(CAUSAL, s, -20.0)), "above -10,000"),
    (by_hand(lambda s, _: jnp.where(CAUSAL, s, -1e4) / 1000), "above -10,000"),
    (by_hand(lambda s, _: jnp.tanh(jnp.where(CAUSAL, s, -1e9))), "is changed"),
    (by_hand(lambda s, _: s - 0.5 * abs(ages())), "other than a mask"),
    (by_hand(lambda s, ids: s - 1e9 * ids[:, None, None]), "other than a mask"),
    (by_hand(lambda s, ids: s + jnp.where(keys_kept(ids), 0, -1e4)), "may see no key"),
    (by_hand(unchanged, dropped), "as dropout does"),
    (by_hand(unchanged, lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1, keepdims=True))), "stays"),
    (by_hand(unchanged, lambda s: jnp.exp(s) / jnp.exp(s).sum(-1)[..., None, :]), "stays"),
    (by_hand(unchanged, lambda s: jax.lax.stop_gradient(jax.nn.softmax(s))), "stays"),
    (
        by_hand(unchanged, lambda s: jax.nn.softmax(s).astype("bfloat16").astype("float32")),
        "precision",
    ),
    (by_hand(unchanged, own_gradient), ""),
    (with_entropy, "something else reads"),
    (own_values, "cut or joined"),
]


@pytest.mark.parametrize(("attend", "reason"), LOOK_ALIKES)
def test_a_look_alike_stays_as_written_and_the_report_says_why(attend, reason):
    notes = said(model(attend), PARAMS, BATCH)
    assert reason in notes
    assert "runs as" not in notes


def test_a_long_mask_is_never_made():
    def attend(_, x):
        mask = jnp.tril(jnp.ones((x.shape[1],) * 2))
        return jax.nn.softmax(jnp.where(mask, x @ x.mT, -jnp.inf)) @ x

    assert "runs as" in said(attend, PARAMS, jax.ShapeDtypeStruct((2, 2**17, 8), "float32"))


def test_nothing_is_said_of_jshards_own_or_when_recognition_is_off():
    assert not said(model(lambda *x: jshard.nn.attention(*x[:3], causal=True)), PARAMS, BATCH)
    assert not said(model(in_linen), PARAMS, BATCH, recognize=False)
    plan = jshard.make_plan(PARAMS, mesh := jshard.make_mesh(), recognize=False)
    assert not jshard.plan_from_json(plan.to_json(), PARAMS, mesh).recognize
