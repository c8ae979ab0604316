"""DPO: its records, its steps on every axis, and the reference that a run keeps."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jshard
import jshard.models
from jshard.models import finetune
from jshard.models.finetuning.data import read_data
from jshard.models.finetuning.train_flags import TrainFlags
from tests.data.samples import json_lines, marked, write
from tests.objectives.samples import PAIRS, alone, from_whole_logits, said
from tests.released.surface import run
from tests.scripts.runs import numbers, rows, snapshot, tiny_job

# Each step has all of the pairs, so their order does not matter.
PLAIN = {"objective": "dpo", "data": "pairs.jsonl", "batch": 8, "seq": 64, "plot": False}
PLAIN |= {"lr": 1e-3, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "clip": 0}


@pytest.fixture(autouse=True)
def _pairs():
    write("pairs.jsonl", json_lines(PAIRS))


def read(base, records, **flags):
    job = tiny_job(model=base, layers=None, objective="dpo", **{"seq": 96} | flags)
    return read_data(job, TrainFlags(data=[write("a.jsonl", json_lines(records))]))


def texts(base, pairs):
    tokenizer, batch = jshard.data.load_tokenizer(base), pairs.validation_batches(1)[0]
    places = [x[x >= 0] for x in batch["branches"][0]]
    return [marked(tokenizer, batch["tokens"][0, x], batch["mask"][0, x]) for x in places]


Q, GOOD, BAD = said("user", "Q"), said("assistant", "A good"), said("assistant", "A bad")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": Q, "chosen": GOOD, "rejected": BAD},
        {"chosen": Q + GOOD, "rejected": Q + BAD},
        {"prompt": "Q", "chosen": Q + GOOD, "rejected": Q + BAD},
        {"prompt": "Q", "chosen": "A good", "rejected": "A bad"},
        {"Question": "Q", "Chosen": "A good", "Rejected": "A bad"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A good"},
            "rejected": {"from": "gpt", "value": "A bad"},
        },
    ],
)
def test_every_layout_gives_the_same_pair(base, record):
    pairs, asked = read(base, [record]), "<|open|>user\nQ<|close|><|open|>assistant\n"
    assert texts(base, pairs) == [f"{asked}⟦A good<|close|>⟧", f"{asked}⟦A bad<|close|>⟧"]
    assert pairs.counts["tokens"] == 19 + len("A good.") + len("bad."), "The prompt is there once."


def test_only_the_turn_that_differs_is_a_target(base):
    before = Q + said("assistant", "Earlier") + Q
    found = texts(base, read(base, [{"chosen": before + GOOD, "rejected": before + BAD}]))
    assert [x.count("⟦") for x in found] == [1, 1]
    assert found[1].endswith("⟦A bad<|close|>⟧")


def test_texts_with_no_prompt_part_where_they_differ(base):
    found = texts(base, read(base, [{"chosen": "Sky is blue", "rejected": "Sky is red"}]))
    assert found[1].endswith("Sky is<|close|><|open|>assistant\n⟦ red<|close|>⟧")


def test_a_pair_that_is_cut_until_it_is_the_same_is_counted_and_left_out(base, capsys):
    late = {"prompt": "Q", "chosen": "x" * 30 + "a", "rejected": "x" * 30 + "b"}
    long = {"prompt": "Q", "chosen": "a" * 30, "rejected": "b"}
    for flags in ({"seq": 40}, {"max_tokens": 21}):
        pairs = read(base, [long, late], **flags)
        assert (len(pairs), pairs.counts["same"], pairs.counts["cut"]) == (1, 1, 1)
        assert texts(base, pairs)[0].endswith(f"⟦{'a' * 21}⟧")
        assert "kept: 1 pair, first at a.jsonl, line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "records", "message"),
    [
        ({"objective": "sft"}, PAIRS, "--objective dpo"),
        ({"objective": "dop"}, PAIRS, "is not sft, dpo, grpo"),
        ({"objective": "sft", "beta": 0.2}, PAIRS, "--beta is for --objective dpo"),
        ({"group": 4}, PAIRS, "--group is for --objective grpo"),
        ({"lora_dropout": 0.1}, PAIRS, "--lora-dropout is for --objective sft"),
        ({"beta": 0}, PAIRS, "learns nothing"),
        ({}, [PAIRS[0], {"prompt": "Q", "chosen": "A"}], "line 2: It has no field 'rejected'"),
        ({}, [{"prompt": "Q", "chosen": "A", "rejected": "A"}], "two answers that differ"),
        ({}, [{"text": "Q"}], "no field 'chosen'"),
    ],
)
def test_bad_input(base, flags, records, message):
    write("pairs.jsonl", json_lines(records))
    with pytest.raises(jshard.ShardingError, match=message):
        finetune(model=base, **PLAIN | flags)


@functools.cache
def plain_losses(base, lora_rank):
    """Two whole models, and each answer in a row of its own."""
    reference = model = jshard.models.load(base)
    if lora_rank:
        model = jshard.models.add_lora(model, rank=lora_rank)
    sides = [alone(base, PAIRS, side) for side in ("chosen", "rejected")]
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def preference(model):
        chosen, rejected = (from_whole_logits(model, *side).sum(1) for side in sides)
        return chosen - rejected

    def loss(params):
        margin = preference(nnx.merge(graph, params, rest)) - preference(reference)
        return -jax.nn.log_sigmoid(0.1 * margin).mean()

    @jax.jit
    def step(params, state):
        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = tx.update(gradients, state)
        return value, optax.apply_updates(params, updates), state

    tx, losses = optax.adam(1e-3, b2=0.95), []
    state = tx.init(params)
    for _ in range(5):
        value, params, state = step(params, state)
        losses.append(float(value))
    return losses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "lora_rank"),
    [("data=2,context=2,model=2", 4), ("stage=2,replica=2,data=2", None)],
)
def test_five_steps_equal_the_plain_definition(base, mesh, lora_rank):
    finetune(model=base, mesh=mesh, lora_rank=lora_rank, steps=5, out="run", save_every=0, **PLAIN)
    found, expected = rows(Path("run")), plain_losses(base, lora_rank)
    assert expected[-1] < expected[0] - 0.05
    np.testing.assert_allclose([row["loss"] for row in found], expected, atol=1e-4)
    assert found[-1]["accuracy"] == 1
    assert found[-1]["margin"] > 0
    assert Path("run/reference.npz").exists() == (lora_rank is None)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_reference_and_eval_sees_what_it_learned(base, capsys):
    flags = PLAIN | {"model": base, "cpu_devices": 1, "batch": 4, "tensorboard": False}
    finetune(steps=4, out="whole", save_every=0, **flags)
    finetune(steps=2, out="run", **flags)
    assert "Computing the reference" in capsys.readouterr().err
    before, other = snapshot(Path("run")), write("other.jsonl", json_lines(PAIRS[1:]))
    with pytest.raises(jshard.ShardingError, match="different dataset"):
        finetune(steps=4, out="run", **flags | {"data": other})
    assert snapshot(Path("run")) == before
    finetune(steps=4, out="run", **flags)
    assert "Computing the reference" not in capsys.readouterr().err
    assert numbers(Path("run")) == numbers(Path("whole"))

    found = json.loads(run("jshard eval --model run --data pairs.jsonl --objective dpo --json"))
    model, sides = (
        jshard.models.load("run"),
        [alone(base, PAIRS, x) for x in ("chosen", "rejected")],
    )
    chosen, rejected = (
        np.sum(np.array(jax.jit(from_whole_logits)(model, *side)), 1) for side in sides
    )
    assert found["targets"] == sides[0][1].sum()
    assert found["loss"] == pytest.approx(-chosen.sum() / found["targets"], abs=1e-4)
    assert found["margin"] == pytest.approx((chosen - rejected).mean(), abs=1e-3)
    assert found["preferred"] == (chosen > rejected).mean()


def test_with_no_objective_they_are_refused_even_if_there_is_no_template():
    with pytest.raises(jshard.ShardingError, match=r"line 1: .* Give --objective dpo"):
        jshard.data.read(write("pairs.jsonl", json_lines(PAIRS)), seq=8)
