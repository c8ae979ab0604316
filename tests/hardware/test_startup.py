import logging

import jax
import pytest

import jshard
from jshard.hardware import startup
from tests.helpers import python

DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build\n"


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A host with a GPU's device file, on which JAX was left to choose and found only the CPU."""
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(startup, "_GPU_FILES", (f"{tmp_path}/nvidia[0-9]*",))
    monkeypatch.setattr(startup, "_DRIVER_FILE", tmp_path / "version")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cpus = jax.devices("cpu")
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "")
    monkeypatch.setattr(jax, "devices", lambda: cpus)
    yield tmp_path
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("driver", "plugins", "fix"),
    [
        ("580.65.06", [], r"not installed.*jax\[cuda13\]"),
        ("550.54.15", [], r"not installed.*jax\[cuda12\]"),
        ("550.54.15", [13], r"needs driver 580.*this is 550.54.15.*cuda12 extra"),
        ("470.256.02", [12], "Update it to 525"),
        ("550.54.15", [12], "nvidia-smi"),
    ],
)
def test_a_gpu_that_did_not_start_is_refused_with_the_fix(host, monkeypatch, driver, plugins, fix):
    (host / "version").write_text(DRIVER.format(driver))
    monkeypatch.setattr(startup, "cuda_plugins", lambda: plugins)
    with pytest.raises(jshard.ShardingError, match=f"(?s)could not start it.*{fix}.*--cpu-devices"):
        startup.attached_devices()


def test_the_refusal_quotes_the_plugin_and_a_failed_backend(host, monkeypatch):
    def devices():
        error = RuntimeError("Unable to load cuDNN")
        logging.getLogger("jax._src.xla_bridge").error("Jax plugin", exc_info=error)
        raise RuntimeError("Unable to initialize backend 'cuda'")

    monkeypatch.setattr(jax, "devices", devices)
    with pytest.raises(jshard.ShardingError, match=r"(?s)load cuDNN.*initialize backend"):
        startup.attached_devices()


@pytest.mark.parametrize("how", ["platforms", "", "-1", "no gpu"])
def test_the_cpu_serves_those_who_chose_it_or_have_no_gpu(host, monkeypatch, how):
    if how == "platforms":
        jax.config.update("jax_platforms", "cpu")
    elif how == "no gpu":
        (host / "nvidia3").unlink()
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", how)
    assert startup.attached_devices()[0].platform == "cpu"


@pytest.mark.slow
def test_train_ends_with_status_2_and_no_traceback(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    program = (
        "import os; del os.environ['JAX_PLATFORMS']\n"
        "from jshard.hardware import startup; startup.has_nvidia_gpu = lambda: True\n"
        "from jshard.scripts.main import main; main()"
    )
    result = python("-c", program, "train", "--steps", 1)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    assert "--cpu-devices" in result.stderr
