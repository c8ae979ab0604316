"""`--entry` brings a user's own model to plan, inspect, bench and check."""

import json

import pytest
from typer.testing import CliRunner

import jshard
from jshard.recognition.attention import matmuls
from jshard.scripts.main import app

SOURCE = """
import jax, numpy as np

def model():
    def init():
        return [jax.random.normal(jax.random.key(i), (8, 8)) / 3 for i in range(2)]

    def loss_fn(layers, batch, key):
        x = batch["x"] + jax.random.normal(key, batch["x"].shape) / 10
        for w in layers:
            x += jax.nn.softmax((x @ w) @ x.mT) @ x
        return (x**2).mean()

    return loss_fn, init, {"x": np.random.default_rng(0).normal(size=(8, 4, 8))}, {}

def short():
    return model()[:3]

def broken():
    return 1 / 0
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own.py").write_text(SOURCE)

    def run(name, *flags, entry="own.py:model"):
        arguments = [name, *(["--entry", entry] if entry else []), *flags, "--json"]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    return run


def test_a_plan_is_saved_and_inspected(command):
    assert command("plan", "--remat", "full", "--save", "plan.toml")["model"] == "own.py:model"
    report = command("inspect", "--rules", "plan.toml")
    assert (report["batch"], report["seq"]) == (8, 4)
    assert sum("own.py:11 runs as" in note for note in report["notes"]) == 2


def test_bench_sets_it_beside_the_model_as_written(command):
    ours, written = command("bench", "--steps", "2")["rows"]
    assert ours["losses"] == pytest.approx(written["losses"], rel=1e-5)
    assert min(ours["step_ms"], written["step_ms"], ours["peak_bytes"]) > 0


def test_check_passes_and_fails_on_a_wrong_rewrite(command, monkeypatch):
    assert command("check", "--remat", "full")["ok"]
    monkeypatch.setattr(matmuls.Scores, "scale", 1.1)
    [check] = command("check")["checks"]
    assert (check["ok"], "differs from the model as written" in check["detail"]) == (False, True)


@pytest.mark.parametrize(
    ("name", "entry", "flags", "message"),
    [
        ("plan", "own.py", [], "must be FILE.py:FUNCTION"),
        ("plan", "absent.py:model", [], "a file that exists"),
        ("plan", "own.py:modle", [], "nearest are model"),
        ("check", "own.py:short", [], "must return loss_fn, init"),
        ("plan", "own.py:broken", [], "ZeroDivisionError"),
        ("plan", "own.py:model", ["--lora-rank", "2"], "--lora-rank does not apply"),
        ("inspect", "own.py:model", ["--program", "decode"], "--program does not apply"),
        ("bench", "own.py:model", ["--suite", "cpu"], "--suite does not apply"),
        ("check", None, ["--mesh", "model=2"], "needs --entry"),
    ],
)
def test_a_mistake_is_named(command, name, entry, flags, message):
    with pytest.raises(jshard.ShardingError, match=message):
        command(name, *flags, entry=entry)
