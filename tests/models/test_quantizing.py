"""Frozen weights in int8 and int4."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jshard
import jshard.trainer
from jshard import models
from jshard.models.layers.linear import widened
from jshard.models.lora import merged
from jshard.models.quantizing import quantized
from tests.data.samples import write
from tests.helpers import assert_close, random, sharded_run, share, token_batches
from tests.models.checkpoints import write_chat_tokenizer, write_checkpoint
from tests.released.surface import run
from tests.scripts.runs import numbers

TOKENS = np.arange(16).reshape(2, 8)


def logits(model):
    return jax.jit(lambda model: model(TOKENS))(model)


@pytest.mark.parametrize(("kind", "most"), [("int8", 127), ("int4", 7)])
def test_it_is_closer_than_plain_rounding_with_the_same_groups(kind, most):
    x = random(128, 96) * np.exp(random(1, 96))
    x[:64, 0] = 0
    integers, scales = quantized(jnp.asarray(x), kind, 0, "float32")
    assert (str(integers.dtype), scales.shape) == (kind, (2, 96))
    groups = x.reshape(2, 64, 96)
    step = np.maximum(np.abs(groups).max(1, keepdims=True) / most, 1e-30)
    plain = np.square(np.round(groups / step) * step - groups).sum()
    found = np.square(widened(np.asarray(integers), np.asarray(scales), np) - x).sum()
    assert found < plain * (0.8 if kind == "int4" else 1.05)


def test_loading_gives_the_same_bits_on_any_mesh_in_shards(tmp_path):
    folder = write_checkpoint(tmp_path)
    whole = models.quantize(models.load(folder, scan=True), "int4")
    mesh = jshard.make_mesh(data=4, model=2)
    sharded = models.load(folder, scan=True, mesh=mesh, quantize="int4")
    assert_close(*(jax.tree.map(lambda x: np.asarray(x, "f4"), x) for x in (sharded, whole)), 0)
    kernel = sharded.layers.mlp.up.kernel[...]
    assert (kernel.dtype, share(kernel)) == (jnp.int4, 8)
    assert not jshard.make_plan(sharded, mesh, models.rules(sharded)).trained
    prompts = [[1, 2, 3]]
    assert models.generate(sharded, prompts, max_tokens=4) == models.generate(
        merged(whole), prompts, max_tokens=4
    )
    with pytest.raises(jshard.ShardingError, match="quantize='nf4' is not one of int8, int4"):
        models.load(folder, quantize="nf4")
    with pytest.raises(jshard.ShardingError, match="quantized, so it cannot train"):
        models.add_lora(whole, train="layers/mlp/up/kernel")


def test_a_state_is_born_quantized_with_the_same_bits_and_no_replication(capfd):
    def create():
        return models.quantize(models.create("llama-tiny", layers=1, scan=True), "int8")

    plan = jshard.make_plan(create, jshard.make_mesh(data=4, model=2), models.rules(create))
    found = jshard.init_state(create, optax.sgd(0.1), plan).params
    assert "involuntary full remat" not in capfd.readouterr().err.lower()
    assert_close(found, jax.jit(create)(), 0)


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("preset", "kind", "scan", "sizes"),
    [
        ("llama-tiny", "int4", True, {"data": 4, "model": 2}),
        slow("mixtral-tiny", "int8", False, {"data": 2, "expert": 4}),
        slow("gpt2-tiny", "int4", True, {"stage": 2, "data": 4}),
    ],
)
def test_lora_on_them_trains_as_on_their_widened_values(preset, kind, scan, sizes):
    base = jax.jit(lambda: models.quantize(models.create(preset, layers=2, scan=scan), kind))()
    narrow, wide = (models.add_lora(x, rank=2) for x in (base, merged(base)))
    tx, batches = optax.sgd(0.5), token_batches(200, 2)
    found = []
    for model, mesh in (narrow, sizes), (wide, {"data": 1, "devices": jax.devices()[:1]}):
        options = {"microbatches": 2} if "stage" in sizes else {}
        plan = jshard.make_plan(model, jshard.make_mesh(**mesh), models.rules(model), **options)
        losses, state = sharded_run(models.loss, model, tx, batches, plan)
        found.append((losses, merged(state.params)))
    assert_close(*found)


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_exports_both_ways(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    jax.devices()  # Or the first run's --cpu-devices would decide how many there are.
    Path("base").mkdir()
    write_chat_tokenizer(write_checkpoint(Path("base")))
    write("a.txt", "abc de " * 99)
    flags = {"model": "base", "data": "a.txt", "batch": 2, "seq": 8, "lr": 0.03, "plot": False}
    with pytest.raises(jshard.ShardingError, match="add --lora-rank"):
        models.finetune(**flags, quantize="int4", cpu_devices=1)
    flags |= {"lora_rank": 2, "out": "run"}
    models.finetune(**flags, quantize="int4", steps=2, cpu_devices=2)
    with pytest.raises(jshard.ShardingError, match="--quantize"):
        models.finetune(**flags, steps=3, cpu_devices=1)
    models.finetune(**flags, quantize="int4", steps=3, cpu_devices=1)
    assert len(numbers(Path("run"))) == 3
    run("jshard export run --out whole")
    run("jshard export run --adapter --out adapter")
    expected = logits(models.load("run"))
    assert_close(logits(models.load("whole")), expected)
    base = models.load("base", quantize="int4")
    assert_close(logits(models.load_adapter(base, "adapter")), expected)

    model = models.add_lora(base, rank=2)
    plan = jshard.make_plan(model, jshard.make_mesh(data=2, devices=jax.devices()[:2]))
    given = models.loss, model, optax.sgd(0.1), plan, token_batches(26, 1).__getitem__
    state = jshard.trainer.train(*given, steps=1, out="python")
    assert_close(logits(models.load("python")), logits(state.params))


def test_an_adapter_cannot_replace_a_quantized_matrix(tmp_path):
    base = write_checkpoint(tmp_path)
    tuned = models.add_lora(models.load(base), "q_proj", rank=2, train="**/down/kernel")
    adapter = models.export(tuned, tmp_path / "adapter", adapter=True)
    with pytest.raises(jshard.ShardingError, match="down/kernel, which is quantized"):
        models.load_adapter(models.load(base, quantize="int8"), adapter)
