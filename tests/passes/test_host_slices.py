"""The guard's rewrite and its refusals, with the CPU standing for a GPU under an old jax."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jshard
from jshard.passes.guards import host_slices
from tests.helpers import assert_matches_plain_run, mlp, mlp_loss, regression_batches, stack

PARAMS, BATCHES, SGD = stack(mlp(5)), regression_batches(2), optax.sgd(0.1)
POLICY = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")


@pytest.fixture(autouse=True)
def _affected(monkeypatch):
    monkeypatch.setattr(host_slices, "_is_affected", lambda _: True)


def plan_for(**options):
    return jshard.make_plan(PARAMS, jshard.make_mesh(data=8), stacked="**", **options)


def own_loss(params, batch, **options):
    layer = jax.checkpoint(lambda x, w: (jnp.sin(x @ w["w"] + w["b"]), None), policy=POLICY)
    return jax.lax.scan(layer, batch["x"], params["layers"], **options)[0].mean()


def test_each_layer_gets_its_own_activations_back(monkeypatch):
    rewritten, rewrite = [], host_slices._read_by_index
    monkeypatch.setattr(host_slices, "_read_by_index", lambda *xs: rewritten.append(rewrite(*xs)))
    plan = plan_for(offload="activations", remat="full:2,matmuls")
    assert_matches_plain_run(mlp_loss, PARAMS, SGD, BATCHES, plan)
    assert len(rewritten) == 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda *xs: own_loss(*xs, reverse=True), "has reverse=True"),
        (lambda *xs: jax.lax.cond(xs[1]["x"].sum() > 0, own_loss, own_loss, *xs), "inside a cond"),
    ],
)
def test_what_cannot_be_guarded_is_refused_with_the_version(loss, message):
    plan = plan_for()
    step, state = jshard.make_train_step(loss, SGD, plan), jshard.abstract_state(PARAMS, SGD, plan)
    with pytest.raises(jshard.ShardingError, match=f"jax {jax.__version__}.*{message}.*0.11.1"):
        jax.eval_shape(step, state, BATCHES[0])


def test_apply_evaluates_but_is_not_differentiated():
    loss = jshard.apply(mlp_loss, plan_for(offload="activations"))
    assert jax.eval_shape(loss, PARAMS, BATCHES[0]).shape == ()
    with pytest.raises(jshard.ShardingError, match=r"under jshard\.apply"):
        jax.eval_shape(jax.grad(loss), PARAMS, BATCHES[0])
