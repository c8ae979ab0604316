"""Solved plans as JSON and as rules, and hardware profiles as files."""

import dataclasses
import json

import jax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
from jshard.hardware.profiles import find_hardware
from jshard.sharding.rules_file import read_rules_file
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
    assert {**json.loads(plan.to_json()), "version": 2} == saved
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


def test_a_profile_of_version_1_opens_and_one_may_name_only_what_differs(tmp_path):
    saved = json.loads((FIXTURES / "hardware_v1.json").read_text())
    opened = json.loads(find_hardware(FIXTURES / "hardware_v1.json").to_json())
    assert {name: opened[name] for name in saved} == saved
    (tmp_path / "ours.json").write_text('\ufeff{"base": "a100", "memory_bytes": 4e10}', "utf-8")
    ours = dataclasses.replace(jshard.HARDWARE["a100"], name="ours", memory_bytes=4 * 10**10)
    assert find_hardware(str(tmp_path / "ours.json")) == ours


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"matmul_flop": 1}', "nearest are matmul_flops"),
        ('{"matmul_flops": "1"}', "cannot be '1'"),
        ('{"matmul_flops": 0}', "positive"),
        ('{"matmul_flops": NaN}', "positive"),
        ('{"gpus_per_host": 2.5}', "cannot be 2.5"),
        ('{"gpus_per_host": true}', "cannot be True"),
        ('{"base": "v100"}', "not one of"),
        ('{"version": 2}', "version 2"),
        ("[]", "not a JSON object"),
        (" " * 2**17, "longer than"),
    ],
    ids=range(10),
)
def test_a_bad_profile_is_named(tmp_path, text, message):
    (tmp_path / "gpu.json").write_text(text)
    with pytest.raises(jshard.ShardingError, match=f"gpu.json.*{message}"):
        find_hardware(tmp_path / "gpu.json")


def test_measured_rates_follow_from_the_timings(monkeypatch):
    times = iter([1e-3, 2e-3, 1e-4, 1.1e-3])
    monkeypatch.setattr("jshard.hardware.measure._seconds", lambda *_: next(times))
    found = jshard.measure_hardware(jax.devices()[:4])
    assert found.matmul_flops == pytest.approx(2 * 256**3 / 1e-3)
    assert found.memory_bandwidth == pytest.approx(2 * 2**20 / 2e-3)
    assert (found.collective_latency, found.gpus_per_host) == (1e-4, 4)
    assert found.host_bandwidth == pytest.approx(2**19 * 3 / 4 / 1e-3)
    assert found.network_bandwidth == H100.network_bandwidth
