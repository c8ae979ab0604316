import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

from jshard.hardware.memory import claim_memory_share
from jshard.hardware.startup import attached_devices, widen_thread_pool

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# What these folders test reads JAX's traces. Elsewhere, a test that depends on the version says so.
EACH_JAX = ("generated", "ir", "manual", "passes", "sharding")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="Run the gpu tests on the CPU.")


def pytest_configure(config):
    """A process has one kind of device, so the gpu tests run apart from all others."""
    is_gpu_only = config.option.markexpr.split(" and ")[0].strip() == "gpu"
    if is_gpu_only and not config.getoption("rehearse"):
        claim_memory_share()
    else:
        simulate_devices()


def simulate_devices():
    # Tiny models spend their time compiling.
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_cpu_collective_call_terminate_timeout_seconds=600"
        " --xla_gpu_disable_gpuasm_optimizations"
    )
    if jax.__version_info__ < (0, 11):  # The older emitters, gone since, compile in half the time.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    else:
        os.environ["XLA_FLAGS"] += " --xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    gc.set_threshold(100_000)  # Tracing makes many objects, and few cycles.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    widen_thread_pool()
    jax.config.update(
        "jax_compilation_cache_dir", str((Path(__file__).parents[1] / ".cache").resolve())
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def gpus(request):
    """The attached GPUs, which may be only one. A rehearsal has four simulated devices."""
    devices = attached_devices()
    if request.config.getoption("rehearse"):
        return devices[:4]
    if devices[0].platform != "gpu":
        pytest.fail("JAX has no GPU. Run pytest -m gpu where it has, or add --rehearse.", False)
    return devices


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def leave_out(marker):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker(marker)])
        items[:] = [x for x in items if not x.get_closest_marker(marker)]

    if not config.option.markexpr and not config.getoption("rehearse"):
        leave_out("gpu")
    if jax.__version_info__ >= (0, 12):
        leave_out("oldest_jax")
    for item in items:
        is_quick = not any(map(item.get_closest_marker, ("cuda", "gpu", "hub", "services", "slow")))
        if is_quick and item.path.relative_to(Path(__file__).parent).parts[0] in EACH_JAX:
            item.add_marker("each_jax")
