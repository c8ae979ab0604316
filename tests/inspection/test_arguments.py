"""The ways to give `inspect` a step."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import mlp, mlp_loss, random, regression_batches


def test_keywords_and_a_lowered_step_give_one_report():
    tx, mesh = optax.adam(0.1), jshard.make_mesh(data=8)
    plan = jshard.make_plan(mlp(), mesh, zero=3)

    def loss_fn(params, batch, teacher, weight, unused):
        return weight * mlp_loss(params, {**batch, "y": batch["x"] @ teacher})

    step = jax.jit(jshard.make_train_step(loss_fn, tx, plan), donate_argnums=0)
    args = jshard.abstract_state(mlp(), tx, plan), jshard.shard_batch(regression_batches()[0], plan)
    extras = {"teacher": random(32, 32), "weight": 0.5, "unused": random(4)}
    report = jshard.inspect(step, *args, plan=plan, **extras)
    assert report.mesh == dict(mesh.shape)
    assert report.memory["other_inputs"] >= 32 * 32 * 4
    assert report.memory["optimizer_state"] > 0
    assert jshard.inspect(step.lower(*args, **extras), plan=plan).to_dict() == report.to_dict()
    with pytest.raises(jshard.ShardingError, match="already has its arguments"):
        jshard.inspect(step.lower(*args, **extras), *args)
    with pytest.raises(jshard.ShardingError, match="lost the compiler's warnings"):
        jshard.inspect(step.lower(*args, **extras).compile())


def test_a_collective_inside_a_library_is_blamed_on_the_users_line():
    sharding = NamedSharding(jshard.make_mesh(data=8), P(None, "data"))
    logits = jax.ShapeDtypeStruct((4, 64), jnp.float32, sharding=sharding)

    def step(*, logits):
        return optax.softmax_cross_entropy(logits, logits)

    origins = {x.origin for x in jshard.inspect(step, logits=logits).collectives}
    assert origins == {f"inspection/test_arguments.py:{step.__code__.co_firstlineno + 1}"}


def test_a_step_lowered_for_an_abstract_mesh_is_refused():
    x = jax.ShapeDtypeStruct(
        (8,), jnp.float32, sharding=NamedSharding(AbstractMesh((8,), ("data",)), P("data"))
    )
    lowered = jax.jit(jnp.sum).trace(x).lower(lowering_platforms=("cpu",))
    with pytest.raises(jshard.ShardingError, match="abstract mesh cannot be compiled"):
        jshard.inspect(lowered)


def test_the_report_says_where_a_pass_gave_up_hiding_a_collective():
    tx, plan = optax.sgd(0.1), jshard.make_plan(mlp(), jshard.make_mesh(data=8), zero=3)
    args = jshard.abstract_state(mlp(), tx, plan), jshard.shard_batch(regression_batches()[0], plan)
    report = jshard.inspect(jshard.make_train_step(mlp_loss, tx, plan), *args, plan=plan)
    assert any("first use of layers/*/w" in note for note in report.notes)
