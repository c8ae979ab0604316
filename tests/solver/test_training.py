"""A solved plan trains to the one-device result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jshard
import jshard.models
from tests.helpers import assert_matches_plain_run, random, share, token_batches
from tests.solver.cases import KEEP_ROLES, SLOW_CHIP, split_dims

TX = optax.sgd(0.1, momentum=0.9)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "scan"), [("llama-tiny", True), ("gpt2-tiny", False)])
def test_our_models_split_on_the_model_axis(preset, scan):
    model = jshard.models.create(preset, scan=scan, layers=1 + scan)
    batches = token_batches(256, count=2, rows=4, seq=8)
    mesh = jshard.make_mesh(data=4, model=2)
    plan = jshard.solve(jshard.models.loss, model, batches[0], mesh, TX, SLOW_CHIP)
    assert sum(dim is not None for dim in split_dims(plan).values()) >= 4
    assert_matches_plain_run(jshard.models.loss, model, TX, batches, plan)


class Classifier(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.GroupNorm(2)(linen.Conv(8, (3, 3))(x)))
        x = linen.Conv(16, (3, 3), strides=2)(linen.max_pool(x, (2, 2), (2, 2)))
        return linen.Dense(4)(linen.tanh(linen.Dense(64)(x.reshape(len(x), -1))))


def classifier_loss(variables, batch):
    logits = Classifier().apply(variables, batch["images"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


@pytest.mark.parametrize(
    ("overrides", "rows", "settings"),
    [(KEEP_ROLES, 2, {}), ({":rows": jax.P(("data", "model"))}, 8, {"microbatches": 2})],
)
def test_a_linen_convolutional_network(overrides, rows, settings):
    batches = [{"images": random(16, 8, 8, 3, seed=i), "labels": np.arange(16) % 4} for i in (0, 1)]
    variables = jax.jit(Classifier().init)(jax.random.key(0), jnp.zeros((1, 8, 8, 3)))
    mesh = jshard.make_mesh(data=2, model=4)
    plan = jshard.solve(
        classifier_loss, variables, batches[0], mesh, TX, SLOW_CHIP, overrides=overrides, **settings
    )
    assert (plan.axes.batch_shards, plan.prediction.without_rule) == (rows, ())
    state = assert_matches_plain_run(classifier_loss, variables, TX, batches, plan)
    assert share(state.params["params"]["Dense_0"]["kernel"]) == 8
