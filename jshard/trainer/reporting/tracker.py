"""A run's rows for Weights & Biases or MLflow.

Another process sends them, from a file that this one only appends to. So nothing that a tracker or
its library does can hold up a step.
"""

import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

from jshard.trainer.reporting import tracker_worker
from jshard.trainer.run import Row
from jshard.utils.errors import ShardingError
from jshard.utils.log import log

TrackerName = Literal["wandb", "mlflow"]

SECONDS_TO_FINISH = 30
_MOST_NUMBERS = 16  # of one metric


def require_tracker(name: str) -> None:
    if name not in get_args(TrackerName):
        raise ShardingError(f"The tracker {name!r} is not {' or '.join(get_args(TrackerName))}.")
    if not importlib.util.find_spec(name):
        raise ShardingError(f"The tracker {name} needs an extra: pip install 'jshard[{name}]'.")


class Tracker:
    def __init__(self, name: str, run_id: str, title: str, config: Mapping[str, Any]) -> None:
        self._name = name
        self._file = tempfile.NamedTemporaryFile("w", prefix="jshard-rows-")  # noqa: SIM115
        self._send({"tracker": name, "id": run_id, "title": title, "config": config})
        self._worker = subprocess.Popen(
            [sys.executable, "-P", tracker_worker.__file__, self._file.name],
            stdin=subprocess.PIPE,  # Its end says that no more rows will come.
            stdout=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the run, which then ends this.
        )

    def write(self, row: Row) -> None:
        numbers = {}
        for name, metric in row.items():
            x = np.array(math.nan if isinstance(metric, str) else metric, float)
            for index, number in np.ndenumerate(x) if x.size <= _MOST_NUMBERS else ():
                if math.isfinite(number):
                    numbers["/".join([name, *map(str, index)])] = float(number)
        self._send(numbers | {"step": row["step"]})

    def close(self) -> None:
        try:
            self._worker.communicate(timeout=SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            os.killpg(self._worker.pid, 9)
            self._worker.communicate()
        if self._worker.returncode:
            log(f"Not every row has reached {self._name}.")
        self._file.close()

    def _send(self, content: Mapping[str, Any]) -> None:
        print(json.dumps(content, default=str), file=self._file, flush=True)
