"""A mixture of experts, trained on an expert axis, equals a plain run on one device."""

import functools

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.models
from tests.helpers import assert_close, plain_run, restored, sharded_run, share, token_batches

pytestmark = pytest.mark.slow

SGD = optax.sgd(0.5)
CUBE = {"data": 2, "expert": 2, "model": 2}
# The second batch is all one token, so every position takes the same experts.
BATCHES = [*token_batches(250, 1, rows=8), {"tokens": np.full((8, 16), 7)}]
LOSS = functools.partial(jshard.models.loss, balancing=0.1, z_loss=0.01)


@functools.cache
def model(scan=True):
    options = {"layers": 1 + scan, "experts": 8, "scan": scan}
    return jax.jit(lambda: jshard.models.create("mixtral-tiny", **options))()


def plan_for(params, mesh, **options):
    mesh = jshard.make_mesh(**mesh)
    return jshard.make_plan(params, mesh, jshard.models.rules(params), **options)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"expert": 8}, {}),
        (CUBE, {"zero": 1, "remat": "full:1,none"}),
        ({"replica": 2, "expert": 2, "context": 2}, {"remat": "attention"}),
    ],
)
def test_even_and_collapsed_routing_and_a_checkpoint_on_another_mesh(mesh, options, tmp_path):
    losses, state = sharded_run(LOSS, model(), SGD, BATCHES, plan_for(model(), mesh, **options))
    assert_close((losses, state.params), plain_run(LOSS, model(), SGD, BATCHES))
    assert share(state.params.layers.mlp.experts.up.kernel[...]) == 8 // mesh.get("replica", 1)
    other = jshard.abstract_state(model(), SGD, plan_for(model(), {"data": 4, "model": 2}))
    assert_close(restored(tmp_path, state, other), state, atol=0)


@pytest.mark.parametrize(
    ("has_lora", "options", "atol"),
    [(True, {"microbatches": 2}, 1e-5), (False, {"fp8": True}, 2e-3)],
)
def test_lora_microbatches_and_fp8(has_lora, options, atol):
    params = jshard.models.add_lora(model(False), rank=4) if has_lora else model(False)
    plans = (plan_for(params, mesh, **options) for mesh in ({}, CUBE))
    runs = [sharded_run(LOSS, params, SGD, BATCHES[: 1 + has_lora], plan) for plan in plans]
    assert_close(*((losses, state.params) for losses, state in runs), atol=atol)


def test_experts_that_do_not_divide_are_refused():
    with pytest.raises(jshard.ShardingError, match="expert=8 does not divide the 6 experts"):
        plan_for(
            jax.eval_shape(lambda: jshard.models.create("mixtral-tiny", experts=6)), {"expert": 8}
        )
