"""JAX's persistent compilation cache, which spares a second start its compilations."""

from typing import Annotated, Any

import jax
from typer import Option

from jshard import ShardingError
from jshard.utils.files import disk
from jshard.utils.files.disk import as_path
from jshard.utils.log import log
from jshard.utils.runtime import compile_cache, processes

CompileCache = Annotated[
    str | None,
    Option(metavar="DIR|off", help="Keep compiled steps. Default on a GPU: ~/.cache/jshard."),
]

MAX_BYTES = 8 * 2**30
_IS_ENABLED_BY_JAX = compile_cache.is_enabled()


def use_compile_cache(choice: str | None, device: Any) -> None:
    """`choice` is a folder or "off". With neither, JAX's own setting comes before the default.

    Every process calls it.
    """
    is_set = bool(jax.config.values["jax_compilation_cache_dir"])
    if choice != "off" and (choice or not (is_set or device.platform == "cpu")):
        _set_folder(choice)
    compile_cache.set_enabled(_IS_ENABLED_BY_JAX and choice != "off")
    compile_cache.disable_unless_shared(device)


def _set_folder(choice: str | None) -> None:
    disk.require_local("--compile-cache", choice or "")
    folder = as_path(choice) if choice else disk.cache_folder()
    try:
        disk.make_writable(folder, 0o700)  # What it holds gets run.
    except OSError as error:
        message = f"Cannot keep compiled steps in {folder}: {error.strerror}."
        if choice:
            raise ShardingError(f"{message} Give another --compile-cache, or off.") from error
        log(message)
        return
    if processes.is_first():
        disk.trim(dict.fromkeys(folder.glob("jit_*-cache"), ()), MAX_BYTES)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
