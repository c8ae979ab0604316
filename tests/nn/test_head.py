import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jshard.nn.head import head_loss
from tests.helpers import assert_close, random

VOCABULARY = 29


def case(length, is_table):
    targets = np.random.default_rng(0).integers(0, VOCABULARY, (3, length))
    head = random(8, 32)

    def chunked(x, head, weights):
        return head_loss(x, head, targets, weights, vocabulary=VOCABULARY, is_table=is_table)

    def whole(x, head, weights):
        logits = (x @ (head.T if is_table else head))[..., :VOCABULARY]
        return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()

    return chunked, whole, (random(3, length, 8), head.T if is_table else head, random(3, length))


@pytest.mark.parametrize(("length", "is_table"), [(1, False), (8, True), (11, False)])
def test_value_and_gradients_are_those_of_the_whole_logits(length, is_table):
    *losses, args = case(length, is_table)
    found, expected = (
        jax.jit(lambda *args, f=f: (f(*args), jax.value_and_grad(f, (0, 1, 2))(*args)))(*args)
        for f in losses
    )
    assert_close(found, expected, atol=2e-5)


def test_forward_mode_and_second_derivatives():
    *losses, args = case(8, False)
    found, expected = (
        jax.jit(lambda args, f=f: jax.jvp(jax.value_and_grad(f, (0, 1)), args, args))(args)
        for f in losses
    )
    assert_close(found, expected, atol=1e-4)


@pytest.mark.parametrize(("trained", "matmuls"), [((0, 1), 3), (0, 2)], ids=["trained", "frozen"])
def test_the_logits_are_made_once_and_never_whole(trained, matmuls):
    chunked, _, args = case(8, False)
    text = str(jax.make_jaxpr(jax.value_and_grad(chunked, trained))(*args))
    assert text.count("dot_general") == matmuls
    assert "[3,2,32]" in text
    assert "3,8,32]" not in text
    assert "4,3,2,32]" not in text


def test_logits_far_from_zero_stay_finite():
    x, head = jnp.ones((1, 4, 1)), jnp.array([[-500.0, -300.0, 0.0]])
    targets, weights = np.array([[0, 1, 1, 1]]), jnp.ones((1, 4))
    total, by_head = jax.value_and_grad(
        lambda head: head_loss(x, head, targets, weights, vocabulary=2, is_table=False)
    )(head)
    assert total == 200
    np.testing.assert_allclose(by_head, [[-1, 1, 0]])
