"""Runs of `jshard train`, in this process or in real ones, and what they leave in a folder."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import jshard
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job
from tests.helpers import ROOT

PATIENCE = 300
TINY = {"layers": 1, "batch": 8, "seq": 16}


def tiny_job(devices=1, **flags):
    mesh = jshard.make_mesh(data=devices, devices=jax.devices()[:devices])
    return make_job(JobFlags(**TINY | flags), mesh)


def rows(out):
    """The whole rows so far, which must have each step once."""
    path = out / "metrics.jsonl"
    found = [json.loads(x) for x in path.read_text().split("\n")[:-1]] if path.exists() else []
    assert [row["step"] for row in found] == list(range(1, len(found) + 1))
    return found


def numbers(out):
    return [(row["loss"], row["gradient_norm"]) for row in rows(out)]


def saved_steps(out):
    return sorted(int(x.name[5:]) for x in out.glob("checkpoints/step-*") if not x.suffix)


def snapshot(out):
    return {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in out.rglob("*") if x.is_file()}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Run(contextlib.ExitStack):
    """A real process, which is gone with all that it started when the `with` block ends."""

    def __init__(self, *args, env=(), prefix=()):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "jshard", "train", *map(str, args)],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", **dict(env)},
            stdout=self.enter_context(self._stdout.open("w")),
            stderr=self.enter_context(self._stderr.open("w")),
            start_new_session=True,
        )
        self.callback(self._end)

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    def until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.returncode is None, self.stderr

    def until_steps_after_resuming(self, out, count):
        self.until(lambda: "Resuming" in self.stderr)
        start = len(rows(out))
        self.until(lambda: len(rows(out)) >= start + count)

    def ended(self, by=None):
        if by:
            self.process.send_signal(by)
        return self.process.wait(PATIENCE)

    def _end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
