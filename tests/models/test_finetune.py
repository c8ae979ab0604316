"""The command's job from Python, and a run's folder as a model."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.data
import jshard.trainer
from jshard import models
from tests.data.samples import write
from tests.helpers import assert_close
from tests.models.checkpoints import write_chat_tokenizer, write_checkpoint
from tests.released.surface import run
from tests.scripts.runs import numbers

TOKENS = np.arange(16).reshape(2, 8)
SMALL = {"data": "a.txt", "batch": 2, "seq": 8, "lr": 0.03, "plot": False, "cpu_devices": 2}


@pytest.fixture(autouse=True)
def _beside_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("base").mkdir()
    write_chat_tokenizer(write_checkpoint(Path("base")))
    write("a.txt", "abc de " * 99)


def logits(model):
    return jax.jit(lambda model: model(TOKENS))(model)


@pytest.mark.slow
def test_python_and_the_command_share_a_run_and_the_next_begins_from_it():
    first = models.finetune(model=Path("base"), lora_rank=2, steps=3, out="a", **SMALL)
    flags = "--model base --lora-rank 2 --data a.txt --batch 2 --seq 8 --lr 0.03 --cpu-devices 2"
    assert json.loads(run(f"jshard train {flags} --steps 3 --out b --json")).keys() == first.keys()
    assert numbers(Path("a")) == numbers(Path("b"))
    assert models.finetune(config="b/config.toml", steps=4)["resumed_from"] == 3

    run("jshard export a --out merged")
    adapted = models.load("a")
    assert adapted.layers[0].attn.q.lora.a.shape == (32, 2)
    assert_close(logits(adapted), logits(models.load("merged")))
    assert_close(
        logits(models.load("a", scan=True, mesh=jshard.make_mesh(data=8))), logits(adapted)
    )

    for start in ("a", "merged"):
        models.finetune(model=start, lora_rank=1, steps=2, out=f"after {start}", **SMALL)
    np.testing.assert_allclose(numbers(Path("after a")), numbers(Path("after merged")), rtol=1e-4)
    Path("a").rename("gone")
    assert_close(logits(models.load("after a")), logits(models.load("after merged")), atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.add_lora(
            models.load("base", scan=True), rank=2, tokens=[5], dtype="bfloat16"
        ),
        pytest.param(
            lambda: models.extend_context(models.create("llama-tiny", layers=1, seed=3), 1024),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["lora", "preset"],
)
def test_a_run_that_python_wrote_loads_generates_and_exports(build):
    model, batches = build(), jshard.data.read("a.txt", "base", seq=8).batches(8)
    plan = jshard.make_plan(model, jshard.make_mesh(data=8))
    state = jshard.trainer.train(
        models.loss, model, optax.sgd(0.1), plan, batches, steps=2, out="run", tensorboard=False
    )
    trained = jax.tree.map(lambda x: np.asarray(x, np.float32), state.params)
    loaded = models.load("run")
    assert loaded.config == model.config
    assert_close(loaded.restacked(True), trained.restacked(True), atol=0)
    text = json.loads(run("jshard generate --model run --prompt ab --max-tokens 3 --json"))["text"]
    assert models.generate(loaded, "ab", max_tokens=3) == text
    run("jshard export run --out out")
    assert_close(logits(models.load("out")), logits(loaded), atol=1e-4)
    assert jshard.data.load_tokenizer("out").encode("ab") == [26, 0, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"stepz": 3}, "'stepz' is not a flag. The nearest are steps"),
        ({"steps": 1.5}, "steps: .*integer"),
        ({"zero": 4}, "zero: .*3"),
        ({"out": ""}, "--out is empty"),
        ({"cpu_devices": 16}, "comes too late"),
    ],
)
def test_keywords_are_checked_as_flags_are(flags, message):
    with pytest.raises(jshard.ShardingError, match=message):
        models.finetune(**flags)


def test_a_preview_is_returned():
    (example,) = models.finetune(model="base", data=["a.txt"], seq=4, preview=1)["examples"]
    assert example["tokens"] == [26, 0, 1, 2]
