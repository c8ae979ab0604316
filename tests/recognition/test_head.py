"""A head and its cross-entropy as people write them, and what only looks like them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from tests.helpers import random
from tests.recognition.common import compared, said

ROWS, SEQ, WIDTH, VOCABULARY = 2, 6, 4, 11
PARAMS = {"table": random(VOCABULARY, WIDTH), "head": random(WIDTH, VOCABULARY), "b": random(11)}
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (ROWS, SEQ))
BATCH = {"tokens": TOKENS, "labels": np.where(TOKENS % 3, TOKENS[::-1], -100)}
with_integers = optax.softmax_cross_entropy_with_integer_labels


def model(loss, project=lambda x, params: x @ params["head"]):
    def fn(params, batch):
        return loss(project(params["table"][batch["tokens"]], params), *batch.values())

    return fn


def shifted(logits, labels, _):
    labels = labels[:, 1:]
    return (
        jnp.where(labels >= 0, with_integers(logits[:, :-1], labels), 0).sum() / (labels >= 0).sum()
    )


def flattened(logits, _, tokens):
    log_probs = jax.nn.log_softmax(logits.reshape(-1, VOCABULARY))
    return -log_probs[jnp.arange(ROWS * SEQ), tokens.ravel()].mean()


def one_hot(logits, labels, _):
    return -jnp.sum(jax.nn.one_hot(labels, VOCABULARY) * jax.nn.log_softmax(logits)) / SEQ


def with_z_loss(logits, labels, _):
    log_z = jax.nn.logsumexp(logits, -1)
    return (log_z - (jax.nn.one_hot(labels, VOCABULARY) * logits).sum(-1) + 0.01 * log_z**2).mean()


def by_example(logits, _, tokens):
    picked = jnp.take_along_axis(jnp.log(jax.nn.softmax(logits)), tokens[..., None], -1)
    return jax.nn.log_sigmoid(picked[0].sum() - picked[1].sum())


def each_alone(logits, _, tokens):
    return jax.vmap(jax.vmap(lambda x, y: -jax.nn.log_softmax(x)[y]))(logits, tokens).mean(1).sum()


def weighted(logits, labels, tokens):
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens, VOCABULARY))
    return (losses * (labels > 0)).mean()


def capped(x, params):
    return 3 * jnp.tanh((jnp.einsum("vd,bsd->bsv", params["table"], x) + params["b"]) / 2)


RECOGNIZED = {
    **{f.__name__: model(f) for f in (shifted, flattened, one_hot, with_z_loss, by_example)},
    "vmap": model(each_alone, lambda x, p: jax.vmap(jax.vmap(lambda x: p["table"] @ x))(x)),
    "tied, with a bias and a cap": model(weighted, capped),
}


@pytest.mark.parametrize("case", RECOGNIZED)
def test_it_is_recognized_and_gives_the_same(case):
    notes = compared(RECOGNIZED[case], PARAMS, BATCH)
    assert "run as jshard.nn.cross_entropy" in notes
    assert "stays" not in notes


def smoothed(logits, _, tokens):
    labels = optax.smooth_labels(jax.nn.one_hot(tokens, VOCABULARY), 0.1)
    return optax.softmax_cross_entropy(logits, labels).mean()


def other_rows(logits, _, tokens):
    log_probs = jax.nn.log_softmax(logits.reshape(-1, VOCABULARY))
    return log_probs[jnp.arange(ROWS * SEQ)[::-1], tokens.ravel()].mean()


LOOK_ALIKES = [
    (lambda x, _, y: (with_integers(x, y).mean(), x.argmax(-1)), "something else reads"),
    (lambda x, _, y: (with_integers(x, y).mean(), x.max()), "something else reads"),
    (lambda x, _, y: (jax.nn.one_hot(y, 11) * jax.nn.log_softmax(x, 1)).sum(), "stays"),
    (lambda x, _, y: (jax.nn.one_hot(y, 11) * jax.nn.log_softmax(x)).sum(1), "stays"),
    (lambda x, _, y: with_integers(x + jnp.arange(SEQ)[:, None] * jnp.arange(11), y), "changed"),
    (lambda x, _, y: with_integers(x[..., 1:], y), "cut or joined"),
    (smoothed, "is changed"),
    (other_rows, "is changed"),
]


@pytest.mark.parametrize(("loss", "reason"), LOOK_ALIKES)
def test_a_look_alike_stays_as_written_and_the_report_says_why(loss, reason):
    notes = said(model(loss), PARAMS, BATCH)
    assert reason in notes
    assert "run as" not in notes


@pytest.mark.parametrize("key", ["head:out", "@logits"])
def test_a_rule_for_flat_logits_keeps_its_meaning(key):
    def project(x, params):
        return jshard.constrain(x.reshape(-1, WIDTH) @ params["head"], "logits")

    fn, overrides = model(flattened, project), {key: jax.P("data", None)}
    assert "run as" in said(fn, PARAMS, BATCH)
    assert "a rule of the plan" in said(fn, PARAMS, BATCH, overrides=overrides)
