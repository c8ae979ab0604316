import types

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from jshard.hardware.topology import by_host
from tests.helpers import (
    assert_matches_plain_run,
    mlp,
    mlp_loss,
    plain_run,
    python,
    regression_batches,
    share,
)

RULES = {"**/w": P(None, "model")}


def test_minus_one_takes_the_remaining_devices():
    assert dict(jshard.make_mesh(data=-1, model=2).shape) == {"replica": 1, "data": 4, "model": 2}


def test_model_axis_joins_neighbouring_devices():
    assert [d.id for d in jshard.make_mesh(data=2, model=4).devices[0, 1]] == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"data": 3}, "3, which does not divide 8"),
        ({"data": 4, "model": 4}, "1 x 4 x 4 = 16"),
        ({"data": -1, "model": 3}, "does not fit 8 devices"),
        ({"data": -1, "model": -1}, "Only one"),
        ({"data": 0}, "at least 1"),
        ({"data": 2.0}, "whole number"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(sizes, message):
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.make_mesh(**sizes)


def test_idle_devices_are_warned_of():
    with pytest.warns(jshard.ShardingWarning, match="4 of 8 devices idle"):
        jshard.make_mesh(data=2, model=2)


@pytest.mark.parametrize(
    "types",
    [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)],
    ids=["auto", "explicit", "mixed"],
)
def test_a_users_mesh_with_its_own_names(types):
    mesh = jax.make_mesh((2, 4), ("tp", "dp"), axis_types=types)
    plan = jshard.make_plan(mlp(), mesh, RULES, {"layers/0/w": P("tp", None)}, data_axis="dp")
    state = assert_matches_plain_run(mlp_loss, mlp(), optax.sgd(0.1), regression_batches(), plan)
    first, second = (layer["w"] for layer in state.params["layers"][:2])
    assert first.sharding.shard_shape(first.shape) == (16, 8)
    assert second.sharding.shard_shape(second.shape) == (8, 16)


def test_an_explicit_mesh_that_is_set_and_holds_the_inputs():
    mesh, tx, [batch] = (
        jax.make_mesh((4, 2), ("data", "model")),
        optax.adam(0.1),
        regression_batches(1),
    )
    with jax.set_mesh(mesh):
        params = jax.device_put(mlp(), NamedSharding(mesh, P("model")))
        plan = jshard.make_plan(params, mesh, RULES, microbatches=2)
        state = jshard.init_state(params, tx, plan)
        own_batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
        state, metrics = jax.jit(jshard.make_train_step(mlp_loss, tx, plan))(state, own_batch)
        after = jax.jit(jshard.apply(mlp_loss, plan))(state.params, own_batch)
    expected, _ = plain_run(mlp_loss, mlp(), tx, [batch, batch])
    np.testing.assert_allclose([metrics["loss"], after], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["data", "model"])
def test_one_table_serves_a_mesh_with_one_axis(name):
    plan = jshard.make_plan(mlp(), Mesh(np.array(jax.devices()), (name,)), RULES)
    state = assert_matches_plain_run(mlp_loss, mlp(), optax.sgd(0.1), regression_batches(), plan)
    assert share(state.params["layers"][0]["w"]) == 8


def test_a_mesh_of_one_device():
    plan = jshard.make_plan(mlp(), jshard.make_mesh(), RULES, microbatches=2)
    assert_matches_plain_run(mlp_loss, mlp(), optax.sgd(0.1), regression_batches(), plan)


def test_unknown_axis_names_need_a_data_axis():
    mesh = jax.make_mesh((4, 2), ("x", "y"))
    with pytest.raises(jshard.ShardingError, match="data_axis='x'"):
        jshard.make_plan(mlp(), mesh)
    with pytest.raises(jshard.ShardingError, match="data_axis='z' must be one of"):
        jshard.make_plan(mlp(), mesh, data_axis="z")


def test_importing_starts_no_backend_and_changes_no_variable():
    result = python(
        "-c",
        "import os, jax; before = dict(os.environ); import jshard, jshard.models\n"
        "assert dict(os.environ) == before\n"
        "jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())",
    )
    assert result.stdout == "3\n", result.stderr


def test_the_model_axis_stays_in_a_host_when_processes_are_dealt_to_hosts_in_turn():
    gpus = [types.SimpleNamespace(id=i, process_index=i, slice_index=i % 2) for i in range(8)]
    assert [gpu.id for gpu in by_host(gpus)] == [0, 2, 4, 6, 1, 3, 5, 7]


def test_the_expert_axis_exists_only_above_one():
    assert jshard.make_mesh(data=8, expert=1).axis_names == ("replica", "data", "model")
    mesh = jshard.make_mesh(data=2, expert=-1, model=2)
    assert list(mesh.shape.items()) == [("replica", 1), ("data", 2), ("expert", 2), ("model", 2)]


def test_zero_stores_all_but_experts_over_the_expert_axis():
    params = {"experts": np.zeros((4, 16, 16), "float32"), "w": np.zeros((16, 16), "float32")}
    rules = {"experts": P("expert", None, "model"), "@x": P("data", None)}
    mesh = jshard.make_mesh(data=2, expert=2, model=2)
    plan = jshard.make_plan(params, mesh, rules)
    assert [(p.stored, p.used) for p in plan.placements] == [
        (P("expert", "data", "model"), P("expert", None, "model")),
        (P(("data", "expert"), None), P(None, None)),
    ]
    assert plan.activations[0].spec == P(("replica", "data", "expert"), None)
    assert jshard.plan_from_json(plan.to_json(), params, mesh) == plan
    plain = jshard.make_plan(params, jshard.make_mesh(data=8), rules)
    assert plain.placements[0].used == P(None, None, "model")
    with pytest.raises(jshard.ShardingError, match="expert=8 does not divide the 4 experts"):
        jshard.make_plan(params, jshard.make_mesh(expert=8), rules)


def test_an_own_axis_called_expert_keeps_the_role_that_it_had():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "expert"))
    plan = jshard.make_plan(mlp(), mesh, {"**/w": P(None, "expert")})
    assert "expert_axis='expert'" in plan.notes[0]
    assert_matches_plain_run(mlp_loss, mlp(), optax.sgd(0.1), regression_batches(rows=2), plan)
    assert jshard.make_plan(mlp(), mesh, expert_axis="expert").axes.batch_shards == 8
