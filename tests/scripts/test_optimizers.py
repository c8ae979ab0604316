import jax
import numpy as np
import pytest

import jshard
import jshard.models
from jshard.models.finetuning.optimizers import make_optimizer
from tests.helpers import assert_close, plain_run, sharded_run, token_batches


@pytest.mark.each_jax
def test_a_finite_gradient_of_any_size_is_clipped_to_the_limit():
    tx = make_optimizer(lambda _: 1.0, 1, "sgd", weight_decay=0, clip=2.0)
    update = jax.jit(lambda g: tx.update(g, tx.init(g), g)[0])
    for size, expected in [(0.1, 0.1), (10, 0.4), (1e25, 0.4), (6e37, 0.4)]:
        assert_close(update(_pair(size)), _pair(-expected), 1e-6)


def _pair(size):
    return {"a": np.float32([3 * size]), "b": np.float32([4 * size])}


@pytest.mark.slow
def test_the_commands_muon_is_sharded_and_equals_the_helper_on_one_device():
    model, batches = jshard.models.create("llama-tiny", layers=1, width=32), token_batches(256, 2)
    mesh = jshard.make_mesh(data=4, model=2)
    plan = jshard.make_plan(model, mesh, jshard.models.rules(model))
    tx = make_optimizer(lambda _: 1e-3, 2, "muon", weight_decay=0, clip=0)
    _, state = sharded_run(jshard.models.loss, model, tx, batches, plan)
    plain = jshard.models.muon(1e-3, adam_b2=0.95)
    assert_close(state.params, plain_run(jshard.models.loss, model, plain, batches)[1], 2e-5)
    assert all(not x.is_fully_replicated for x in jax.tree.leaves(state.opt_state) if x.ndim > 1)
