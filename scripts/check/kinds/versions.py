"""The software on each host."""

import contextlib
import importlib.metadata
import os
import platform
from typing import Any

import jax

from jshard.hardware import runtime
from jshard.hardware.startup import cuda_plugins, driver_version
from jshard.scripts.check.common import Outcome, Setup
from jshard.utils.runtime import processes

ADVICE = "Install jshard with its cuda or cuda12 extra in a new environment, alike on every host."
# The oldest jax that jshard works with, and the first that is too new.
JAX_RANGE = (0, 10, 2), (0, 12, 2)
_PACKAGES = (
    *("jshard", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"),
    *("nvidia-cublas", "nvidia-cublas-cu12"),
    *(f"nvidia-{name}-cu{cuda}" for name in ("cudnn", "nccl") for cuda in (12, 13)),
    *(f"jax-cuda{cuda}-{part}" for part in ("plugin", "pjrt") for cuda in (12, 13)),
)
_VARIABLES = ("XLA_", "NCCL_", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")


def installed() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def describe_host() -> dict[str, Any]:
    """What a bug report needs. It does not start JAX."""
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "driver": driver_version(),
        "packages": installed(),
        "variables": {name: x for name, x in os.environ.items() if name.startswith(_VARIABLES)},
    }


def check(setup: Setup) -> Outcome:
    packages = installed()
    first, *others = processes.gather(packages)
    for i, other in enumerate(others, start=1):
        for name in (name for name in _PACKAGES if first.get(name) != other.get(name)):
            return Outcome(
                False,
                f"Process 0 has {name} {first.get(name, 'missing')}, and process {i} has "
                f"{other.get(name, 'none')}.",
            )
    drivers = sorted({x or "unknown" for x in processes.gather(driver_version())})
    if not JAX_RANGE[0] <= jax.__version_info__[:3] < JAX_RANGE[1]:
        oldest, too_new = (".".join(map(str, version)) for version in JAX_RANGE)
        return Outcome(False, f"jshard needs jax>={oldest},<{too_new}, not {jax.__version__}.")
    names = [x for x in ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint") if x in packages]
    listed = ", ".join(f"{name} {packages[name]}" for name in names)
    if setup.device.platform != "gpu" or not (plugins := cuda_plugins()):
        return Outcome(True, f"{listed}. No NVIDIA driver is in use.")
    for name in (f"jax-cuda{plugins[0]}-{part}" for part in ("plugin", "pjrt")):
        if name in packages and _release(packages[name]) != _release(packages.get("jaxlib", "")):
            return Outcome(
                False, f"{name} is {packages[name]}, but jaxlib is {packages.get('jaxlib')}."
            )
    described = f"{listed}; CUDA {plugins[0]} on driver {' and '.join(drivers)}"
    return _check_cudnn(described, packages.get(f"nvidia-cudnn-cu{plugins[0]}"))


def _check_cudnn(described: str, wheel: str | None) -> Outcome:
    """An old one passes, since attention keeps clear of its faults."""
    loaded = runtime.cudnn_version()
    version = ".".join(map(str, loaded)) if loaded else "missing"
    if len(each := sorted(set(processes.gather(version)))) > 1:
        return Outcome(False, f"The processes have cuDNN {' and '.join(each)}.")
    if not loaded or (wheel and _release(wheel)[:2] != version.split(".")):
        return Outcome(
            False,
            f"The cuDNN that JAX loads is {version}, but the installed one is {wheel}. See what "
            "LD_LIBRARY_PATH brings in.",
        )
    described += f", with cuDNN {version}."
    if loaded < runtime.PACKING_CUDNN:
        described += (
            " That is too old for packed attention, so documents take a slower, masked way."
        )
    return Outcome(True, described, {"cudnn": version})


def _release(version: str) -> list[str]:
    return version.partition("+")[0].split(".")[:3]
