"""What each layer reports, stacks of several kinds, and state that a step updates once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
from tests.helpers import assert_close, random, regression_batches, sharded_run

ORDER, RATE = "wnnwnn", 0.1


def layer(i):
    wide = 48 if ORDER[i] == "w" else 16
    return {"up": random(32, wide, seed=i, scale=0.2), "down": random(wide, 32, seed=i, scale=0.2)}


def block(layer, x, shift):
    y = jnp.tanh(x @ layer["up"]) @ layer["down"]
    return x + y + shift, {"size": (y**2).mean(-1), "positive": (y > 0).sum(-1)}


def stacks(layers):
    own = {
        name: [x for x, kind in zip(layers, ORDER, strict=True) if kind == name] for name in "wn"
    }
    return {name: jax.tree.map(lambda *xs: np.stack(xs), *alike) for name, alike in own.items()}


def moved(shift, positive):
    return shift + 1e-4 * positive


def plain_step(params, batch):
    def loss(layers):
        x, each = batch["x"], []
        for own in layers:
            x, aux = block(own, x, params["shift"].sum())
            each.append(aux)
        sizes = sum(i * aux["size"].mean() for i, aux in enumerate(each))
        return jnp.mean((x - batch["y"]) ** 2) + sizes, jnp.stack(
            [a["positive"].sum() for a in each]
        )

    (value, positive), gradients = jax.value_and_grad(loss, has_aux=True)(params["layers"])
    layers = jax.tree.map(lambda w, g: w - RATE * g, params["layers"], gradients)
    return {"layers": layers, "shift": moved(params["shift"], positive)}, value


@pytest.mark.parametrize(
    ("mesh", "is_stacked"),
    [({"data": 4, "model": 2}, True), ({"data": 8}, False), ({"data": 4, "stage": 2}, True)],
)
def test_each_layers_outputs_reach_the_loss_and_an_update_after_the_step(mesh, is_stacked):
    def loss(params, batch):
        options = {
            "order": ORDER if is_stacked else None,
            "independent_rows": True,
            "has_aux": True,
        }
        shift = params["shift"].sum()
        x, aux = jshard.run_layers(
            lambda *own: block(*own, shift), params["layers"], batch["x"], **options
        )
        value = jnp.mean((x - batch["y"]) ** 2) + jnp.arange(6) @ aux["size"].mean(1)
        return jshard.Output(
            value, updates={"shift": jshard.AfterStep(aux["positive"].sum(1), moved)}
        )

    def arranged(params):
        return {**params, "layers": stacks(params["layers"])} if is_stacked else params

    expected = {"layers": list(map(layer, range(6))), "shift": np.zeros(6, np.float32)}
    params, batches, values = arranged(expected), regression_batches(2), []
    options = {"stacked": "layers/**" if is_stacked else None, "trainable": "layers/**"}
    plan = jshard.make_plan(params, jshard.make_mesh(**mesh), microbatches=2, **options)
    losses, state = sharded_run(loss, params, optax.sgd(RATE), batches, plan)
    for batch in batches:
        expected, value = jax.jit(plain_step)(expected, batch)
        values.append(value)
    assert_close((losses, state.params), (values, arranged(expected)))


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (lambda _, x: x, {"has_aux": True}, "block must return a pair"),
        (
            lambda own, x: (x, own["up"]),
            {"has_aux": True},
            "every layer must return arrays of the same",
        ),
        (lambda _, x: x, {"order": "wn"}, r"with these numbers of layers: \{'w': 1, 'n': 1\}"),
    ],
)
def test_mistakes_are_named(call, options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.run_layers(
            call, stacks(list(map(layer, range(6)))), jnp.zeros(3), **{"order": ORDER} | options
        )
