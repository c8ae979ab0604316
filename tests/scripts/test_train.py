import dataclasses
import json
import math
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jshard
import jshard.models
from jshard.checkpoints import load
from jshard.models.finetuning.optimizers import make_optimizer
from jshard.models.finetuning.recipe import Start
from jshard.models.finetuning.runs import COMMAND
from jshard.models.finetuning.train_flags import TrainFlags
from jshard.models.finetuning.training import train_job as train
from jshard.trainer import loop, memory, record
from jshard.trainer.folder import RunFolder
from jshard.trainer.record import VERSION
from jshard.trainer.reporting.logs import Logs
from jshard.trainer.reporting.plot import plot_loss
from tests.helpers import ROOT, assert_close
from tests.scripts.runs import numbers, rows, saved_steps, snapshot, tiny_job

DOCUMENTS = [f"Document {i} says {'ha' * (i % 7)}." for i in range(40)]


@pytest.fixture(scope="module")
def job():
    return tiny_job(mask_documents=True)


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "a.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in DOCUMENTS))
    run = TrainFlags(folder / "a.jsonl", steps=6, out=folder / "run", save_every=2, keep=2)
    run = dataclasses.replace(run, data_cache=folder / "tokens", plot=False)
    run = dataclasses.replace(run, held_out=0.2, validate_every=4)
    return run, train(job, run)


@pytest.fixture
def run(finished, tmp_path):
    return dataclasses.replace(finished[0], out=shutil.copytree(finished[0].out, tmp_path / "run"))


def last_state(job, out):
    return load(
        out / "checkpoints", jshard.abstract_state(job.create, make_optimizer(1, 1), job.plan)
    )


def test_rows_checkpoints_and_summary(finished):
    run, summary = finished
    found = rows(run.out)
    assert saved_steps(run.out) == [4, 6]
    assert [row["step"] for row in found if "validation_loss" in row] == [4, 6]
    assert found[1]["learning_rate"] == pytest.approx(10 * found[5]["learning_rate"])
    assert all(row["data_wait_s"] > 0 and not row["skipped"] for row in found)
    assert (summary["first_loss"], summary["loss"]) == (found[0]["loss"], found[5]["loss"])


