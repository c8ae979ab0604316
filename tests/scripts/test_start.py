import gzip

import pytest

from tests.helpers import python

RUN = ("-m", "jshard", "train", "--cpu-devices", 1, "--layers", 1, "--seq", 8, "--steps", 2)


@pytest.mark.slow
def test_a_second_start_compiles_nothing_and_a_profile_holds_its_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DEBUG_LOG_MODULES", "jax._src.compiler")
    cache = ("--compile-cache", tmp_path / "cache")
    cold = python(*RUN, *cache)
    warm = python(*RUN, *cache, "--profile", "--out", tmp_path / "run")
    hit = "cache hit for 'jit_train_step'"
    assert (hit in cold.stderr, hit in warm.stderr) == (False, True), warm.stderr
    assert warm.stdout.splitlines()[0] == cold.stdout.splitlines()[0]
    [trace] = (tmp_path / "run" / "profile").rglob("perfetto_trace.json.gz")
    assert b"step_num" in gzip.decompress(trace.read_bytes())
