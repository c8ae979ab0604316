"""The manual operations equal the plain ones, in value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from jshard import manual
from tests.helpers import assert_close, random, share

TOKENS = np.random.default_rng(0).integers(0, 21, (4, 8))
WEIGHTS = {
    "table": random(24, 6),
    "heads": random(6, 4, 2, scale=0.4),
    "gate": random(6, 8, scale=0.4),
    "out": random(4, 2, 6, scale=0.4),
    "down": random(8, 6, scale=0.4),
}


def plain_loss(w):
    x = w["table"][TOKENS]
    x = (
        jnp.einsum("btd,dhk,hke->bte", x, w["heads"], w["out"])
        + jnp.tanh(x @ w["gate"]) @ w["down"]
    )
    return optax.softmax_cross_entropy_with_integer_labels(x @ w["table"][:21].T, TOKENS).mean()


@pytest.mark.parametrize(
    ("sizes", "sequence_parallel"),
    [
        ({"data": 2, "model": 4}, False),
        ({"data": 2, "model": 4}, True),
        ({"data": 4, "model": 2}, True),
        ({"data": 2, "context": 2, "model": 2}, True),
        (None, True),
    ],
    ids=["plain", "sequence-parallel", "one example each", "with context", "one device"],
)
def test_a_small_model(sizes, sequence_parallel):
    mesh = sizes and jshard.make_mesh(**sizes)
    how = {"mesh": mesh, "sequence_parallel": sequence_parallel}

    def loss(w):
        x = manual.vocab_parallel_embed(w["table"], TOKENS, **how)
        heads, gate = manual.column_parallel(x, [w["heads"], w["gate"]], **how)
        x = manual.row_parallel(heads, w["out"], **how)
        x += manual.row_parallel(jnp.tanh(gate), w["down"], **how)
        logits = manual.column_parallel(x, w["table"].T, **how)
        return manual.vocab_parallel_cross_entropy(logits, TOKENS, vocabulary=21, mesh=mesh).mean()

    found, expected = (jax.jit(jax.value_and_grad(f))(WEIGHTS) for f in (loss, plain_loss))
    assert_close(found, expected)


def test_results_are_split_as_promised_and_rows_need_no_sequence():
    mesh, x = jshard.make_mesh(model=8), random(3, 8, 6)
    wide = manual.column_parallel(x, WEIGHTS["gate"], mesh=mesh)
    assert wide.addressable_shards[0].data.shape == (3, 8, 1)
    assert share(manual.row_parallel(wide, WEIGHTS["down"], mesh=mesh)) == 1
    split = manual.row_parallel(wide, WEIGHTS["down"], mesh=mesh, sequence_parallel=True)
    assert split.addressable_shards[0].data.shape == (3, 1, 6)
    flat = manual.column_parallel(x[:, 0], WEIGHTS["gate"], mesh=mesh)
    np.testing.assert_allclose(flat, x[:, 0] @ WEIGHTS["gate"], atol=1e-5)


def test_a_token_outside_the_table_gives_nan():
    embed = jax.jit(manual.vocab_parallel_embed, static_argnames="mesh")
    for mesh in (None, jshard.make_mesh(model=8)):
        found = embed(WEIGHTS["table"], np.array([[-1, 23, 24]]), mesh=mesh)
        assert np.isnan(found).all(-1).tolist() == [[True, False, True]]


@pytest.mark.parametrize(
    ("x", "kernel", "options", "message"),
    [
        ((2, 8, 6), (6, 12), {}, r"a kernel, of shape \(6, 12\), over model=8: 12 % 8 = 4"),
        ((2, 6, 6), (6, 8), {"sequence_parallel": True}, "the sequence.* 6 % 8 = 6"),
        ((8, 6), (6, 8), {"sequence_parallel": True}, r"needs \[batch, seq, width\]"),
        ((2, 8, 5), (6, 8), {}, r"must end in \(6,\)"),
    ],
)
def test_mistakes_are_named(x, kernel, options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        manual.column_parallel(
            random(*x), random(*kernel), mesh=jshard.make_mesh(model=8), **options
        )
