"""Start JAX's devices. When CUDA fails to start, JAX itself would go on with the CPU."""

import contextlib
import glob
import importlib.util
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jshard.hardware.runtime import has_started
from jshard.hardware.topology import by_host
from jshard.utils.errors import ShardingError

# The oldest Linux driver for each CUDA, from JAX's installation guide.
OLDEST_DRIVERS = {13: 580, 12: 525}
EXTRAS = {13: "cuda", 12: "cuda12"}
_DRIVER_FILE = Path("/proc/driver/nvidia/version")
# WSL shows every maker's GPU as /dev/dxg, so there it is NVIDIA's library that tells.
_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so*")
_NO_GPUS = ("", "-1", "none", "nodevfiles")
_THREADS_PER_DEVICE = 4


def attached_devices() -> list[Any]:
    """All devices, host by host. The CPU will not do if a GPU was there and was not turned down."""
    widen_thread_pool()
    with plugin_errors() as errors:
        try:
            devices = jax.devices()
        except (RuntimeError, AssertionError) as error:  # The latter if only CUDA is allowed.
            raise _refusal("JAX could not start its devices", [*errors, str(error)]) from error
    if devices[0].platform == "cpu" and has_nvidia_gpu() and not _is_cpu_chosen():
        raise _refusal("This host has an NVIDIA GPU, but JAX could not start it", errors)
    return by_host(devices)


def widen_thread_pool() -> None:
    """Give each simulated device threads for several collectives. Call it before JAX starts.

    XLA's own pool has max(cores, devices) threads, and a collective blocks one on every device. So
    a device that enters two at once, as a pipeline's does, can leave another with none for ever.
    """
    flagged = re.findall(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    devices = max([jax.config.values["jax_num_cpu_devices"], *map(int, flagged)])
    if devices > 1 and not has_started() and (_is_cpu_chosen() or not has_nvidia_gpu()):
        threads = max(_THREADS_PER_DEVICE * devices, os.cpu_count() or 1)
        os.environ.setdefault("PJRT_NPROC", str(threads))


def lacks_spare_threads(device: Any) -> bool:
    """Whether `device` is a simulated one that started without `widen_thread_pool`."""
    if device.platform != "cpu":
        return False
    threads = int(os.environ.get("PJRT_NPROC", 0))
    return threads < _THREADS_PER_DEVICE * jax.local_device_count("cpu")


@contextlib.contextmanager
def plugin_errors() -> Iterator[list[str]]:
    """Why plugins failed to load inside the block. JAX would log a whole traceback for each."""
    errors: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.exc_info:
            errors.append(str(record.exc_info[1]))
        return not record.exc_info

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(keep)
    try:
        yield errors
    finally:
        logger.removeFilter(keep)


def has_nvidia_gpu() -> bool:
    return any(map(glob.glob, _GPU_FILES))


def cuda_plugins() -> list[int]:
    """The CUDA versions whose plugins are installed, in the order that JAX prefers."""
    return [cuda for cuda in EXTRAS if importlib.util.find_spec(f"jax_cuda{cuda}_plugin")]


def driver_version() -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(r"\s(\d{3,}\.[\d.]+)\s", _DRIVER_FILE.read_text()):
            return found[1]
    return None


def installation_fault() -> str | None:
    """What keeps the installed plugin and the driver from working together, with its fix."""
    plugins, driver = cuda_plugins(), driver_version()
    major = int(driver.partition(".")[0]) if driver else max(OLDEST_DRIVERS.values())
    suited = [cuda for cuda, oldest in OLDEST_DRIVERS.items() if major >= oldest]
    if not suited:
        return f"The driver is {driver}. Update it to {OLDEST_DRIVERS[12]} or later."
    install = (
        f"jshard's {EXTRAS[suited[0]]} extra, or: "
        f"pip install 'jax[cuda{suited[0]}]=={jax.__version__}'"
    )
    if not plugins:
        return f"JAX's CUDA plugin is not installed. Install {install}"
    if plugins[0] not in suited:
        return (
            f"CUDA {plugins[0]} needs driver {OLDEST_DRIVERS[plugins[0]]} or later, and this is "
            f"{driver}. Update it, or uninstall jax-cuda{plugins[0]}-plugin and "
            f"jax-cuda{plugins[0]}-pjrt and install {install}"
        )
    return None


def _is_cpu_chosen() -> bool:
    """By `--cpu-devices`, by JAX's settings, or by hiding the GPUs."""
    settings = jax.config.values
    platforms = settings["jax_platforms"] or settings.get("jax_platform_name") or ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    return platforms.split(",")[0] == "cpu" or visible.strip().lower() in _NO_GPUS


def _refusal(what: str, errors: list[str]) -> ShardingError:
    causes = [f"JAX said: {error.strip()}" for error in errors if error]
    fix = installation_fault() or (
        "See that nvidia-smi lists the GPUs and that no other program holds their memory, that "
        "CUDA_VISIBLE_DEVICES and JAX_PLATFORMS name what is there, and that LD_LIBRARY_PATH "
        "brings in no other CUDA."
    )
    simulate = "To use the CPU instead, give --cpu-devices N or set JAX_PLATFORMS=cpu."
    return ShardingError("\n".join([f"{what}.", *causes, fix, simulate]))
