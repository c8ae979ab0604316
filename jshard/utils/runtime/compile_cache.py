"""Turn JAX's compilation cache on and off. It must serve all processes or none.

Only process 0 writes to it. If that process alone then finds a program there, the others wait for
ever for its share of XLA's autotuning. On CPUs the same mixture has hung in Gloo.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jshard.utils.log import log
from jshard.utils.runtime import processes


def is_enabled() -> bool:
    return bool(jax.config.values["jax_enable_compilation_cache"])


def set_enabled(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX looks at its settings only once.


@contextlib.contextmanager
def _restored_afterwards() -> Iterator[None]:
    was_enabled = is_enabled()
    try:
        yield
    finally:
        if is_enabled() != was_enabled:
            set_enabled(was_enabled)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    with _restored_afterwards():
        set_enabled(False)
        yield


def disable_unless_shared(device: Any) -> None:
    """Every process calls it, before it compiles anything that may be in the cache."""
    if jax.process_count() == 1:
        return
    was_enabled = is_enabled()
    folder = jax.config.values["jax_compilation_cache_dir"] if was_enabled else None
    set_enabled(False)  # Asking the others compiles too.
    folders = processes.gather(str(folder or ""))
    if not any(folders):
        return
    if device.platform == "cpu":
        log("The compilation cache is off, as it always is with several processes on CPUs.")
    elif len(set(folders)) == 1 and _is_shared(folders[0]):
        set_enabled(True)
    else:
        log(
            f"The compilation cache is off, since not every process uses {max(folders)}. Put it "
            "on a file system that all hosts share, at the same path."
        )


@contextlib.contextmanager
def only_if_shared(device: Any) -> Iterator[None]:
    with _restored_afterwards():
        disable_unless_shared(device)
        yield


def _is_shared(folder: str) -> bool:
    if "://" in folder:  # A bucket is the same from everywhere.
        return True
    probe = Path(folder, f"shared-{processes.gather(secrets.token_hex(8))[0]}")
    if processes.is_first():
        with contextlib.suppress(OSError):
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
    processes.gather(None)
    is_seen = all(processes.gather(os.path.exists(probe)))
    if processes.is_first():
        with contextlib.suppress(OSError):
            probe.unlink()
    return is_seen


def guard(device: Any) -> None:
    """For the calls with which every process of a user's own loop begins."""
    if is_enabled() and jax.config.values["jax_compilation_cache_dir"]:
        disable_unless_shared(device)
