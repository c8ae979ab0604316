"""A save queues a program for each array, behind the collectives that trim the padding."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

# XLA's pool has exactly one thread for each device, as when a program starts JAX itself.
SAVES = """
import faulthandler, os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
os.environ["PJRT_NPROC"] = "4"
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
import jshard
from jshard.checkpoints import Checkpoints

@jax.tree_util.register_pytree_with_keys_class
class Padded(dict):
    unpadded_shapes = {f"table{i}": (1023, 256) for i in range(24)}
    def tree_flatten_with_keys(self):
        return [(jax.tree_util.DictKey(k), x) for k, x in self.items()], tuple(self)
    @classmethod
    def tree_unflatten(cls, keys, leaves):
        return cls(zip(keys, leaves))

mesh = jshard.make_mesh(data=4)
def put(x, *spec):
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
params = Padded({f"table{i}": put(np.ones((1024, 256), "f"), "data") for i in range(24)})
params.update({f"a{i}": put(np.ones((4, 8), "f"), "data") for i in range(80)})
with Checkpoints(sys.argv[1], keep=1) as checkpoints:
    for step in range(1, 7):
        faulthandler.dump_traceback_later(90, exit=True)
        checkpoints.save(jshard.TrainState(put(np.int32(step)), params, (), put(np.float32(1))))
print(checkpoints.steps)
"""


@pytest.mark.slow
def test_saving_a_padded_model_of_many_arrays_ends(tmp_path):
    command = [sys.executable, "-c", SAVES, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "[6]\n"), done.stderr
