"""Experts that are written with a sort and `ragged_dot`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.lax import ragged_dot

import jshard
from tests.helpers import assert_matches_plain_run, random
from tests.recognition.common import compared, said

EXPERTS, TOP_K, WIDTH = 4, 2, 6
SHAPES = {"router": (WIDTH, EXPERTS), "up": (EXPERTS, WIDTH, 8), "down": (EXPERTS, 4, WIDTH)}
PARAMS = {name: random(*shape, scale=0.5) for name, shape in SHAPES.items()}
X = random(2, 5, WIDTH)


def gated(x, params, sizes):
    gate, up = jnp.split(ragged_dot(x, params["up"], sizes), 2, 1)
    return ragged_dot(jax.nn.silu(gate) * up, params["down"], sizes)


def ungated(x, params, sizes):
    hidden = jax.nn.gelu(ragged_dot(x, params["up"][..., :4], sizes))
    return ragged_dot(hidden, params["down"], sizes)


def gathered(y, weights, order):
    return (y[jnp.argsort(order)].reshape(-1, TOP_K, WIDTH) * weights[..., None]).sum(1)


def contracted(y, weights, order):
    y = jnp.zeros_like(y).at[order].set(y)
    return jnp.einsum("bsk,bskd->bsd", weights.reshape(2, 5, TOP_K), y.reshape(2, 5, TOP_K, WIDTH))


def scattered(y, weights, order):
    return jnp.zeros((10, WIDTH)).at[order // TOP_K].add(y * weights.ravel()[order][:, None])


def counted(choices):
    return jnp.bincount(choices.ravel(), length=EXPERTS)


def mixture(back=gathered, mlp=gated, count=counted, take=lambda x, order: x[order // TOP_K]):
    def fn(params, x):
        x = x.reshape(-1, WIDTH)
        weights, choices = jax.lax.top_k(jax.nn.softmax(x @ params["router"]), TOP_K)
        order = jnp.argsort(choices.ravel())
        return back(mlp(take(x, order), params, count(choices)), weights, order)

    return fn


@pytest.mark.parametrize(
    "fn",
    [
        mixture(),
        mixture(scattered, ungated, lambda x: jax.nn.one_hot(x, EXPERTS, dtype=int).sum((0, 1))),
        mixture(contracted, take=lambda x, order: jnp.take(jnp.repeat(x, TOP_K, 0), order, 0)),
    ],
)
def test_they_are_recognized_and_give_the_same(fn):
    assert "run as jshard.nn.routed_experts" in compared(fn, PARAMS, X)


def normed(x, params, sizes):
    hidden = jax.nn.standardize(ragged_dot(x, params["up"][..., :4], sizes))
    return ragged_dot(hidden, params["down"], sizes)


@pytest.mark.parametrize(
    "fn",
    [
        mixture(lambda y, weights, order: y[order].reshape(-1, TOP_K, WIDTH).sum(1)),
        mixture(lambda y, weights, order: y[jnp.argsort(order)].reshape(TOP_K, -1, WIDTH).sum(0)),
        mixture(lambda y, w, order: jnp.ones((10, WIDTH)).at[order // TOP_K].add(y)),
        mixture(lambda y, w, order: jnp.zeros((10, WIDTH)).at[order // TOP_K].set(y)),
        mixture(lambda y, w, order: gathered(y * w.reshape(-1, 1), w, order)),
        mixture(take=lambda x, order: x[order % 10]),
        mixture(count=lambda choices: jnp.minimum(counted(choices), 4)),
        mixture(count=lambda choices: counted(3 - choices)),
        mixture(mlp=normed),
    ],
)
def test_a_look_alike_stays_as_written(fn):
    notes = said(fn, PARAMS, X)
    assert "What looks like experts" in notes
    assert "run as" not in notes


def scanned_loss(params, x):
    def layer(x, own):
        return x + mixture()(own, x).reshape(x.shape), None

    return jax.lax.scan(layer, x, params)[0].var()


def test_a_plain_scan_of_them_is_split_over_the_expert_axis():
    params = {name: random(2, *shape, scale=0.5) for name, shape in SHAPES.items()}
    rules = dict.fromkeys(["up", "down"], jax.P(None, "expert", None, None))
    plan = jshard.make_plan(params, jshard.make_mesh(expert=2, devices=jax.devices()[:2]), rules)
    assert plan.placements[0].used == rules["down"]
    assert_matches_plain_run(scanned_loss, params, optax.sgd(0.1), [X], plan)
