"""Equinox models, and other trees with leaves that are not arrays."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import assert_close, random, regression_batches, sharded_run, share

MOMENTUM = optax.sgd(0.1, momentum=0.9)
RULES = {"weight": P("model", None), "layers/0/**/weight": P("model", None)}


def mesh():
    return jshard.make_mesh(data=4, model=2)


def build():
    mlp = eqx.nn.MLP(
        32, 32, 64, 2, use_final_bias=False, activation=jax.nn.gelu, key=jax.random.key(0)
    )
    return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25, inference=True), eqx.nn.LayerNorm(32)])


def loss_fn(model, batch):
    return jnp.mean((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2)


def filtered_run(loss_fn, model, batches):
    opt_state = MOMENTUM.init(eqx.filter(model, eqx.is_inexact_array))
    for batch in batches:
        gradients = eqx.filter_jit(eqx.filter_grad(loss_fn))(model, batch)
        updates, opt_state = MOMENTUM.update(gradients, opt_state)
        model = eqx.apply_updates(model, updates)
    return model


def assert_same_model(actual, expected):
    (arrays, rest), (wanted, wanted_rest) = (
        eqx.partition(x, eqx.is_array) for x in (actual, expected)
    )
    assert_close(arrays, wanted)
    assert eqx.tree_equal(rest, wanted_rest)


@pytest.mark.parametrize(("given", "zero", "microbatches"), [(build, 3, 1), (build(), 1, 2)])
def test_an_equinox_model_trains_and_stays_callable(given, zero, microbatches):
    plan = jshard.make_plan(given, mesh(), RULES, zero=zero, microbatches=microbatches, tx=MOMENTUM)
    _, state = sharded_run(loss_fn, given, MOMENTUM, regression_batches(), plan)
    assert_same_model(state.params, filtered_run(loss_fn, build(), regression_batches()))
    assert share(state.params.layers[0].layers[0].weight) == 8
    assert state.params(jnp.ones(32)).shape == (32,)
    assert "stay static: layers/*/activation" in str(plan)


def test_a_plain_tree_may_hold_functions_names_and_sizes():
    params = {"weight": random(32, 32), "activation": jnp.tanh, "kind": "residual", "repeats": 2}

    def loss_fn(params, batch):
        x = batch["x"]
        for _ in range(params["repeats"]):
            x = params["activation"](x @ params["weight"]) + x * (params["kind"] == "residual")
        return jnp.mean((x - batch["y"]) ** 2)

    plan = jshard.make_plan(params, mesh(), RULES, zero=3)
    _, state = sharded_run(loss_fn, params, MOMENTUM, regression_batches(), plan)
    assert_same_model(state.params, filtered_run(loss_fn, params, regression_batches()))


def test_a_python_number_among_arrays_alone_is_still_a_weight():
    plan = jshard.make_plan({"weight": random(32, 32), "temperature": 1.0}, mesh(), RULES)
    assert [(p.path, p.trainable) for p in plan.placements] == [
        ("temperature", True),
        ("weight", True),
    ]


def test_apply_the_solver_and_a_stored_plan_keep_the_statics():
    model, [batch] = build(), regression_batches(1)
    solved = jshard.solve(loss_fn, build, batch, mesh())
    plan = jshard.plan_from_json(solved.to_json(), model, mesh())
    state = jshard.init_state(model, MOMENTUM, plan)
    loss = eqx.filter_jit(jshard.apply(loss_fn, plan))(
        state.params, jshard.shard_batch(batch, plan)
    )
    np.testing.assert_allclose(loss, loss_fn(model, batch), atol=1e-5)


def test_a_checkpoint_restores_them_on_another_mesh(tmp_path):
    plan = jshard.make_plan(build, mesh(), RULES, zero=3)
    _, state = sharded_run(loss_fn, build, MOMENTUM, regression_batches(1), plan)
    with jshard.checkpoints.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(state)
    other = jshard.make_plan(build, jshard.make_mesh(data=8), RULES)
    restored = jshard.checkpoints.load(
        tmp_path, jshard.abstract_state(build, MOMENTUM, other)
    ).state
    assert_same_model(restored.params, state.params)


def test_a_branch_on_an_array_is_refused_with_the_users_line():
    def branching(params, batch):
        return jnp.sum(params["weight"]) if params["weight"].sum() > 0 else 0.0

    params = {"weight": random(32, 32)}
    plan = jshard.make_plan(params, mesh(), RULES)
    with pytest.raises(jshard.ShardingError, match=r"(?s)test_static_leaves.py:\d+.*jax.lax.cond"):
        sharded_run(branching, params, MOMENTUM, regression_batches(1), plan)
