import dataclasses
import json

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from tests.helpers import ROOT, mlp, stack

AXES = ("replica", "data", "model")
MESH = AbstractMesh((1, 4, 2), AXES)


def shapes(**named):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in named.items()}


def placement(plan, path):
    return plan.placements[plan.positions[path]]


def test_overrides_come_before_rules_and_the_first_match_wins():
    rules = {"layers/1/w": P("model", None), "**/w": P(None, "model")}
    plan = jshard.make_plan(mlp(), MESH, rules, {"layers/0/*": P()}, zero=0)
    found = [placement(plan, f"layers/{i}/w") for i in range(3)]
    assert [p.used for p in found] == [P(None, None), P("model", None), P(None, "model")]
    assert [p.source for p in found] == ["override layers/0/*", "rule layers/1/w", "rule **/w"]


@pytest.mark.parametrize(("zero", "stored"), [(0, P(None, "model")), (1, P("data", "model"))])
def test_zero_adds_data_to_how_a_weight_is_stored(zero, stored):
    plan = jshard.make_plan(shapes(w=(8, 8)), MESH, {"w": P(None, "model")}, zero=zero)
    assert (plan.shardings["w"].spec, placement(plan, "w").used) == (stored, P(None, "model"))


@pytest.mark.parametrize("zero", [0, 3])
def test_a_spec_with_data_is_stored_so_and_used_without(zero):
    plan = jshard.make_plan(
        shapes(w=(8, 8)), MESH, {}, {"w": P(None, ("data", "model"))}, zero=zero
    )
    assert plan.shardings["w"].spec == P(None, ("data", "model"))
    assert placement(plan, "w").used == P(None, "model")


def test_no_zero_exempts_a_parameter():
    plan = jshard.make_plan(shapes(a=(1024, 1024), b=(8, 8)), MESH, no_zero="a")
    assert (plan.shardings["a"].spec, plan.shardings["b"].spec) == (P(), P("data"))


def test_a_rule_that_does_not_divide_drops_the_axis_and_says_so():
    plan = jshard.make_plan(shapes(w=(8, 3)), MESH, {"w": P(None, "model"), "gone": P()})
    assert plan.shardings["w"].spec == P("data")
    assert "model dropped: model=2 does not divide dimension 1, of size 3" in str(plan)
    assert "The rule gone matches no parameter" in str(plan)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layer/*/w": P()}, r"matches no parameter. The nearest paths are layers/\*/w"),
        ({"**/w": P("tensor", None)}, "'tensor', which the mesh lacks.*replica, data, model"),
        ({"**/w": P("model", "model")}, "repeats the axis 'model'"),
        ({"**/w": P(("data", "data"), None)}, "repeats the axis 'data'"),
        ({"**/w": P("model")}, r"1 entries, but layers/0/w has shape \(6, 6\)"),
        ({"**/w": P("data", None)}, r"layers/0/w, of shape \(6, 6\).*data=4, but 6 % 4 = 2"),
        ({"**/w": (None, "model")}, "must map a string to a PartitionSpec"),
        ({"@x": P("tensor")}, "which the mesh lacks"),
        ({"**/v:out": P()}, "v:out. matches no parameter"),
    ],
)
def test_bad_overrides_are_refused(overrides, message):
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.make_plan(mlp(width=6), MESH, overrides=overrides)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 4}, "not a ZeRO stage"),
        ({"microbatches": 0}, "at least 1"),
        ({"compute_dtype": "int8"}, "not one of float32"),
        ({"compute_dtype": "bf16"}, "not one of float32"),
        ({"remat": "some"}, "not one of none"),
        ({"trainable": "head/**"}, "trainable= pattern 'head/..' matches no"),
        ({"stacked": ["blocks/**"]}, "stacked= pattern"),
        ({"rules": {"**/w": P("tensor", None)}}, "which the mesh lacks"),
        ({"rules": {"**/w": P("model")}}, "has 1 entries"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.make_plan(mlp(), MESH, **options)


def test_a_spec_describes_one_layer_of_a_stack():
    params, rules = stack(mlp(depth=8)), {"layers/*/w": P(None, "model")}
    plan = jshard.make_plan(params, MESH, rules, stacked="layers/**")
    assert plan.shardings["layers"]["w"].spec == P(None, "data", "model")
    with pytest.raises(jshard.ShardingError, match="layer axis of a stacked weight"):
        jshard.make_plan(params, MESH, {}, {"**/w": P("data", None, None)}, stacked="layers/**")
    with pytest.raises(jshard.ShardingError, match="Stacked layers share one layout"):
        jshard.make_plan(params, MESH, {}, {"layers/0/w": P()}, stacked="layers/**")


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((1001, 1001), {}, "data=4 divides no dimension"),
        ((1024, 1024), {"zero": 0}, "no rule splits it"),
        ((1024, 1001), {"zero": 0, "rules": {"w": P(None, "model")}}, "model dropped"),
        ((1024, 1024), {"zero": 2, "trainable": "b", "rules": {"w": P()}}, "not trained"),
    ],
)
def test_a_large_parameter_is_not_replicated_in_silence(shape, options, reason):
    with pytest.warns(jshard.ShardingWarning, match=f"w .*MiB: .*{reason}"):
        jshard.make_plan(shapes(w=shape, b=(8,)), MESH, **options)


