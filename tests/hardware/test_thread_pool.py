import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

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
def test_each_simulated_device_has_threads_for_several_collectives(settings, threads):
    env = {k: v for k, v in os.environ.items() if k != "PJRT_NPROC"} | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", COUNT_THREADS]
    done = subprocess.run(command, cwd=ROOT, env=env | settings, capture_output=True, text=True)
    assert done.stdout == f"{threads}\n", done.stderr
