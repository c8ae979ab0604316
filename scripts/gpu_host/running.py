"""Run parts one after another, each under a time limit, and store each result as it comes."""

import contextlib
import datetime
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import ROOT, UsageError, wheels
from .findings import Findings, Output
from .parts import Host, Part

FORMAT, VERSION = "jshard-gpu-host", 1
RESULTS, SUMMARY, LOG = "results.json", "summary.txt", "log.txt"
_SECONDS_TO_REPORT, _FEWEST_SECONDS, _LOG_LINES = 5, 30, 8


def find_host(out: Path, data: Path | None, is_rehearsal: bool) -> Host:
    if is_rehearsal:
        return Host(out, (), data)
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    gpus: list[str] = []
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        gpus = subprocess.check_output(query, text=True, timeout=60).splitlines()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = gpus[: len(visible.split(","))]
    if not gpus:
        raise UsageError("nvidia-smi finds no GPU. To try the command on a CPU, add --rehearse.")
    return Host(out, tuple(gpus), data)


def run(
    parts: Mapping[str, Part], host: Host, packed: Path, *, minutes: float | None, again: bool
) -> int:
    """The status is 0 if every one of `parts` is done."""
    deadline = time.monotonic() + 60 * (minutes or math.inf) - _SECONDS_TO_REPORT
    record = _open_results(host)
    results = record["parts"]
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder, "site")
        record["wheels"] = wheels.unpack(packed, site)
        for name, part in parts.items():
            seconds = min(part.seconds, deadline - time.monotonic())
            if results.get(name, {}).get("status") == "ok" and not again:
                print(f"{name}: already done. To repeat it, add --again.", flush=True)
            elif seconds < min(part.seconds, _FEWEST_SECONDS):
                print(f"{name}: no time is left.", flush=True)
                results.setdefault(name, {"status": "not started", "lines": []})
            elif part.needs_pairs and len(host.gpus) % 2:
                results[name] = {"status": "left out", "lines": ["It needs 2, 4 or more GPUs."]}
            else:
                print(f"{name}: running for at most {seconds:.0f} s ...", flush=True)
                results[name] = {"status": "unfinished", "lines": []}
                _save(record, host.out)
                results[name] = _run_part(part, host, Path(folder, name), site, seconds)
            _save(record, host.out)
    print(f"\n{_summary({name: results[name] for name in parts})}\nThe results are in {host.out}.")
    return int(any(results[name]["status"] not in ("ok", "left out") for name in parts))


def _run_part(part: Part, host: Host, scratch: Path, site: Path, seconds: float) -> dict[str, Any]:
    scratch.mkdir()
    arguments, started = part.arguments(host, scratch), time.monotonic()
    with (
        (host.out / LOG).open("a+", errors="replace") as log,
        (scratch / "stdout").open("w") as out,
    ):
        print(f"\n$ python {shlex.join(arguments)}", file=log, flush=True)
        start, environment = log.tell(), _environment(part, host, scratch, site)
        code = _call([sys.executable, *arguments], seconds, env=environment, stdout=out, stderr=log)
        stdout = (scratch / "stdout").read_text(errors="replace")
        log.seek(start)
        last_lines = log.read().splitlines()[-_LOG_LINES:]
        log.write(stdout)
    try:
        found = part.read(Output(stdout, scratch, host.out, not host.gpus))
    except Exception as error:  # Whatever a failed part left behind, the next one must run.
        found = Findings(False, [*last_lines, f"Its output cannot be read: {error!r}"])
    shutil.rmtree(scratch, ignore_errors=True)
    return {
        "status": "timed out" if code is None else "ok" if found.is_ok and not code else "failed",
        "exit_status": code,
        "seconds": round(time.monotonic() - started),
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "gpus": host.gpus,
        "arguments": arguments,
        "lines": found.lines,
        "figures": found.figures,
    }


def _environment(part: Part, host: Host, scratch: Path, site: Path) -> dict[str, str]:
    paths = filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")])
    changes = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    if not host.gpus:
        changes["JAX_PLATFORMS"] = "cpu"
    if part.dumps_programs:
        dump = f"--xla_dump_to={scratch / 'dump'} --xla_dump_hlo_module_re=step"
        changes["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {dump}".strip()
    return {**os.environ, **changes}


def _call(command: list[str], seconds: float, **options: Any) -> int | None:
    """Its status, or None if it took too long. No process of its group is left holding a GPU."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.DEVNULL, process_group=0, **options
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
            process.wait(_SECONDS_TO_REPORT)


def _open_results(host: Host) -> dict[str, Any]:
    host.out.mkdir(parents=True, exist_ok=True)
    path, kind = host.out / RESULTS, {"format": FORMAT, "version": VERSION}
    if not path.exists():
        return {**kind, "rehearsal": not host.gpus, "parts": {}}
    record = None
    with contextlib.suppress(ValueError):
        record = json.loads(path.read_bytes())
    if not isinstance(record, dict) or any(record.get(key) != x for key, x in kind.items()):
        raise UsageError(f"{path} was not written by this command. Choose another --out.")
    if record["rehearsal"] != (not host.gpus):
        raise UsageError(f"A rehearsal and a real run cannot share {path}. Choose another --out.")
    return record


def _save(record: dict[str, Any], out: Path) -> None:
    basis = "Rehearsed on a CPU: no figure means anything" if record["rehearsal"] else "Measured"
    (out / SUMMARY).write_text(f"{basis}.\n\n{_summary(record['parts'])}", encoding="utf-8")
    partial = out / f"{RESULTS}.partial"
    partial.write_text(json.dumps(record))
    partial.replace(out / RESULTS)


def _summary(results: Mapping[str, Any]) -> str:
    lines = []
    for name, result in results.items():
        took = f" in {result['seconds']} s" if "seconds" in result else ""
        lines += [f"{name}: {result['status']}{took}", *(f"    {x}" for x in result["lines"] if x)]
    return "".join((x if x.isprintable() else ascii(x)) + "\n" for x in lines)
