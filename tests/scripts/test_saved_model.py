"""What a run was told reaches `generate` and `export`. The commands run in this process."""

import io
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jshard
from jshard.data.tokens.tokenizer import load_tokenizer
from jshard.models import export, generate, load, load_adapter
from jshard.scripts.main import app
from tests.helpers import assert_close
from tests.models.checkpoints import TEMPLATE, TENSORS, write_chat_tokenizer, write_checkpoint
from tests.models.hub.test_text_files import end_tokens, read

pytestmark = pytest.mark.slow

TOKENS = np.arange(8)[None]
QUIET = ("--no-plot", "--no-tensorboard", "--compile-cache", "off")


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "jshard.models.finetuning.devices.start_devices", lambda _: jax.devices()[:2]
    )

    def run(*args):
        capsys.readouterr()
        app([*map(str, args), "--json"], standalone_mode=False)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def base(tmp_path):
    (folder := tmp_path / "base").mkdir()
    return write_chat_tokenizer(write_checkpoint(folder, eos_token_id=27))


def train(command, out, *flags, text="abc", steps=2):
    with open("data.jsonl", "w") as file:
        file.write((json.dumps({"text": text}) + "\n") * 20)
    shape = ("--batch", 2, "--seq", 8, "--steps", steps, "--lr", 0.03)
    data = ("--data", "data.jsonl", "--data-cache", "cache")
    return command("train", *data, *shape, *QUIET, "--out", out, *flags)[0]


def logits(model):
    return jax.jit(lambda model: model(TOKENS))(model)


def test_an_adapter_goes_out_of_a_run_and_into_the_next(command, base, tmp_path):
    first = train(command, "run", "--model", base, "--lora-rank", 2, steps=8)
    command("export", "run", "--adapter", "--out", "adapter")
    command("export", "run", "--out", "merged")
    adapted = load_adapter(load(base), "adapter")
    assert_close(logits(adapted), logits(load("merged")))
    assert np.abs(logits(adapted) - logits(load(base))).max() > 0.1

    expected = generate(adapted, "ab", tokenizer=base, max_tokens=4)
    for model in (["--model", "run"], ["--model", "adapter"], ["--adapter", "adapter"]):
        assert (
            command("generate", *model, "--prompt", "ab", "--max-tokens", 4)[0]["text"] == expected
        )
    command("export", "--model", base, "--adapter", "adapter", "--out", "merged again")
    assert_close(logits(load("merged again")), logits(adapted))

    second = train(command, "next", "--model", base, "--adapter", "adapter")
    assert second["first_loss"] < first["first_loss"] - 0.5
    command("export", "--adapter", "next", "--out", "second")
    before, after = (load_file(f"{x}/adapter_model.safetensors") for x in ("adapter", "second"))
    assert all(0 < np.abs(before[name] - after[name]).max() < 0.1 for name in before)

    changed = load(base)
    changed.norm.scale[...] *= 2
    export(changed, "other")
    with pytest.raises(jshard.ShardingError, match="norm/scale"):
        command("export", "run", "--base", "other", "--out", "wrong")


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]], ids=["whole", "lora"])
def test_a_new_end_token_is_grown_for_learned_and_stopped_at(command, base, tmp_path, lora):
    added = {str(29 + i): {"content": f"<{i}>", "special": True} for i in range(102)}
    tokenizer = write_chat_tokenizer(tmp_path / "tokenizer", added_tokens_decoder=added)
    flags = ("--model", base, "--tokenizer", tokenizer, "--end-of-text", 130, *lora)
    with pytest.raises(jshard.ShardingError, match="--grow-vocabulary"):
        train(command, "run", *flags)
    train(command, "run", *flags, "--grow-vocabulary", steps=60)
    command("export", "run", "--out", "out")
    assert read(tmp_path / "out", "config")["vocab_size"] == load_tokenizer("out").size == 131
    assert end_tokens(tmp_path / "out") == [[130, 27]] * 2
    for model in ("run", "out"):
        assert command("generate", "--model", model, "--prompt", "a")[0]["text"].split() == [*"bc"]


def test_a_preset_exports_the_end_token_that_it_was_trained_with(command, tmp_path):
    train(command, "run", "--layers", 1, "--end-of-text", 10)
    command("export", "run", "--out", "out")
    assert end_tokens(tmp_path / "out") == [10, 10]


def test_a_conversation_keeps_its_system_prompt_and_its_turns(command, base, monkeypatch):
    letters = TENSORS["lm_head.weight"] * (np.arange(100) < 26)[:, None]
    write_checkpoint(base, {**TENSORS, "lm_head.weight": letters})
    write_chat_tokenizer(base, chat_template=TEMPLATE)
    flags = ("generate", "--model", base, "--chat", "--system", "be", "--max-tokens", 12)
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n\nso\n"))
    answers = [x["text"] for x in command(*flags)]
    assert answers[0] == command(*flags, "--prompt", "hi")[0]["text"] != ""
    turns = zip(
        ("system", "user", "assistant", "user"), ("be", "hi", answers[0], "so"), strict=True
    )
    chat = [{"role": role, "content": content} for role, content in turns]
    assert answers == generate(load(base), [chat[:2], chat], tokenizer=base, max_tokens=12)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "--prompt", "a", "--system", "be"], "Add --chat"),
        (["generate", "--prompt", "a", "--chat"], "has no chat template"),
        (["generate", "--prompt", "a", "--adapter", "base"], "has no adapter_config.json"),
        (["export", "--adapter", "--out", "out"], "has no LoRA"),
        (["train", "--adapter", "base", "--lora-rank", 2], "has its own targets"),
    ],
)
def test_a_mistake_is_refused(command, base, args, message):
    with pytest.raises(jshard.ShardingError, match=message):
        command(*args, "--model", base)
