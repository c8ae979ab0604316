import importlib.util

import jax
import optax
import pytest
from jax.sharding import AbstractMesh

import jshard
from tests.helpers import mlp, mlp_loss, regression_batches


def test_without_the_cuda_plugin_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jshard.ShardingError, match=r"pip install 'jax\[cuda13\]=="):
        jshard.absent_devices("h100", 8)


def test_a_cluster_is_whole_hosts():
    with pytest.raises(jshard.ShardingError, match="whole hosts of 8"):
        jshard.absent_devices("h100", 12)


def test_attached_cpus_get_memory_and_collectives_but_no_times():
    plan, tx = jshard.make_plan(mlp(), jshard.make_mesh(data=8)), optax.adam(0.1)
    state, batch = jshard.init_state(mlp(), tx, plan), regression_batches(1)[0]
    found = jshard.inspect(jshard.make_train_step(mlp_loss, tx, plan), state, batch)
    assert found.memory["weights"] == plan.bytes_per_device["weights"]
    assert "layers/*/w" in {c.origin for c in found.collectives if c.axes == ("data",)}
    assert (found.step_ms, found.exposed_ms, found.fits) == (None, None, None)
    assert "no time is predicted" in str(found)
    assert jshard.compiler_options(plan) == {}
    assert state.step == 0  # Nothing ran, so nothing was donated.


def test_an_abstract_mesh_is_only_for_reading():
    plan, tx = jshard.make_plan(mlp(), AbstractMesh((8,), ("data",))), optax.sgd(0.1)
    with pytest.raises(jshard.ShardingError, match="absent_devices"):
        jshard.init_state(mlp(), tx, plan)
    with pytest.raises(jshard.ShardingError, match="absent_devices"):
        jshard.inspect(lambda state: state, jshard.abstract_state(mlp(), tx, plan))


def test_the_compilation_cache_hides_no_warning_of_the_compilers():
    mesh = jshard.make_mesh(replica=2, data=2, model=2)
    by_rows, by_columns = (
        jax.NamedSharding(mesh, spec) for spec in (jax.P(("replica", "data")), jax.P(None, "model"))
    )
    x = jax.ShapeDtypeStruct((1024, 1024), "float32", sharding=by_rows)
    step = jax.jit(lambda x: jax.lax.with_sharding_constraint(x * 2, by_columns))
    step.lower(x).compile()  # It is in the tests' cache from here on.
    assert "full-rematerialization" in [x.code for x in jshard.inspect(step, x).findings]
    assert jax.config.values["jax_enable_compilation_cache"]
