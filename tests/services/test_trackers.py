"""Weights & Biases offline, and MLflow in a folder."""

import socket
from pathlib import Path

import pytest

from jshard.trainer.reporting import tracker
from tests.scripts.runs import rows
from tests.services.conftest import SECRET
from tests.trainer import toy

pytestmark = pytest.mark.services


def train_in_two_starts(name):
    for steps in (2, 4):
        toy.train(out="run", steps=steps, tracker=name, identity={"data": "v1"})
    return [row["loss"] for row in rows(Path("run"))]


@pytest.mark.filterwarnings("ignore")
def test_mlflow_gets_every_row_in_one_run(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    losses, client = train_in_two_starts("mlflow"), mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("jshard").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [(x.step, x.value) for x in history] == list(enumerate(losses, 1))
    assert (run.data.params["data"], run.data.tags["resumed with steps"]) == ("v1", "4")
    assert "each/3" in run.data.metrics


def test_wandb_gets_every_row_under_one_id():
    losses, files = train_in_two_starts("wandb"), sorted(Path().glob("wandb/offline-*/*.wandb"))
    assert len(files) == 2
    assert files[0].name == files[1].name
    for file, own in zip(files, (losses[:2], losses[2:]), strict=True):
        content = file.read_bytes()
        assert all(repr(loss).encode() in content for loss in own)
        assert b'"v1"' in content
        assert SECRET.encode() not in content


def test_a_tracker_that_never_answers_does_not_hold_training_up(monkeypatch, capfd):
    monkeypatch.setattr(tracker, "SECONDS_TO_FINISH", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://user:{SECRET}@127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        silent.settimeout(120)
        held = []
        state = toy.train(
            tracker="mlflow",
            callbacks=[lambda *_: held or held.append(silent.accept()[0])],
        )
        held[0].close()
    said = capfd.readouterr().err
    assert (state.step, "Not every row has reached mlflow" in said) == (6, True)
    assert SECRET not in said
