"""The process that sends a run's rows to a tracker. It imports nothing of jshard's."""

import importlib
import json
import os
import re
import signal
import sys
import threading
import time
from typing import Any

_ROWS_AT_ONCE, _LONGEST_PAUSE_SECONDS, _ORPHAN_SECONDS = 50, 30.0, 60


class WeightsAndBiases:
    def __init__(self, about: dict[str, Any]) -> None:
        wandb = importlib.import_module("wandb")
        # These would send the command line, the repository and the host's details.
        settings = wandb.Settings(console="off", disable_git=True, x_disable_meta=True)
        options = {"name": os.getenv("WANDB_NAME", about["title"]), "config": about["config"]}
        self._run = wandb.init(id=about["id"], resume="allow", settings=settings, **options)
        # Its own step may never go back, as that of a resumed run does.
        self._run.define_metric("*", step_metric="step")

    def send(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            self._run.log(row)

    def finish(self) -> None:
        self._run.finish()


class MLflow:
    def __init__(self, about: dict[str, Any]) -> None:
        mlflow = self._mlflow = importlib.import_module("mlflow")
        client = self._client = mlflow.MlflowClient()
        name = os.getenv("MLFLOW_EXPERIMENT_NAME", "jshard")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.jshard_id = '{about['id']}'")
        tags = {"jshard_id": about["id"]}
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=about["title"])
        self._id, known = run.info.run_id, run.data.params
        client.update_run(self._id, status="RUNNING")
        for key, value in ((_plain(k), str(x)[:500]) for k, x in about["config"].items()):
            if key not in known:
                client.log_param(self._id, key, value)
            elif known[key] != value:  # A parameter can never change.
                client.set_tag(self._id, f"resumed with {key}", value)

    def send(self, rows: list[dict[str, Any]]) -> None:
        metric, now = self._mlflow.entities.Metric, int(time.time() * 1e3)
        metrics = [
            metric(_plain(name), x, now, row["step"])
            for row in rows
            for name, x in row.items()
            if name != "step"
        ]
        self._client.log_batch(self._id, metrics)

    def finish(self) -> None:
        self._client.set_terminated(self._id)


def _plain(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[:250]


def main(path: str) -> None:
    # The libraries' own messages may quote an address with a password in it.
    messages = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    is_over = threading.Event()

    def wait_for_end() -> None:
        os.read(0, 1)
        is_over.set()
        signal.alarm(_ORPHAN_SECONDS)

    threading.Thread(target=wait_for_end, daemon=True).start()
    with open(path, encoding="utf-8") as file:
        about, text, pause = json.loads(file.readline()), "", 0.0
        tracker: Any = None
        rows: list[dict[str, Any]] = []
        while True:
            is_last = is_over.is_set()
            *lines, text = (text + file.read()).split("\n")
            rows += map(json.loads, lines)
            try:
                tracker = tracker or (MLflow if about["tracker"] == "mlflow" else WeightsAndBiases)(
                    about
                )
                while rows:
                    tracker.send(rows[:_ROWS_AT_ONCE])
                    del rows[:_ROWS_AT_ONCE]
                if is_last:
                    return tracker.finish()
                pause = 0
            except Exception as error:
                if not pause:
                    fault = f"{about['tracker']} takes no rows ({type(error).__name__})"
                    print(f"{fault}. Training goes on, and they wait.", file=messages, flush=True)
                if is_last:
                    os._exit(1)
                pause = min(2 * pause + 1, _LONGEST_PAUSE_SECONDS)
            is_over.wait(max(pause, 1))


if __name__ == "__main__":
    main(sys.argv[1])