@given(
    st.lists(st.integers(1, 24), max_size=3),
    st.tuples(*[st.integers(1, 4)] * 3),
    st.permutations([None, None, "model", "data", "replica"]),
    st.integers(0, 3),
)
def test_any_rule_gives_layouts_that_divide(shape, sizes, names, zero):
    mesh, rules = AbstractMesh(sizes, AXES), {"w": P(*names[: len(shape)])}
    plan = jshard.make_plan(shapes(w=tuple(shape)), mesh, rules, zero=zero)
    shard = plan.shardings["w"].shard_shape(tuple(shape))
    assert plan.bytes_per_device["weights"] == 4 * jnp.zeros(shard).size
    assert not {"data", "replica"} & set(placement(plan, "w").used)


def test_llama3_70b_on_512_absent_devices_prints_a_folded_table():
    plan = jshard.make_plan(
        lambda: jshard.models.create("llama3-70b"),
        AbstractMesh((1, 64, 8), AXES),
        jshard.models.rules("llama3-70b"),
        {"layers/0/mlp/up/kernel": P()},
        tx=optax.sgd(0.1, momentum=0.9),
    )
    rows = [" ".join(line.split()) for line in str(plan).splitlines()]
    assert len(rows) < 32
    assert "70,553,706,496 trained parameters" in rows[0]
    gate = "layers/*/mlp/gate/kernel"
    assert f"{gate} 80 (8192, 28672) data,model None,model 140.0 MiB rule {gate}" in rows
    assert any(row.startswith("layers/*/mlp/up/kernel 79 ") for row in rows)
    assert any(row.startswith("layers/0/mlp/up/kernel 1 ") and "override" in row for row in rows)
    assert {"weights 538.0 MiB", "gradients 538.0 MiB", "optimizer state 538.0 MiB"} <= set(rows)


def test_paths_in_the_table_stay_text():
    assert "\x1b" not in str(jshard.make_plan(shapes(**{"\x1b[2Jw": (8,)}), MESH))


def test_a_plan_is_an_immutable_value():
    plan = jshard.make_plan(mlp(), MESH)
    assert {plan} == {jshard.make_plan(mlp(), MESH)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.zero = 0


def saved_plan():
    params = {**stack(mlp()), "key": jax.random.key(0), "odd": jnp.ones(3, jnp.bfloat16)}
    rules = {"**/w": P(None, "model"), "@x": P("data", None), "gone": P()}
    options = {"stacked": "layers/**", "compute_dtype": "bfloat16", "tx": optax.adam(1.0)}
    return params, jshard.make_plan(params, MESH, rules, zero=2, remat="full", **options)


def test_json_round_trip():
    params, plan = saved_plan()
    assert jshard.plan_from_json(plan.to_json(), params, MESH) == plan


def test_a_plan_of_version_1_opens():
    params, plan = saved_plan()
    text = (ROOT / "tests" / "fixtures" / "plan_v1.json").read_text()
    assert jshard.plan_from_json(text, params, MESH) == plan


def test_json_that_does_not_fit_is_refused():
    params, plan = saved_plan()
    text = plan.to_json()
    for arguments, message in [
        ((text[:50], params, MESH), "not a whole saved plan"),
        ((json.dumps({**json.loads(text), "version": 99}), params, MESH), "version 99"),
        ((text, params, AbstractMesh((1, 8, 1), AXES)), "made for the mesh"),
        ((text, {"layers": params["layers"]}, MESH), "key is absent here"),
    ]:
        with pytest.raises(jshard.ShardingError, match=message):
            jshard.plan_from_json(*arguments)
