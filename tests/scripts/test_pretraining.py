"""A run from scratch: its length, its course, its milestones, its branches and its budget."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jshard
import jshard.models
from jshard.models import finetune
from jshard.models.finetuning.budget import parse_tokens
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.recipe import make_recipe, preset_or_checkpoint
from jshard.models.finetuning.runs import step_named
from jshard.utils.trees import leaves_with_paths
from tests.data.samples import write
from tests.released.surface import run
from tests.scripts.runs import numbers, rows, saved_steps
from tests.trainer import toy


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def config_alone(preset, **settings):
    jshard.models.export(jshard.models.create(preset, layers=2), "config")
    Path("config/model.safetensors").unlink()
    path = Path("config/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return "config"


@pytest.mark.parametrize(("preset", "of_residuals"), [("llama-tiny", 1), ("gpt2-tiny", 0.5)])
def test_from_scratch_draws_the_weights_as_the_family_does(preset, of_residuals):
    flags = JobFlags(config_alone(preset, initializer_range=0.05), from_scratch=True)
    model = jax.jit(make_recipe(flags, "float32", preset_or_checkpoint(flags)).create)()
    matrices = [(p, x) for p, x in leaves_with_paths(model) if p.endswith(("kernel", "embedding"))]
    assert len(matrices) > 10
    for path, x in matrices:
        expected = 0.05 * (of_residuals if path.endswith(("/o/kernel", "/down/kernel")) else 1)
        assert np.std(x) == pytest.approx(expected, rel=0.05), path


@pytest.mark.slow
def test_a_run_whose_batch_and_mixture_change_resumes_and_branches_to_the_same_bits():
    flags = {"model": config_alone("llama-tiny"), "from_scratch": True}
    flags |= {"data": [write("a.txt", "Aa bb. " * 99), write("b.txt", "12 34; " * 99)]}
    flags |= {"data_weights": "3,1", "data_weights_at": "4=1,3", "batch": 4, "batch_ramp": "2:2"}
    flags |= {"seq": 16, "cpu_devices": 2, "scan": True, "plot": False, "tensorboard": False}
    flags |= {"schedule": "wsd", "warmup_steps": 1, "decay_steps": 1}
    assert finetune(out="whole", tokens=16 * 25, keep=1, keep_every=4, **flags)["steps"] == 8
    assert saved_steps(Path("whole")) == [4, 8]
    finetune(out="run", steps=1, **flags)
    finetune(out="run", tokens=16 * 25, **flags)
    assert numbers(Path("run")) == numbers(Path("whole"))

    decay = "--branch whole --branch-step 4 --decay-steps 3"
    run(f"jshard train --config whole/config.toml --out decayed {decay}")
    found, rates = rows(Path("decayed")), [x["learning_rate"] for x in rows(Path("whole"))]
    assert numbers(Path("decayed"))[:6] == numbers(Path("whole"))[:6]
    shares = [row["learning_rate"] / rates[4] for row in found[4:]]
    np.testing.assert_allclose(shares, [1, 0.7, 0.4, 0.1], rtol=1e-5)
    run("jshard export --model whole --step 4 --out exported")
    assert Path("exported/model.safetensors").exists()


def test_milestones_and_the_best_stay_and_a_resume_remembers_them():
    losses = iter([5, 4, 1, 3, 2, 6, 7, 8, 0, 9])
    options = {"out": "run", "validation": lambda _: next(losses), "validate_every": 1}
    toy.train(steps=7, keep=1, keep_every=4, keep_best=2, **options)
    assert saved_steps(Path("run")) == [3, 4, 5, 7]
    toy.train(steps=10, keep_every=6, **options)
    assert saved_steps(Path("run")) == [3, 4, 9, 10]
    assert step_named("run", "best") == 9


def test_a_step_whose_gradient_spikes_is_skipped(capsys):
    def batches(step):
        return jax.tree.map(lambda x: x * (1000 if step == 2 else 1), toy.batch_at(step))

    skipping = toy.train(batches, steps=3, skip_above=20, out="run")
    assert [row["skipped"] for row in rows(Path("run"))] == [False, False, True]
    assert "which is over skip_above=" in capsys.readouterr().err
    jax.tree.map(np.testing.assert_allclose, skipping.params, toy.train(steps=2).params)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tokens": "many"}, "must be a count"),
        ({"tokens": 99, "steps": 3}, "only one of"),
        ({"batch_ramp": "64"}, "must be like"),
        ({"batch_ramp": "3:2", "layers": 1}, "3"),
        ({"data_weights_at": "5=1"}, "needs --data-weights"),
        ({"decay_steps": 5}, "--schedule wsd"),
        ({"keep_best": 1, "out": "run"}, "needs --held-out"),
        ({"keep_every": 1, "layers": 1}, "--keep-every needs --out"),
        ({"branch": "nowhere", "out": "run"}, "not the folder of a run"),
        ({"out": "ftp://host/run"}, "not ftp://"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(jshard.ShardingError, match=message):
        finetune(**flags)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda *_: None)
    for flags, extra in (({"out": "gs://b/run"}, "gs"), ({"tracker": "wandb"}, "wandb")):
        with pytest.raises(jshard.ShardingError, match=rf"jshard\[{extra}\]"):
            finetune(**flags)


def test_counts_of_tokens():
    texts = ("1500000000000", "1.5T", "1500b", "1.5e12", "1_500_000M", "1,500,000,000,000")
    assert set(map(parse_tokens, texts)) == {15 * 10**11}


def test_plan_gives_the_days_and_the_cost():
    flags = "--model llama3.2-1b --layers 2 --hardware h100 --devices 8 --batch 16 --seq 2048"
    found = json.loads(run(f"jshard plan {flags} --tokens 1e12 --price 2.5 --json"))
    seconds = 1e12 / (16 * 2048) * found["sustained_step_ms"] / 1e3
    expected = seconds / 86400, seconds / 3600 * 8, seconds / 3600 * 8 * 2.5
    assert (found["days"], found["gpu_hours"], found["cost"]) == pytest.approx(expected)
    assert found["days_range"][0] < found["days"] < found["days_range"][1]
    assert 0.2 < found["mfu"] < 0.8
