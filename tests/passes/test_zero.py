"""The rewrite of a traced loss: the same results, for any shape of program."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import (
    assert_matches_plain_run,
    dense_layer,
    mlp,
    mlp_loss,
    random,
    regression_batches,
    stack,
)

SGD = optax.sgd(0.1)
STACK = {**stack(mlp(depth=4)), "v": random(4, 32, 32, scale=0.2), "u": random(32, 32, scale=0.2)}


def scan(layers, x, **options):
    return jax.lax.scan(lambda x, layer: (dense_layer(layer, x), None), x, layers, **options)[0]


def four_matrices_a_layer(p, x):
    def block(x, w):
        for matrix in (w[0]["w"], w[1], w[0]["w"].T, w[1] * 2):
            x = jnp.tanh(x @ matrix)
        return x, x.mean(-1)

    x, means = jax.lax.scan(jax.checkpoint(block), x, (p["layers"], p["v"]))
    return x + means.T.mean(-1, keepdims=True)


@jax.custom_vjp
def doubled_gradient(w):
    return w


doubled_gradient.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))


@jax.custom_vjp
def quantized_gradient(w):
    return w


quantized_gradient.defvjp(lambda w: (w, None), lambda _, g: (g.astype("int8").astype(g.dtype),))


def test_a_gradient_is_summed_before_a_custom_rule_rounds_it():
    def loss_fn(w, x):
        return (x @ quantized_gradient(w)).sum()

    w, x = np.zeros((8, 8), np.float32), np.full((8, 8), 0.6, np.float32)
    plan = jshard.make_plan(w, jshard.make_mesh(data=8))
    state = assert_matches_plain_run(loss_fn, w, SGD, [x], plan)
    np.testing.assert_allclose(state.params, -0.4)


def layer(p, i):
    return jax.tree.map(lambda x: x[i], p["layers"])


PROGRAMS = {
    "reversed_scan": lambda p, x: scan(p["layers"], x, reverse=True, unroll=2),
    "two_scans_of_one_stack": lambda p, x: scan(p["layers"], scan(p["layers"], x)),
    "stack_used_before_its_scan": lambda p, x: scan(p["layers"], x @ p["layers"]["w"][2]),
    "stack_used_after_its_scan": lambda p, x: scan(p["layers"], x) @ p["layers"]["w"].mean(0),
    "scan_under_jit_and_remat": lambda p, x: jax.jit(jax.checkpoint(scan))(p["layers"], x),
    "remat_in_scan_with_outputs": four_matrices_a_layer,
    "nested_scans": lambda p, x: jax.lax.scan(
        lambda x, pair: (scan(pair, x), None),
        x,
        jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), p["layers"]),
    )[0],
    "recurrent": lambda p, x: jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ p["u"]), x),
    "recurrent_and_penalized": lambda p, x: jax.lax.fori_loop(
        0, 3, lambda _, x: jnp.tanh(x @ (0.5 * p["u"] + 0.1)) + p["u"].mean(), x @ p["u"]
    ),
    "indexed_in_a_loop": lambda p, x: jax.lax.fori_loop(
        0, 4, lambda i, x: dense_layer(layer(p, i), x), x
    ),
    "sliced_stack": lambda p, x: dense_layer(layer(p, 3), dense_layer(layer(p, 0), x)),
    "tied_and_penalized": lambda p, x: jnp.tanh(x @ p["u"]) @ p["u"].T + (p["u"] ** 2).mean(),
    "lookup": lambda p, x: (p["u"][(x > 0).sum(-1) % 32] + p["u"][:3].sum(0)) @ p["u"].T,
    "fused_weights": lambda p, x: (x @ jnp.concatenate([p["u"], p["v"][0]], axis=1))[:, 16:48],
    "rows_last": lambda p, x: jnp.tanh(p["u"] @ x.T).T,
    "convolution": lambda p, x: jax.lax.conv(x[..., None], p["u"][..., None], (1,), "SAME")[..., 0],
    "branches": lambda p, x: jax.lax.cond(x.size > 0, lambda: x @ p["u"], lambda: x),
    "custom_gradient": lambda p, x: jax.nn.relu(x @ doubled_gradient(p["u"])),
}


@pytest.mark.parametrize(("zero", "microbatches"), [(1, 2), (2, 1), (3, 1)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_program_gives_the_one_device_result(name, zero, microbatches):
    def loss_fn(params, batch):
        return jnp.mean((PROGRAMS[name](params, batch["x"]) - batch["y"]) ** 2)

    mesh = jshard.make_mesh(replica=2, data=2, model=2)
    rules = {"**/w": P(None, "model"), "u": P("model", None)}
    plan = jshard.make_plan(
        STACK, mesh, rules, zero=zero, microbatches=microbatches, stacked=["layers/**", "v"]
    )
    assert_matches_plain_run(loss_fn, STACK, SGD, regression_batches(2), plan)


@pytest.mark.parametrize("zero", [0, 3])
def test_a_loss_that_couples_its_rows_keeps_its_meaning(zero):
    def contrastive(params, batch):
        x = dense_layer(params["layers"][0], batch["x"])
        x = dense_layer(params["layers"][1], (x - x.mean(0)) / x.std(0))
        return -jnp.diagonal(jax.nn.log_softmax(x @ batch["y"].T)).mean()

    plan = jshard.make_plan(mlp(2), jshard.make_mesh(data=8), zero=zero)
    assert_matches_plain_run(contrastive, mlp(2), SGD, regression_batches(), plan)


@pytest.mark.parametrize(
    "spec",
    [P(("data", "model"), None), P("replica", "data"), P(None, ("data", "replica"))],
    ids=str,
)
def test_any_stored_layout(spec):
    mesh = jshard.make_mesh(replica=2, data=2, model=2)
    plan = jshard.make_plan(mlp(2), mesh, {}, {"**/w": spec})
    assert_matches_plain_run(mlp_loss, mlp(2), SGD, regression_batches(), plan)


@pytest.mark.parametrize(("zero", "scanned"), list(itertools.product([1, 3], [False, True])))
def test_results_are_equal_with_overlap_off(zero, scanned):
    params = stack(mlp(5)) if scanned else mlp(5)
    options = {"stacked": "**"} if scanned else {}
    plan = jshard.make_plan(params, jshard.make_mesh(data=8), zero=zero, overlap=False, **options)
    assert_matches_plain_run(mlp_loss, params, SGD, regression_batches(), plan)


def test_a_stack_that_nobody_declared_is_still_trained_correctly():
    params = stack(mlp(8))
    plan = jshard.make_plan(params, jshard.make_mesh(data=8))
    assert_matches_plain_run(mlp_loss, params, SGD, regression_batches(), plan)


def test_effects_in_the_loss_happen_once():
    calls = []

    def loss_fn(params, batch):
        jax.debug.callback(calls.append, batch["x"].sum())
        return mlp_loss(params, batch)

    plan, [batch] = jshard.make_plan(mlp(), jshard.make_mesh()), regression_batches(1)
    jax.jit(jshard.make_train_step(loss_fn, SGD, plan))(jshard.init_state(mlp(), SGD, plan), batch)
    jax.effects_barrier()
    np.testing.assert_allclose(calls, [batch["x"].sum()], rtol=1e-5)