def test_the_validation_loss_is_that_of_the_last_sequences_with_documents_masked(job, finished):
    run, summary = finished
    tokens = np.frombuffer(b"".join(x.encode() + b"\xff" for x in DOCUMENTS), np.uint8)
    sequences = tokens[: len(tokens) // 16 * 16].reshape(-1, 16)
    held = sequences[-math.ceil(len(sequences) / 5) :]
    segments = np.pad(held[:, :-1] == 255, ((0, 0), (1, 0))).cumsum(1)
    model = last_state(job, run.out).state.params
    loss = float(jax.jit(jshard.models.loss)(model, {"tokens": held, "segments": segments}))
    assert summary["validation_loss"] == pytest.approx(loss, rel=1e-5)
    assert summary["validation_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


def test_resuming_takes_the_lost_steps_again_exactly(job, finished, run, capsys, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    shutil.rmtree(run.out / "checkpoints/step-00000006")
    (run.out / "config.toml").write_text("# The user's own.")
    train(job, dataclasses.replace(run, save_every=None))
    told = capsys.readouterr().err
    assert "checkpoint of step 4. The last run reached step 6" in told
    assert "--save-every from 2 to unset" in told
    assert (numbers(run.out), saved_steps(run.out)) == (numbers(finished[0].out), [5, 6])
    assert_close(last_state(job, run.out).state, last_state(job, finished[0].out).state, atol=0)
    assert (run.out / "config.toml").read_text() == "# The user's own."
    assert "steps = 6" in (run.out / "config.saved.toml").read_text()
    board = EventAccumulator(str(run.out / "tensorboard")).Reload()
    shown = [(x.step, x.value) for x in board.Scalars("loss")]
    assert shown == [(row["step"], row["loss"]) for row in rows(run.out)]


def test_a_finished_run_is_left_as_it_is(job, finished, run):
    before = snapshot(run.out)
    summary = train(job, run)
    assert (summary["loss"], summary["resumed_from"]) == (finished[1]["loss"], 6)
    assert snapshot(run.out) == before


def test_another_runs_folder_is_refused_and_left_untouched(job, run, tmp_path):
    def refused(message, job=job, **changes):
        before = snapshot(run.out)
        with pytest.raises(jshard.ShardingError, match=message):
            train(job, dataclasses.replace(run, steps=9, **changes))
        assert snapshot(run.out) == before

    (tmp_path / "b.jsonl").write_text(Path(run.data[0]).read_text().replace("ha", "ho"))
    deeper = tiny_job(mask_documents=True, layers=2)
    refused(r"different model \(layers: 1 there, 2 here", deeper)
    refused(r"different dataset \(digest", data=[tmp_path / "b.jsonl"])
    shutil.rmtree(run.out / "checkpoints")
    refused("different optimizer", optimizer="sgd")
    (run.out / "run.json").write_text("[]")
    refused("files that jshard train did not write")
    (run.out / "run.json").unlink()
    refused("holds another run's metrics")


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_record_of_each_version_is_read(version):
    out = ROOT / f"tests/fixtures/run_v{version}"

    def require(**identity):
        record.require_same_run(out, dataclasses.replace(COMMAND, identity=identity))

    require(model={"layers": 1, "added_since": 0})
    with pytest.raises(jshard.ShardingError, match="--seed: 0 there, 1 here"):
        require(dataset={"--seed": 1})


def test_a_run_of_skipped_steps_stops_with_the_last_good_checkpoint(job, tmp_path, capsys):
    flags = {"learning_rate": 1e30, "save_every": 1, "keep": 1, "max_skipped": 3}
    message = "not finite at step 4, and 3 in a row .* last good checkpoint is of step 1"
    with pytest.raises(jshard.ShardingError, match=message):
        train(job, TrainFlags(out=tmp_path, **flags))
    assert [row["skipped"] for row in rows(tmp_path)] == [False, True, True, True]
    assert "Step 2 is skipped" in capsys.readouterr().err
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(last_state(job, tmp_path).state))


def test_tokens_rewritten_during_a_run_stop_it_with_a_whole_checkpoint(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(4096) % 256)
    job, save = tiny_job(), RunFolder.save

    def save_and_rewrite(*args):
        np.save(tmp_path / "a.npy", np.arange(8))
        return save(*args)

    monkeypatch.setattr(RunFolder, "save", save_and_rewrite)
    with pytest.raises(jshard.ShardingError, match=r"a\.npy has changed"):
        train(job, TrainFlags(tmp_path / "a.npy", out=tmp_path / "run", steps=99, save_every=2))
    assert 2 <= last_state(job, tmp_path / "run").step < 99
    assert not list(tmp_path.glob("run/checkpoints/*.partial*"))


@pytest.mark.slow
def test_a_lora_run_saves_only_what_trains_and_refuses_another_base(tmp_path, monkeypatch):
    def export(seed):
        shutil.rmtree(tmp_path / "base", ignore_errors=True)
        model = jshard.models.create("llama-tiny", layers=1, seed=seed)
        jshard.models.export(model, tmp_path / "base", tokenizer="bytes")

    export(0)
    job = tiny_job(model=str(tmp_path / "base"), layers=None, lora_rank=2)
    run = TrainFlags(steps=4, out=tmp_path / "run", save_every=2, plot=False)
    train(job, run)
    unbroken, last = numbers(run.out), run.out / "checkpoints/step-00000004"
    size = sum(path.stat().st_size for path in last.rglob("*") if path.is_file())
    assert size < (tmp_path / "base/model.safetensors").stat().st_size / 4
    shutil.rmtree(last)
    assert (train(job, run)["resumed_from"], numbers(run.out)) == (2, unbroken)

    samples = job.recipe.start.identity()
    export(1)
    with pytest.raises(jshard.ShardingError, match=r"different model \(first weights"):
        train(job, run)
    monkeypatch.setattr(Start, "identity", lambda _: samples)  # as if they had missed the change
    with pytest.raises(jshard.ShardingError, match="different base model: params/"):
        train(job, run)


def test_too_little_data_is_named(job, tmp_path):
    (tmp_path / "a.txt").write_text("Twenty bytes of it.")
    run = TrainFlags(tmp_path / "a.txt", data_cache=tmp_path)
    with pytest.raises(jshard.ShardingError, match=r"a\.txt has 20 tokens, too few for --held"):
        train(job, dataclasses.replace(run, held_out=0.1))
    with pytest.raises(jshard.ShardingError, match=r"a\.txt has 20 tokens, fewer than one"):
        train(dataclasses.replace(job, seq=32), run)


@pytest.mark.slow
def test_out_of_memory_names_settings_that_then_run(monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda plan: 24 * 2**20)
    flags = {"batch": 8, "seq": 256}
    with pytest.raises(jshard.ShardingError, match=r"there is 24\.0 MiB") as refusal:
        train(tiny_job(**flags), TrainFlags(steps=1))
    count = int(re.search(r"fit with --microbatches (\d+), which", str(refusal.value))[1])
    assert train(tiny_job(**flags, microbatches=count), TrainFlags(steps=1))["steps"] == 1


@pytest.mark.slow
def test_an_allocation_that_fails_gets_advice_too(job, monkeypatch):
    def allocate(*_):
        jax.numpy.zeros(2**60, np.uint8).block_until_ready()

    monkeypatch.setattr(loop.Loop, "train", allocate)
    with pytest.raises(jshard.ShardingError, match=r"Out of memory: RESOURCE_EXH.* --microbatches"):
        train(job, TrainFlags(steps=1))


def test_a_long_run_with_gaps_and_an_awkward_name_is_plotted(tmp_path):
    lines = (json.dumps({"step": i, "loss": 1 / i if i % 9 else None}) for i in range(1, 5000))
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    assert Logs(tmp_path, 5000, tensorboard=False).last["step"] == 4998  # The last has no newline.
    assert plot_loss(tmp_path, "$\\frac$ 模型 \x1b").read_bytes().startswith(b"\x89PNG")
