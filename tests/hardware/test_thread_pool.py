import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, python

COUNT_THREADS = """
import glob, jshard
jshard.make_mesh(data=8)
print(sum("XLAEigen" in open(name).read() for name in glob.glob("/proc/self/task/*/comm")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the threads' names from /proc.")
@pytest.mark.parametrize(
    ("settings", "threads"),
    [
        ({"JAX_NUM_CPU_DEVICES": "8"}, max(32, os.cpu_count())),
        ({"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}, max(32, os.cpu_count())),
        ({"JAX_NUM_CPU_DEVICES": "8", "PJRT_NPROC": "11"}, 11),
    ],
)
@pytest.mark.each_jax
def test_each_simulated_device_has_threads_for_several_collectives(settings, threads):
    env = {k: v for k, v in os.environ.items() if k != "PJRT_NPROC"} | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", COUNT_THREADS]
    done = subprocess.run(command, cwd=ROOT, env=env | settings, capture_output=True, text=True)
    assert done.stdout == f"{threads}\n", done.stderr


STARTED_FIRST = """
import os, jax
del os.environ["PJRT_NPROC"]
os.environ["XLA_FLAGS"] += " --xla_cpu_collective_call_terminate_timeout_seconds=60"
jax.config.update("jax_num_cpu_devices", 8)
jax.devices()
import numpy as np, optax, jshard, jshard.models as models
from tests.helpers import plain_run, sharded_run
model = jax.jit(lambda: models.create("llama-tiny", layers=4, scan=True))()
mesh, batches = jshard.make_mesh(stage=2, model=4), [{"tokens": np.ones((8, 128), int)}] * 12
plan = jshard.make_plan(model, mesh, models.rules(model), microbatches=4, zero=1)
run = models.loss, model, optax.sgd(0.001), batches
np.testing.assert_allclose(sharded_run(*run, plan)[0], plain_run(*run)[0], rtol=1e-4)
"""


@pytest.mark.slow
def test_a_pipeline_runs_on_devices_that_started_with_one_thread_each():
    done = python("-c", STARTED_FIRST)
    assert done.returncode == 0, done.stderr
