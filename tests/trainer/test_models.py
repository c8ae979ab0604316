"""Each library's models, with their own state, stop and resume as if they never had."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jshard
from tests.helpers import assert_close
from tests.scripts.runs import rows
from tests.trainer import toy


def error(found, batch):
    return jnp.mean((found - batch["y"]) ** 2)


def linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "data"))
            return nn.BatchNorm(use_running_average=False)(nn.Dense(4, kernel_init=boxed)(x))

    def loss(variables, batch):
        found, updates = Net().apply(variables, batch["x"], mutable="batch_stats")
        return jshard.Output(error(found, batch), updates=updates)

    return lambda: Net().init(jax.random.key(0), jnp.ones((2, 8))), loss, None


def flax_nnx():
    def create():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), lambda x: 2 * x)

    return create, lambda model, batch: error(model(batch["x"]), batch), None


def equinox():
    def create(seed=0):
        return eqx.nn.MLP(8, 4, 16, 1, lambda x: x * x, key=jax.random.key(seed))

    def loss(model, batch, teacher):
        return error(jax.vmap(model)(batch["x"]) - jax.vmap(teacher)(batch["x"]), batch)

    return create, loss, {"teacher": create(1)}


def arrays(state):
    return jax.tree.leaves(state)


@pytest.mark.parametrize("library", [linen, flax_nnx, equinox])
def test_a_model_resumes_exactly_and_comes_back_in_its_own_type(library, tmp_path):
    create, loss, extras = library()
    seen = {}

    def keep(state, row):
        seen[row["step"]] = jax.tree.map(jnp.copy, state)

    def train(**options):
        held = {"validation": [toy.batch_at(9)], "validate_every": 2}
        options = {"tx": optax.adam(0.1), "rng": None, "extras": extras, **held, **options}
        return toy.train(loss=loss, weights=create, out=tmp_path, steps=4, **options)

    expected = train(save_every=2, callbacks=[keep])
    unbroken = [(row["loss"], row.get("validation_loss")) for row in rows(tmp_path)]
    (tmp_path / "checkpoints/step-00000004").rename(tmp_path / "lost")
    state = train()
    assert type(state.params) is type(expected.params) is type(seen[1].params)
    assert_close(arrays(state), arrays(expected), atol=0)
    assert [(row["loss"], row.get("validation_loss")) for row in rows(tmp_path)] == unbroken
    assert unbroken[1][1] != unbroken[3][1]
