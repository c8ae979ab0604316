"""A program of its own on two real processes, which join each other over loopback."""

import concurrent.futures
import json

import numpy as np
import pytest

from tests.helpers import python
from tests.scripts.runs import numbers, saved_steps
from tests.scripts.test_faults import free_port
from tests.trainer import toy

pytestmark = pytest.mark.slow

PROGRAM = """
import json, os, signal, sys, types, jax
address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
from jshard.utils.runtime import compile_cache
from tests.trainer import toy

def is_cache_used(cache, platform="gpu"):
    jax.config.update("jax_compilation_cache_dir", cache)
    with compile_cache.only_if_shared(types.SimpleNamespace(platform=platform)):
        return compile_cache.is_enabled()

os.makedirs(f"{folder}/host{rank}")
os.chdir(f"{folder}/host{rank}")  # One name is then two folders, as ~/.cache is on two hosts.
found = {
    "shared": is_cache_used(f"{folder}/cache"),
    "each its own": is_cache_used("cache"),
    "only the first": is_cache_used(None if rank else f"{folder}/cache"),
    "on CPUs": is_cache_used(f"{folder}/cache", "cpu"),
}
import jshard, optax
plan = jshard.make_plan({"w": jax.numpy.ones(8)}, jshard.make_mesh(data=2))
jshard.init_state(lambda: {"w": jax.numpy.ones(8)}, optax.sgd(1), plan)
found["in a loop of one's own"] = compile_cache.is_enabled()
options = {"out": f"{folder}/run", "validation": [toy.batch_at(9)], "validate_every": 6}
try:
    toy.train(toy.signalling(signal.SIGTERM, 2) if rank else toy.batch_at, **options)
except SystemExit as stop:
    found["status"] = stop.code
found["step"] = int(toy.train(**options).step)
with open("found.json", "w") as file:
    json.dump(found, file)
"""


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("hosts"), f"127.0.0.1:{free_port()}"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        done = list(pool.map(lambda i: python("-c", PROGRAM, address, i, folder), range(2)))
    assert [x.returncode for x in done] == [0, 0], [x.stderr for x in done]
    found = [json.loads((folder / f"host{i}/found.json").read_text()) for i in range(2)]
    assert found[0] == found[1]
    return folder / "run", found[0], [x.stderr for x in done]


def test_the_compilation_cache_serves_every_process_or_none(ended):
    _, found, (told, _) = ended
    cases = ("shared", "each its own", "only the first", "on CPUs", "in a loop of one's own")
    assert [case for case in cases if found[case]] == ["shared"]
    assert "cache is off, since not every process uses cache" in told


def test_a_signal_to_one_stops_both_and_they_resume_as_one_process_would(ended, tmp_path):
    out, found, told = ended
    assert (found["status"], found["step"], saved_steps(out)) == (143, 6, [3, 6])
    assert ["Resuming from" in text for text in told] == [True, False]
    toy.train(out=tmp_path)
    np.testing.assert_allclose(numbers(out), numbers(tmp_path), rtol=1e-5)
