import gzip
import os
import types

import jax
import pytest

from jshard.models.finetuning import compile_cache
from jshard.models.finetuning.compile_cache import use_compile_cache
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


def test_a_cache_home_that_cannot_be_written_to_only_costs_the_cache(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    own = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        use_compile_cache(None, types.SimpleNamespace(platform="gpu"))
    finally:
        jax.config.update("jax_compilation_cache_dir", own)
    assert f"Cannot keep compiled steps in {tmp_path}/file/jshard" in capsys.readouterr().err


def test_the_cache_of_compiled_steps_keeps_those_used_last(tmp_path, monkeypatch):
    for age, name in enumerate(["jit_new-cache", "jit_old-cache", "notes.txt"]):
        (tmp_path / name).write_bytes(bytes(60))
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 100)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    compile_cache.use_compile_cache(str(tmp_path), jax.devices()[0])
    assert sorted(x.name for x in tmp_path.iterdir()) == ["jit_new-cache", "notes.txt"]
