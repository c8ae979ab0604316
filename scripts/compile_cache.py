"""JAX's persistent compilation cache, which spares a second start its compilations."""

from pathlib import Path
from typing import Annotated, Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from typer import Option

from jshard import ShardingError
from jshard.utils import disk
from jshard.utils.log import log

CompileCache = Annotated[
    str | None,
    Option(metavar="DIR|off", help="Keep compiled steps. Default on a GPU: ~/.cache/jshard."),
]


def _is_set() -> bool:
    return bool(jax.config.values["jax_compilation_cache_dir"])


def use_compile_cache(choice: str | None, device: Any) -> None:
    """`choice` is a folder or "off". With neither, JAX's own setting comes before the default."""
    if choice == "off":
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if choice is None and (device.platform == "cpu" or _is_set()):
        return
    folder = Path(choice).expanduser() if choice else disk.cache_folder()
    try:
        disk.make_writable(folder, 0o700)  # What it holds gets run.
    except OSError as error:
        message = f"Cannot keep compiled steps in {folder}: {error.strerror}."
        if choice:
            raise ShardingError(f"{message} Give another --compile-cache, or off.") from error
        log(message)
        return
    compilation_cache.reset_cache()  # JAX looks at the setting only once.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
