"""GRPO: its prompts, its calls of the rewards, and runs that learn, resume and fail."""

import json
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jshard
from jshard.models import finetune
from jshard.models.finetuning.data import read_data
from jshard.models.finetuning.objectives.reward_functions import RewardFunctions
from jshard.models.finetuning.train_flags import TrainFlags
from tests.data.samples import json_lines, write
from tests.objectives.samples import said
from tests.scripts.runs import Run, numbers, rows, saved_steps, tiny_job

REWARDS = """
import asyncio, pathlib

def letters(completions, **_):
    return [sum("a" <= x <= "z" for x in text) for text in completions]

def only_odd(completions, odd, **_):
    return [1 if x else None for x in odd]

def echo(**given):
    pathlib.Path("given.txt").write_text(repr(given))
    return [0, 1]

def named(completions, level): return [len(x) for x in level]

loops = set()
async def later(completions, **_):
    await asyncio.sleep(0)
    loops.add(asyncio.get_running_loop())
    return [len(loops), len(completions)]

def raises(**_): return 1 / 0
def exits(**_): raise SystemExit
def short(**_): return [1]
def nan(**_): return [1, float("nan")]
def words(**_): return ["1", "2"]
def nothing(**_): return [None, 1]

def hangs_if_told(completions, **_):
    while pathlib.Path(__file__).with_name("hang").exists():
        pass
    return letters(completions)
"""
FLAGS = {"objective": "grpo", "data": "prompts.jsonl", "layers": 1, "batch": 4, "group": 4}
FLAGS |= {"seq": 32, "max_tokens": 6, "lr": 0.02, "plot": False, "tensorboard": False}


@pytest.fixture(autouse=True)
def _files():
    write("rewards.py", REWARDS)
    write("prompts.jsonl", json_lines({"prompt": "Go" * (i + 1), "odd": i % 2} for i in range(6)))


def read(records, **flags):
    job = tiny_job(objective="grpo", reward=["rewards.py:echo"], seq=64, max_tokens=8, **flags)
    return read_data(job, TrainFlags(data=[write("a.jsonl", json_lines(records))]))


def test_a_reward_is_called_as_trl_calls_it(base):
    asked = said("user", "Q")
    records = [{"prompt": asked, "Answer": 4}, {"prompt": "Q", "level": "hard"}]
    chat, text = read(records, model=base, layers=None).examples
    assert chat.tokens.tolist() == text.tokens.tolist(), "A text is a user's turn."
    reward = RewardFunctions(["rewards.py:echo"])
    assert reward(chat, ["a", "b"], [[1], [2]]) == [[0], [1]]
    assert Path("given.txt").read_text() == repr(
        {
            "Answer": [4, 4],
            "answer": [4, 4],
            "level": [None, None],
            "prompts": [asked] * 2,
            "completions": [said("assistant", "a"), said("assistant", "b")],
            "completion_ids": [[1], [2]],
        }
    )
    reward(text, ["a", "b"], [[1], [2]])
    assert "'prompts': ['Q', 'Q'], 'completions': ['a', 'b']" in Path("given.txt").read_text()


def test_a_reward_may_be_async_or_take_only_some_arguments():
    (prompt,) = read([{"prompt": "Q", "level": "hard"}]).examples
    rewards = RewardFunctions(["rewards.py:later", "rewards.py:named"])
    for _ in range(2):
        assert rewards(prompt, ["a", "b"], [[1], [2]]) == [[1, 4], [2, 4]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", "ZeroDivisionError"),
        ("exits", "SystemExit"),
        ("short", "for 2 completions"),
        ("nan", "gave nan"),
        ("words", "gave '1'"),
        ("nothing", "Every reward gave None"),
    ],
)
def test_a_bad_reward_names_the_prompt(name, message):
    prompt = read([{"prompt": "A"}, {"prompt": "B"}]).examples[1]
    with pytest.raises(jshard.ShardingError, match=message) as caught:
        RewardFunctions([f"rewards.py:{name}"])(prompt, ["a", "b"], [[1], [2]])
    assert "a.jsonl, line 2" in str(caught.value)


def test_a_prompt_with_no_room_for_its_answer_is_counted_and_left_out(capsys):
    prompts = read([{"prompt": "x" * 56}, {"prompt": "x" * 57}])
    assert (len(prompts), prompts.counts["too_long"]) == (1, 1)
    assert "1 prompt, first at a.jsonl, line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "needs --reward"),
        ({"reward": "rewards.py:leters"}, "nearest are letters"),
        ({"reward": "rewards.py:letters", "max_tokens": 32}, "no room for a prompt"),
        ({"reward": "rewards.py:letters", "temperature": 0}, "--temperature"),
        ({"reward": "rewards.py:letters", "field": "task"}, "line 1: It has no task"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(jshard.ShardingError, match=message):
        finetune(cpu_devices=1, **FLAGS | flags)


@pytest.mark.slow
def test_the_reward_rises_and_nothing_compiles_after_the_first_round():
    compiled_at = []

    def note(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled_at.append(len(rows(Path("run"))))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        summary = finetune(
            reward=["rewards.py:letters", "rewards.py:only_odd"],
            **FLAGS | {"mesh": "data=2,model=2", "cpu_devices": 4, "scan": True, "beta": 0.01},
            **{"epochs": 8, "sample_batch": 8, "out": "run", "save_every": 0},
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    found = rows(Path("run"))
    assert set(compiled_at) == {0}
    assert found[0]["reward_letters"] < 1.5 < 4.5 < found[-1]["reward_letters"]
    assert summary["reward"] == found[-1]["reward"]
    assert found[0]["reward_only_odd"] == 1
    assert found[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert found[-1]["kl"] > 0.1


@pytest.mark.slow
def test_two_processes_that_are_killed_and_hang_resume_to_the_same_bits(tmp_path):
    flags = FLAGS | {"data": str(tmp_path / "prompts.jsonl"), "steps": 12, "save_every": 3}
    flags |= {"reward": f"{tmp_path}/rewards.py:hangs_if_told", "cpu_devices": 1}
    config = write(
        tmp_path / "run.toml", "".join(f"{k} = {json.dumps(x)}\n" for k, x in flags.items())
    )
    command, out = ("--config", config, "--processes", 2, "--out"), tmp_path / "run"
    with Run(*command, tmp_path / "whole") as run:
        assert run.ended() == 0, run.stderr
    with Run(*command, out, "--steps", 12, "--hang-timeout", 15) as run:
        run.until(lambda: len(rows(out)) >= 4)
        (tmp_path / "hang").touch()
        assert run.ended() not in (0, -signal.SIGKILL)
        assert "hangs_if_told, on the prompt at" in run.stderr
    (tmp_path / "hang").unlink()
    assert 3 <= saved_steps(out)[-1] < 12
    with Run(*command, out) as run:
        assert run.ended() == 0, run.stderr
    assert numbers(out) == numbers(tmp_path / "whole")
    assert np.ptp([row["reward"] for row in rows(out)]) > 0
