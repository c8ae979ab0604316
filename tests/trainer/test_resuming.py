"""A folder that is used again loses nothing, and is not taken for another run's."""

import functools
import json
import shutil
from pathlib import Path

import grain
import numpy as np
import optax
import pytest

import jshard
import jshard.data
from jshard.checkpoints import Checkpoints
from jshard.checkpoints.retention import Retention, retention_of
from jshard.scripts.main import app
from jshard.trainer import identity, memory
from jshard.utils.defaults import KEEP
from tests.released.surface import run
from tests.scripts.runs import rows, saved_steps, snapshot
from tests.trainer import toy

TRAIN = "jshard train --layers 1 --batch 8 --seq 16 --no-plot --json"


def command(line):
    """It lets the error through."""
    return run(line, functools.partial(app, standalone_mode=False))


def examples(size):
    def example(i):
        return {name: x[0] for name, x in toy.batch_at(int(i)).items()}

    return grain.MapDataset.range(64).map(example).batch(size)


def test_a_finished_run_is_not_the_result_of_other_data_or_another_rate(tmp_path):
    def warming(peak):
        return optax.adam(optax.linear_schedule(0, peak, 100))

    toy.train(examples(8), tx=warming(1e-2), out=tmp_path, steps=2)
    before = snapshot(tmp_path)
    for options, message in [
        ({"tx": warming(2e-2)}, "finished run with other settings"),
        ({"batches": examples(8)[1:]}, "another first batch: x holds other values"),
        ({"batches": examples(4), "steps": 4}, r"shape \(8, 8\) there, and \(4, 8\) here"),
    ]:
        same = {"batches": examples(8), "tx": warming(1e-2), "steps": 2}
        with pytest.raises(jshard.ShardingError, match=message):
            toy.train(**same | options, out=tmp_path)
    assert snapshot(tmp_path) == before
    assert toy.train(examples(8), tx=warming(1e-2), out=tmp_path, steps=2).step == 2
    assert toy.train(examples(8), tx=warming(2e-2), out=tmp_path, steps=3).step == 3


def test_rounding_does_not_make_a_batch_another():
    batch = toy.batch_at(0) | {"ids": np.arange(8)}
    own = identity.of_batch(batch)
    rounded = batch | {"x": batch["x"] * (1 + 1e-6), "ids": np.arange(8, dtype=np.uint16)}
    assert not identity.batch_difference(own, identity.of_batch(rounded))
    assert "ids" in identity.batch_difference(own, identity.of_batch({"ids": batch["ids"][::-1]}))


def test_a_save_that_is_due_outlives_the_users_errors_and_keep_is_remembered(tmp_path):
    def fail_at_2(_, row):
        assert row["step"] != 2, "the callback's"

    def fail(_):
        raise RuntimeError("the validation's")

    def random_batch(_):  # Such data cannot be known again, and must still resume.
        return toy.batch_at(np.random.default_rng().integers(10**6))

    options = {"batches": random_batch, "out": tmp_path, "save_every": 1}
    with pytest.raises(AssertionError, match="the callback's"):
        toy.train(callbacks=fail_at_2, keep=100, **options)
    assert saved_steps(tmp_path) == [1, 2]
    with pytest.raises(RuntimeError, match="the validation's"):
        toy.train(validation=fail, validate_every=5, **options)
    assert saved_steps(tmp_path) == [row["step"] for row in rows(tmp_path)] == [1, 2, 3, 4, 5]

    # As if it had been killed while it validated.
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines[:4]))
    toy.train(steps=5, **options)
    assert rows(tmp_path)[4] == json.loads(lines[4])


def test_what_an_earlier_release_kept_stays(tmp_path):
    assert retention_of(tmp_path, [1, 2, 3], KEEP).kept([1, 2, 3, 4], {}) == [2, 3, 4]
    assert retention_of(tmp_path, [1, 2, 3, 4], KEEP).kept([*range(1, 10)], {}) == [
        1,
        2,
        3,
        4,
        7,
        8,
        9,
    ]
    assert retention_of(tmp_path, [1, 2, 3, 4], 3) == Retention(3)


@pytest.mark.slow
def test_the_command_follows_a_moved_folder_and_refuses_a_sweep_into_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(f"{TRAIN} --steps 4 --save-every 1 --keep 9 --lr 0.01 --out a")
    shutil.move("a", "b")
    with pytest.raises(jshard.ShardingError, match=r"--learning-rate: 0\.01 there, 0\.02 here"):
        command("jshard train --config b/config.toml --lr 0.02")
    assert json.loads(run("jshard train --config b/config.toml --json"))["resumed_from"] == 4
    run(f"{TRAIN} --steps 5 --out b")
    assert (Path("a").exists(), saved_steps(Path("b"))) == (False, [1, 2, 3, 4, 5])


@pytest.mark.parametrize(
    "call",
    [
        lambda: toy.train(out="hdfs://cluster/run"),
        lambda: toy.train(out=Path("az://bucket/run")),
        lambda: Checkpoints("hdfs://cluster/run"),
        lambda: jshard.data.read("a.txt", seq=1, cache="s3://bucket/tokens"),
        lambda: command(f"{TRAIN} --out az://bucket/run"),
        lambda: command(f"{TRAIN} --compile-cache gs://bucket/steps"),
        lambda: command("jshard export --out az://bucket/model"),
    ],
)
def test_a_url_never_becomes_a_local_folder(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jshard.ShardingError, match=r"is a URL|but not \w+://"):
        call()
    assert not list(tmp_path.iterdir())


def test_a_datasets_batches_go_on_at_the_same_sequence_in_another_size(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(256))
    dataset = jshard.data.read(tmp_path / "a.npy", seq=2, cache=tmp_path / "tokens")
    seen = []

    def train(batches, steps):
        def loss(w, batch, _):
            return jshard.Output(w["w"].sum(), {"first": batch["tokens"][:, 0]})

        options = {"out": tmp_path / "run", "callbacks": lambda _, row: seen.extend(row["first"])}
        toy.train(batches, loss=loss, weights={"w": np.ones(2)}, steps=steps, **options)

    train(dataset.batches(16), 4)
    train(dataset.batches(8), 6)
    assert seen == dataset.batches(80)[0]["tokens"][:, 0].tolist()
    with pytest.raises(jshard.ShardingError, match="different dataset"):
        train(dataset.batches(8, seed=1), 7)


def test_a_function_may_make_each_batch_from_the_state(tmp_path):
    seen = []

    def batches(step, state):
        seen.append((step, int(state.step)))
        return toy.batch_at(step)

    for steps in (2, 4):
        toy.train(batches, out=tmp_path, steps=steps)
    assert seen == [(i, i) for i in range(4)]


def test_running_out_of_memory_names_pythons_arguments(monkeypatch):
    def batches(_):
        return {"x": np.ones((4096, 8), "f"), "y": np.ones((4096, 4), "f")}

    monkeypatch.setattr(memory, "device_memory", lambda plan: 2**18)
    with pytest.raises(jshard.ShardingError, match=r"It would fit with microbatches=\d+,"):
        toy.train(batches)
