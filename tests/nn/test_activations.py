import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard

PARAMS, X = {"w": np.ones((8, 8), np.float32)}, np.ones((8, 8), np.float32)


@jax.jit
@jax.checkpoint
def hidden(params, x):
    return jshard.constrain(jnp.sin(x @ params["w"]), "hidden")


def plan_with(rules=None, overrides=None):
    return jshard.make_plan(PARAMS, jshard.make_mesh(replica=2, data=2, model=2), rules, overrides)


def shard_of_hidden(plan, x=X):
    return jax.jit(jshard.apply(hidden, plan))(PARAMS, x).addressable_shards[0].data.shape


def traced_step(plan):
    tx = optax.sgd(0.1)
    step = jshard.make_train_step(lambda params, x: hidden(params, x).sum(), tx, plan)
    return str(jax.make_jaxpr(step)(jshard.abstract_state(PARAMS, tx, plan), X))


def test_outside_a_plan_it_is_the_identity():
    assert jshard.constrain(X, "hidden") is X


def test_data_includes_replica_and_overrides_come_first():
    rules = {"@hidden": P("data", "model")}
    assert shard_of_hidden(plan_with(rules)) == (2, 4)
    assert shard_of_hidden(plan_with(rules, {"@h*": P("model", None)})) == (4, 8)


def test_a_weights_pattern_never_matches_an_activation():
    assert shard_of_hidden(plan_with({"**": P("model", None), "@hidden": P()})) == (8, 8)


def test_two_plans_in_one_process_each_keep_their_constraints_under_remat():
    first, second = P(("replica", "data"), "model"), P("model", ("replica", "data"))
    for mine, other in [(first, second), (second, first)]:
        traced = traced_step(plan_with({"@hidden": mine}))
        assert f"spec={mine}" in traced
        assert f"spec={other}" not in traced


def test_a_rule_that_does_not_divide_is_dropped_and_an_override_is_refused():
    table, x = {"@hidden": P("data", "model")}, X[:3]
    assert shard_of_hidden(plan_with(table), x) == (3, 4)
    with pytest.raises(jshard.ShardingError, match="does not divide the activation hidden"):
        shard_of_hidden(plan_with({}, table), x)


def test_a_wrong_rank_or_name_is_refused_while_tracing():
    with pytest.raises(jshard.ShardingError, match="1 entries, but the activation hidden"):
        traced_step(plan_with({"@hidden": P("data")}))
    with pytest.raises(jshard.ShardingError, match="The nearest names are @hidden"):
        traced_step(plan_with({}, {"@hiden": P()}))
