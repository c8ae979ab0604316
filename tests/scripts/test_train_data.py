"""What `jshard train` does with chats, epochs and mixtures."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.data
import jshard.models
import jshard.trainer
from jshard.models.finetuning.data import read_data
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job
from jshard.models.finetuning.train_flags import TrainFlags
from tests.data.samples import CLOSE, TEMPLATE, chat, json_lines, write, write_tokenizer
from tests.released.surface import run
from tests.scripts.runs import rows

CHATS = [chat(f"Q{i}", "A" * (i % 9), *["R", "B"] * (i % 2)) for i in range(11)]
TRAIN = "jshard train --model base --data a.jsonl --seq 64 --batch 8 --no-plot --json"


@pytest.fixture(autouse=True)
def _in_a_folder_of_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write("a.jsonl", json_lines(CHATS))


@pytest.fixture
def base():
    """Its positions are learned, so a chat's loss shows whether they start again with it."""
    model = jshard.models.create("gpt2-tiny", layers=1)
    model = jshard.models.grow_vocabulary(model, 260)
    jshard.models.export(model, "base", tokenizer=write_tokenizer("tokenizer"))
    return model


def loss_one_at_a_time(model, records):
    template = jshard.data.load_template(jshard.data.load_tokenizer("base"))
    encoded = [jshard.data.encode_chat(record, template) for record in records]
    tokens, mask = (
        np.stack([np.pad(x, (0, 64 - len(x))) for x in xs]) for xs in zip(*encoded, strict=True)
    )
    mean = jax.jit(jshard.models.loss)(model, {"tokens": tokens, "mask": mask})
    return float(mean.total / mean.count)


@pytest.mark.slow
def test_epochs_of_packed_chats_have_the_loss_of_each_chat_alone(base):
    write("held.jsonl", json_lines(CHATS[:5]))
    flags = "--validation-data held.jsonl --lr 1e-12 --mesh data=4,model=2 --microbatches 2"
    summary = json.loads(run(f"{TRAIN} {flags} --epochs 2 --out run"))
    assert summary["data"]["chats"] == len(CHATS) > summary["data"]["sequences"]
    assert summary["steps"] == 2 * -(-summary["data"]["sequences"] // 8) == 2
    for row in rows(Path("run")):
        assert row["loss"] == pytest.approx(loss_one_at_a_time(base, CHATS), abs=1e-5)
    assert row["validation_loss"] == pytest.approx(loss_one_at_a_time(base, CHATS[:5]), abs=1e-5)
    assert json.loads(Path("run/run.json").read_text())["notes"]["ends"] == [CLOSE]
    again = run("jshard train --config run/config.toml --epochs 3 --json")
    assert json.loads(again)["steps"] == 3


def test_a_dataset_of_chats_trains_from_python(base):
    batches = jshard.data.read("a.jsonl", "base", seq=64).batches(8, epochs=3)
    plan = jshard.make_plan(base, jshard.make_mesh(data=8))
    before = loss_one_at_a_time(base, CHATS)
    state = jshard.trainer.train(
        jshard.models.loss, base, optax.sgd(0.1), plan, batches, steps=len(batches)
    )
    assert loss_one_at_a_time(state.params, CHATS) < before - 0.1


def test_a_preview_marks_the_targets_and_trains_nothing(base):
    write("a.jsonl", json_lines([chat("Q\x1b[2J", "A"), chat("Q", "A" * 99), chat("Q", "unseen")]))
    text = run(f"{TRAIN.removesuffix(' --json')} --preview 2 --out run")
    assert "assistant\n⟦A<|close|>⟧" in text
    assert "a.jsonl, line 2: 64 tokens, cut from 122" in text
    assert "\x1b" not in text
    assert "unseen" not in text
    assert not Path("run").exists()
    (example,) = json.loads(run(f"{TRAIN} --preview 1"))["examples"]
    assert np.compress(example["mask"], example["tokens"]).tolist() == [32, CLOSE]


def read(model="base", **flags):
    mesh = jshard.make_mesh(data=1, devices=jax.devices()[:1])
    job = make_job(JobFlags(model, batch=40, seq=64), mesh)
    return job, read_data(job, TrainFlags(**flags))


def test_chats_and_text_are_mixed_by_weight_and_the_run_notes_both_ends(base):
    template = write("own.jinja", TEMPLATE)
    data = [write("b.txt", "words " * 999), "a.jsonl"]
    job, found = read(data=data, data_weights="1,3", chat_template=template)
    batch = found.batches(job.batch)[0]
    assert int(batch["mask"].all(axis=1).sum()) == 10
    assert found.batches(1).notes["ends"] == [259, CLOSE]
    assert found.notes["chat_template"] == {"default": TEMPLATE}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"epochs": 1, "steps": 5}, "--epochs or --steps"),
        ({"epochs": 1, "data_weights": "1"}, "has no --epochs"),
        ({"data_weights": "1,2"}, "2 weights were given for 1"),
        ({"data_weights": "half"}, "must be numbers"),
        ({"end_of_text": 3}, "A chat ends as its template says"),
        ({"model": "llama-tiny"}, r"a\.jsonl, line 1 is a chat\. bytes has no chat template"),
    ],
)
def test_flags_that_do_not_fit_the_data_are_refused(flags, message, base):
    with pytest.raises(jshard.ShardingError, match=message):
        read(data=["a.jsonl"], **flags)


@pytest.mark.hub
def test_smollm2s_loss_on_packed_chats_is_transformers_on_each_alone():
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    records = [
        chat("Name a colour.", "Blue.", "Another?", "Green, like grass.", system="Be brief."),
        chat("What is 12 + 30?", "It is 42.", system="Add."),
        chat("Translate 'cat'.", "Le chat 🐈", system="French."),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total = count = 0
    for record in records:
        messages = [{"role": "system", "content": record["system"]}, *record["messages"]]
        ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])
        labels = torch.full_like(ids, -100)
        for i in range(2, len(messages), 2):
            options = {"add_generation_prompt": True, "return_dict": False}
            start = len(tokenizer.apply_chat_template(messages[:i], **options))
            stop = ids[0].tolist().index(tokenizer.eos_token_id, start) + 1
            labels[0, start:stop] = ids[0, start:stop]
        with torch.no_grad():
            loss, targets = reference(ids, labels=labels).loss.item(), int((labels >= 0).sum())
        total, count = total + loss * targets, count + targets
    del reference

    data = TrainFlags(data=[write("a.jsonl", json_lines(records))])
    for sizes in ({"data": 1, "model": 1}, {"data": 2, "model": 3}):
        mesh = jshard.make_mesh(**sizes, devices=jax.devices()[: sizes["data"] * sizes["model"]])
        job = make_job(JobFlags(name, batch=2, seq=72, scan=True), mesh)
        packed = read_data(job, data)
        assert (len(packed), packed.counts["targets"]) == (2, count)
        params = jshard.models.load(name, dtype="float32", plan=job.plan, scan=True)
        found = jshard.models.evaluate(params, packed.validation_batches(2), job.plan)["loss"]
        print(f"{sizes}: {found} against {total / count}")
        assert found == pytest.approx(total / count, abs=1e-4)
