"""Solved plans as JSON and as rules, and hardware profiles as files."""

import json

import pytest
from jax.sharding import PartitionSpec as P

import jshard
from jshard.sharding.plan.rules_file import read_rules_file
from tests.helpers import ROOT
from tests.solver.cases import mesh, mlp_loss, mlp_shapes, shape

FIXTURES, MESH = ROOT / "tests" / "fixtures", mesh(replica=2, data=2, model=2)
H100 = jshard.HARDWARE["h100"]


def layouts(plan):
    weights = [(p.path, p.stored, p.used) for p in plan.placements]
    pins = [(rule.pattern, plan.axes.sharding(rule.spec)) for rule in plan.activations]
    return plan.axes, plan.zero, plan.microbatches, weights, pins


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (2044, {"overrides": {"down": P("model", "data")}, "no_zero": "up", "zero": 2}),
        (2**17, {"microbatches": 2}),
    ],
)
def test_a_solved_plan_comes_back_from_json_and_from_its_rules(tmp_path, rows, options):
    plan = jshard.solve(mlp_loss, mlp_shapes(), shape(rows, 1024), MESH, **options)
    assert {jshard.plan_from_json(plan.to_json(), mlp_shapes(), MESH)} == {plan}
    (tmp_path / "rules.toml").write_text(plan.to_rules())
    table, settings = read_rules_file(tmp_path / "rules.toml")
    assert settings.pop("mesh") == "replica=2,data=2,model=2"
    again = jshard.make_plan(mlp_shapes(), MESH, overrides=table, **settings)
    assert layouts(again) == layouts(plan)


def test_rules_fold_the_layers_that_agree_and_keep_odd_paths_as_text(tmp_path):
    params = {"layers": [{"w": shape(8, 8), "b": shape(8)}] * 3, 'a"\n\x7f=é': shape(8)}
    plan = jshard.make_plan(params, MESH, {"layers/1/w": P("model", None)})
    (tmp_path / "rules.toml").write_text(plan.to_rules(), encoding="utf-8")
    keys = ['a"\n\x7f=é', "layers/*/b", "layers/0/w", "layers/1/w", "layers/2/w"]
    assert list(jshard.read_rules(tmp_path / "rules.toml")) == keys


def test_a_plan_of_version_2_opens():
    plan = jshard.plan_from_json((FIXTURES / "plan_v2.json").read_text(), mlp_shapes(), MESH)
    saved = json.loads((FIXTURES / "plan_v2.json").read_text())
    assert json.loads(plan.to_json()) == saved
    assert (plan.axes.batch_shards, plan.activations[0].role) == (8, "in")
    assert "up: forward" in str(plan.prediction)


def test_a_rules_file_of_version_2_opens():
    table, settings = read_rules_file(FIXTURES / "rules_v2.toml")
    assert settings == {"mesh": "replica=2,data=2,model=2", "zero": 3, "microbatches": 2}
    assert (table[":rows"], table["up"]) == (P(("replica", "data", "model")), P(None, None))
    assert table["up:in"] == P(("replica", "data", "model"), None)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("zero = '3'", "a whole number"),
        ("microbatches = 0", "out of range"),
        ("zeros = 3", "not one of mesh"),
        ("no_zero = [1]", "patterns"),
    ],
)
def test_a_bad_layout_is_named(tmp_path, layout, message):
    (tmp_path / "rules.toml").write_text(f"version = 2\n[layout]\n{layout}\n[rules]")
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.read_rules(tmp_path / "rules.toml")
