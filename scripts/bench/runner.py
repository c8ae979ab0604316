"""Run each case in a process of its own, so that no failure or leftover memory reaches the next."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

import jshard
from jshard import ShardingError
from jshard.models.finetuning.flags import ClusterFlags
from jshard.scripts.bench.case import Case, Row
from jshard.trainer.ranks import Rank

_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out of memory|MemoryError|can't allocate", re.I)
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception|error)\b.*", re.MULTILINE)


def attached_devices(cpu_devices: int | None, folder: Path, rank: Rank | None) -> dict[str, Any]:
    """What there is to run on. This process does not look, as it would then hold a GPU."""
    answer = _ask({"cpu_devices": cpu_devices}, folder, 600, rank)
    if "status" in answer:
        raise ShardingError(f"JAX cannot start here: {answer['error']}")
    return answer


def run_case(
    case: Case,
    cluster: ClusterFlags | None,
    folder: Path,
    timeout: float,
    rank: Rank | None = None,
) -> Row:
    """Measure `case` on the tokens in `folder`, or with a `cluster`, predict it."""
    request = {"case": dataclasses.asdict(case), "cluster": cluster and dataclasses.asdict(cluster)}
    return Row(case, **_ask(request, folder, timeout, rank))


def _ask(
    request: dict[str, Any], folder: Path, timeout: float, rank: Rank | None
) -> dict[str, Any]:
    """With a `rank`, the worker joins those of the other processes' commands."""
    request = {**request, "rank": rank and dataclasses.asdict(rank)}
    (folder / "request.json").write_text(json.dumps(request))
    package_root = str(Path(jshard.__file__).parents[1])
    paths = [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*paths, package_root]),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }
    command = [sys.executable, "-P", "-m", "jshard.scripts.bench.worker", str(folder)]
    with (folder / "log").open("w+", errors="replace") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            code = process.wait(timeout)
        except psutil.TimeoutExpired:
            return {"status": "timed out", "error": f"It ran for over {timeout:g} s."}
        finally:
            _kill(process)
        log.seek(0)
        return (
            failure(code, log.read()) if code else json.loads((folder / "answer.json").read_bytes())
        )


def _kill(process: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def failure(code: int, log: str) -> dict[str, str]:
    """The status and the cause of a process that ended with `code`."""
    if code == -signal.SIGKILL:
        return {"status": "out of memory", "error": "It was killed, as Linux does for memory."}
    causes = [line for line in _EXCEPTION.findall(log) if "CalledProcessError" not in line]
    cause = causes[-1] if causes else f"Exit status {code}. {log.strip()[-300:]}"
    return {"status": "out of memory" if _OUT_OF_MEMORY.search(cause) else "failed", "error": cause}
