"""A model's own loop over layers gets remat, offloading and a pipeline."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from jshard.recognition.notes import read_recognized
from tests.helpers import (
    assert_close,
    assert_matches_plain_run,
    dense_layer,
    mlp,
    random,
    regression_batches,
    sharded_run,
    stack,
    token_batches,
)
from tests.recognition import llamas

SGD = optax.sgd(0.3)
TINY = llamas.Config(vocabulary=32, width=16, layers=2, heads=4, kv_heads=2, mlp_width=24)


def lowered(loss_fn, init, batch, mesh, **options):
    plan = jshard.make_plan(init, mesh, **options)
    step = jax.jit(jshard.make_train_step(loss_fn, SGD, plan))
    return step.lower(jshard.abstract_state(init, SGD, plan), jshard.shard_batch(batch, plan))


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("write", [llamas.in_linen, llamas.in_nnx])
def test_all_of_a_plain_llama_is_recognized(write, scan, remat):
    init, loss_fn = write(dataclasses.replace(TINY, scan=scan, remat=remat))
    mesh = jshard.make_mesh(devices=jax.devices()[:1])
    notes = read_recognized(lowered(loss_fn, init, token_batches(32)[0], mesh, remat="attention"))
    names = [note.rpartition(" as jshard.")[2] for note in notes]
    assert names == ["nn.attention.", "nn.cross_entropy.", "run_layers."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "changes", "sizes"),
    [
        (llamas.in_linen, {"remat": True}, {"stage": 2, "context": 2}),
        (llamas.in_nnx, {"scan": True, "dropout": 0.2}, {"stage": 2, "model": 2}),
    ],
)
def test_a_plain_llama_equals_itself_as_written_on_one_device(write, changes, sizes):
    init, loss_fn = write(dataclasses.replace(TINY, **changes))
    params, batches = jax.jit(init)(), token_batches(32, 2, rows=8)
    one = jshard.make_mesh(devices=jax.devices()[:1])
    plans = (
        jshard.make_plan(params, jshard.make_mesh(**sizes, data=2), microbatches=2, remat="full"),
        jshard.make_plan(params, one, microbatches=2, recognize=False),
    )
    found, expected = (sharded_run(loss_fn, params, SGD, batches, plan) for plan in plans)
    assert_close((found[0], found[1].params), (expected[0], expected[1].params))


def with_side_results(params, batch):
    """It has a running total, a skip over all the layers, and a result from between two."""
    x, total, states = batch["x"], 0, []
    params = jax.tree.map(lambda x: 1.5 * x, params)
    for layer in params["layers"]:
        x = dense_layer(layer, x)
        total += jnp.mean(x**4)
        states.append(x)
    return jnp.mean((x + states[1] + batch["x"] - batch["y"]) ** 2) + total


def scanned(params, batch):
    def step(x, layer):
        return dense_layer(layer, x), jnp.mean(x**2)

    x, sizes = jax.lax.scan(step, batch["x"], params["layers"])
    return jnp.mean((x - batch["y"]) ** 2) + sizes @ jnp.arange(4.0)


@pytest.mark.parametrize(
    ("loss_fn", "params"),
    [(with_side_results, mlp(4)), (scanned, stack(mlp(4)))],
    ids=["list", "scan"],
)
def test_what_leaves_a_layer_on_the_side_survives_a_pipeline(loss_fn, params):
    plan = jshard.make_plan(params, jshard.make_mesh(stage=2, data=4), microbatches=2)
    assert_matches_plain_run(loss_fn, params, SGD, regression_batches(2), plan)


def test_layers_are_found_by_their_repeats_and_keep_their_own_constants():
    params = {name: [random(32, 32, seed=i, scale=0.2) for i in range(3)] for name in "ab"}

    def loss_fn(params, batch):
        x = batch["x"]
        for i, (a, b) in enumerate(zip(params["a"], params["b"], strict=True)):
            x += jnp.tanh(x @ a) @ b / (1 + i % 2)
        return jnp.mean((x - batch["y"]) ** 2)

    plan = jshard.make_plan(params, jshard.make_mesh(), remat="full")
    assert_matches_plain_run(loss_fn, params, optax.sgd(0.02), regression_batches(2), plan)
    with pytest.raises(jshard.ShardingError, match="no layers to apply to"):
        lowered(loss_fn, params, regression_batches()[0], plan.mesh, remat="full", recognize=False)


def test_the_plans_remat_takes_the_place_of_the_models_own():
    def loss_fn(params, batch):
        x = batch["x"]
        for layer in params["layers"]:
            x = jax.checkpoint(dense_layer)(layer, x)
        return x.sum()

    def matmuls(remat):
        program = lowered(loss_fn, mlp(), regression_batches()[0], jshard.make_mesh(), remat=remat)
        return program.as_text().count("dot_general")

    assert matmuls(None) == matmuls("full") == matmuls("matmuls") + 3


def test_a_custom_gradient_may_close_over_an_array_of_the_loss():
    def loss_fn(params, batch):
        sign = jnp.sign(batch["y"])
        flip = jax.custom_vjp(lambda x: x)
        flip.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * sign,))
        return jnp.mean(flip(dense_layer(params["layers"][0], batch["x"])) ** 2)

    plan = jshard.make_plan(mlp(1), jshard.make_mesh())
    state = assert_matches_plain_run(loss_fn, mlp(1), SGD, regression_batches(1), plan)
    assert np.isfinite(state.params["layers"][0]["w"]).all()


def attending(params, batch, mix):
    x, mask = batch["x"], batch["ids"][:, :, None] == batch["ids"][:, None]
    for layer in params["layers"]:
        q = jax.nn.relu(x @ layer["w"])[..., 4:]
        x = mix(x + jax.nn.softmax(jnp.where(mask, q @ q.mT / 9, -1e9)) @ x) * layer["b"] / 2
    return jnp.mean(x**2)


@pytest.mark.parametrize(
    ("mix", "is_interleaved"),
    [
        (lambda x: jnp.where(x > 0, x, 0).reshape(-1, 32).reshape(x.shape), True),
        (lambda x: x - x.mean(0), False),
        (lambda x: x[::-1], False),
        (lambda x: x + jnp.arange(8.0)[:, None, None], False),
        (lambda x: x.reshape(2, -1)[:, ::-1].reshape(x.shape), False),
        (lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), False),
    ],
)
def test_half_batches_are_interleaved_only_if_each_example_is_alone(mix, is_interleaved):
    loss_fn, params = functools.partial(attending, mix=mix), mlp(2)
    batch = {"x": random(8, 6, 32), "ids": np.arange(6) > np.arange(8)[:, None]}
    batch["ids"], mesh = batch["ids"].astype("int32"), jshard.make_mesh(data=4, model=2)
    notes = " ".join(read_recognized(lowered(loss_fn, params, batch, mesh)))
    assert ("nn.attention" in notes, "run_layers" in notes) == (True, is_interleaved)
    if is_interleaved:
        plan = jshard.make_plan(params, mesh, {"layers/*/w": jax.P(None, "model")})
        assert_matches_plain_run(loss_fn, params, SGD, [batch], plan)


@pytest.mark.parametrize("scan", [False, True])
def test_linens_dropout_leaves_the_layers_one_function_in_a_pipeline(scan):
    def matmuls(dropout):
        init, loss_fn = llamas.in_linen(dataclasses.replace(TINY, scan=scan, dropout=dropout))
        mesh = jshard.make_mesh(stage=2, devices=jax.devices()[:2])
        program = lowered(loss_fn, init, token_batches(32)[0], mesh, microbatches=2)
        return program.as_text().count("dot_general")

    assert matmuls(0.1) == matmuls(0)
