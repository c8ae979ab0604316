"""What a checkpoint's files ask for is done, in training, in generation and in an export."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jshard
import jshard.trainer
from jshard import models
from jshard.models.generation.decoding import Drawn
from jshard.models.generation.stopping import TextStream, until_texts
from jshard.models.hub import read_config
from jshard.nn.self_attention.dropout import dropped_attention
from tests.data.samples import MARKUP, chat, json_lines, write, write_tokenizer
from tests.helpers import random
from tests.models.checkpoints import write_chat_tokenizer, write_checkpoint
from tests.released.surface import run

TOKENS = np.arange(64).reshape(8, 8)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_dropped_attention_is_attention_on_average():
    q, k, v = jnp.array(random(1, 300, 2, 8)), *random(2, 1, 300, 1, 8, seed=1)
    options = {"window": 5, "documents": jnp.arange(300)[None] // 70, "scale": 0.5}
    plain = jshard.nn.attention(q, k, v, causal=True, **options)
    keys = jax.random.split(jax.random.key(0), 64)
    each = jax.jit(
        jax.vmap(
            lambda key, rate: dropped_attention(q, k, v, key=key, rate=rate, **options), (0, None)
        )
    )
    np.testing.assert_allclose(each(keys, 0.0)[0], plain, atol=1e-5)
    errors = each(keys, 0.25) - plain
    # With no bias, the mean of 64 draws is an eighth as far off as one.
    assert 7 < errors.std() / np.sqrt(np.mean(errors.mean(0) ** 2)) < 9


@pytest.mark.parametrize("mesh", [{"data": 4, "model": 2}, {"stage": 2, "data": 4}])
def test_a_checkpoints_dropout_is_on_in_training_and_off_in_validation(mesh, tmp_path):
    model, batch = (
        models.load(write_checkpoint(tmp_path, attention_dropout=0.5)),
        {"tokens": TOKENS},
    )
    plan, found = jshard.make_plan(model, jshard.make_mesh(**mesh), microbatches=2), []
    options = {"rng": jax.random.key(0), "callbacks": lambda _, row: found.append(row)}
    jshard.trainer.train(
        models.loss,
        model,
        optax.sgd(0.0),
        plan,
        lambda _: batch,
        steps=1,
        validation=[batch],
        **options,
    )
    plain = float(jax.jit(models.loss)(model, batch))
    assert found[0]["validation_loss"] == pytest.approx(plain, rel=1e-5)
    assert 1e-3 < abs(found[0]["loss"] - plain) < 1


def test_validation_turns_off_the_dropout_of_linen_and_nnx():
    class Dropping(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.5, deterministic=False)(x)

    def loss(params, x, key):
        x = Dropping().apply({}, x * params["w"], rngs={"dropout": key})
        return jnp.mean(params["dropout"](x, rngs=nnx.Rngs(key)) ** 2)

    params, x, found = {"w": jnp.ones(()), "dropout": nnx.Dropout(0.5)}, np.ones((8, 64), "f"), []
    plan = jshard.make_plan(params, jshard.make_mesh(data=8))
    options = {"rng": jax.random.key(0), "callbacks": lambda _, row: found.append(row)}
    jshard.trainer.train(
        loss, params, optax.sgd(0.0), plan, lambda _: x, steps=1, validation=[x], **options
    )
    assert found[0]["validation_loss"] == 1 < 2 < found[0]["loss"]


def test_gpt2s_three_rates_are_read_and_written():
    rates = {"dropout": 0.1, "embedding_dropout": 0.2, "attention_dropout": 0.3}
    out = models.export(models.create("gpt2-tiny", layers=1, **rates), "out")
    assert json.loads((out / "config.json").read_text())["embd_pdrop"] == 0.2
    assert read_config(out).dropouts == rates


@pytest.mark.hub
def test_a_repetition_penalty_gives_transformers_text(tmp_path):
    import torch
    import transformers

    write_checkpoint(tmp_path, eos_token_id=None)
    write("generation_config.json", json.dumps({"repetition_penalty": 1.3}))
    peer, prompts = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), [[5, 6, 7], [9]]
    expected = [
        peer.generate(torch.tensor([x]), max_new_tokens=30)[0, len(x) :].tolist() for x in prompts
    ]
    model = models.load(tmp_path)
    assert models.generate(model, prompts, max_tokens=30) == expected
    assert models.generate(model, prompts, max_tokens=30, repetition_penalty=1) != expected


@pytest.mark.hub
def test_banned_tokens_and_a_least_length_give_transformers_text(tmp_path):
    import torch
    import transformers

    write_checkpoint(tmp_path, eos_token_id=None)
    model, prompt = models.load(tmp_path), [5, 6, 7]
    (plain,) = models.generate(model, [prompt], max_tokens=20)
    for settings in (
        {"no_repeat_ngram_size": 1, "sequence_bias": [[[7, 11], 50.0]]},
        {"no_repeat_ngram_size": 2, "sequence_bias": [[[3], 50.0]]},
        {"suppress_tokens": plain[2:3], "begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[1:3]]},
        {"eos_token_id": plain[1], "min_new_tokens": 20},
        {"eos_token_id": plain[1], "min_length": 23},
    ):
        write("generation_config.json", json.dumps(settings))
        peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = peer.generate(torch.tensor([prompt]), max_new_tokens=20)[0, 3:].tolist()
        assert models.generate(model, [prompt], max_tokens=20) == [expected] != [plain], settings


def test_a_stop_of_several_tokens_ends_its_own_text_and_is_never_shown():
    texts, going = [b"a Q b Q: c", b"no Q"], {0, 1}
    tokens = ((i, x[n]) for n in range(10) for i, x in enumerate(texts) if i in going and x[n:])
    streams = [TextStream(lambda x: bytes(x).decode(), []) for _ in texts]
    pieces = list(until_texts(tokens, streams, ["Q:"], going))
    assert ["".join(x for i, x in pieces if i == row) for row in range(2)] == ["a Q b ", "no Q"]
    assert going == {1}


def test_markup_is_shown_and_a_text_can_stop_it(tmp_path, monkeypatch):
    write_chat_tokenizer(write_checkpoint(tmp_path))
    written = [Drawn(0, token, 0.0) for token in (28, 7, 28, 26, 14, 10, 27, 0)]
    monkeypatch.setattr("jshard.models.generation.generate.new_tokens", lambda *_: iter([written]))
    model, command = models.load(tmp_path), f"jshard generate --model {tmp_path} --prompt a --json"
    assert models.generate(model, "a", tokenizer=tmp_path) == " <turn> h <turn> o k"
    assert models.generate(model, "a", tokenizer=tmp_path, stop=["o k", "z"]) == " <turn> h <turn> "
    assert json.loads(run(f"{command} --stop urn"))["text"] == " <t"


@pytest.mark.parametrize(("stated", "length", "factor"), [(32, 256, 8), (128, 256, 8), (32, 64, 4)])
def test_yarn_is_extended_from_its_own_reach_and_an_adapter_keeps_it(
    stated, length, factor, tmp_path
):
    scaling = YARN | {"attention_factor": 1 + 0.1 * np.log(4)}
    base = models.load(
        write_checkpoint(tmp_path, max_position_embeddings=stated, rope_scaling=scaling)
    )
    model = models.add_lora(models.extend_context(base, length), "**/q/kernel", rank=1)
    assert model.config.rope_scaling.factor == factor
    assert model.config.rope_scaling.amplitude == pytest.approx(1 + 0.1 * np.log(factor))
    assert models.load_adapter(base, models.export(model, "a", adapter=True)).config == model.config


def write_base(tied):
    """It never learned its markup, whose rows are alike."""
    model = models.create("llama-tiny", layers=1, vocabulary=260, tied=tied)
    model.embed.embedding[256:260] = model.embed.embedding[256]
    if not tied:
        model.lm_head.kernel[:, 256:260] = model.lm_head.kernel[:, 256:257]
    models.export(model, "base", tokenizer=write_tokenizer("tokenizer"))
    return model


@pytest.mark.hub
@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_to_stop_and_trains_no_other_rows(tied):
    import peft
    import torch

    base = write_base(tied)
    write_tokenizer("grown", [*MARKUP, "<a>", "<b>"])
    write("a.jsonl", json_lines([chat("Q", "<b><a>")] * 8))
    flags = "--lora-rank 2 --grow-vocabulary --tokenizer grown --seq 32 --batch 8 --lr 0.03"
    run(f"jshard train --model base --data a.jsonl {flags} --steps 40 --no-plot --out run")
    assert run("jshard generate --model run --chat --prompt Q") == "<b><a>\n"
    run("jshard export --model run --out merged")
    merged = models.load("merged")
    has_moved = (merged.embed.embedding[:260] != base.embed.embedding[:260]).any(1)
    assert not has_moved[:256].any()

    run("jshard export --model run --adapter --out adapter")
    peer = peft.AutoPeftModelForCausalLM.from_pretrained(Path("adapter").absolute())
    tokens = np.array([[256, 257, 50, 260, 261, 258]])
    np.testing.assert_allclose(
        peer(torch.tensor(tokens)).logits.detach(), merged(tokens), atol=1e-4
    )


def test_the_plan_shows_that_only_new_rows_train():
    write_base(tied=False)
    write_tokenizer("base", [*MARKUP, "<a>", "<b>"])
    plan = json.loads(run("jshard plan --model base --lora-rank 2 --grow-vocabulary --json"))
    trained = {x["path"]: x["shape"] for x in plan["parameters"] if x["trainable"]}
    tables = {path: shape for path, shape in trained.items() if not path.startswith("layers")}
    assert {path: min(shape) for path, shape in tables.items()} == {
        "embed/lora/b": 2,
        "lm_head/lora/a": 2,
    }
