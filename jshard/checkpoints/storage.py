"""Named arrays to and from a folder, by Orbax. Each process moves only its own shards."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

from jshard.checkpoints import pinned_memory
from jshard.checkpoints.manifest import Damaged
from jshard.utils import processes, watchdog

_COMMON_CAUSES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO)


def _handler(**options: Any) -> Any:
    # Trained floats hardly compress, and trying takes the cores that feed the devices.
    return ocp.PyTreeCheckpointHandler(use_compression=False, **options)


def _unpinned_handler() -> Any:
    """It reads each shard's first replica as it stands, and so finds what was fetched before."""
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return _handler(enable_pinned_host_transfer=False, type_handler_registry=registry)


class Writer:
    def __init__(self) -> None:
        self._checkpointer: Any = None
        self._is_pinned: bool | None = None

    def start(self, path: Path, arrays: Mapping[str, jax.Array]) -> None:
        """It returns once the arrays are on the host, and may be donated."""
        # The processes must agree, since the two handlers cut an array into different chunks.
        is_pinned = all(processes.gather(pinned_memory.fits(arrays)))
        if is_pinned != self._is_pinned:
            # Made in the background, a folder that cannot be made leaves every write waiting.
            options = ocp.AsyncOptions(create_directories_asynchronously=False, timeout_secs=3600)
            handler = _handler() if is_pinned else _unpinned_handler()
            self._checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
            self._is_pinned = is_pinned
        if not is_pinned:
            pinned_memory.fetch_in_groups(arrays)
        self._checkpointer.save(path, args=ocp.args.PyTreeSave(dict(arrays)))

    def finish(self) -> None:
        """Wait until every process has written its part. Any thread may call this."""
        self._checkpointer.wait_until_finished()


def read(path: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Arrays that are stored smaller than wanted get zeros. It waits for no other process."""
    arrays = {}
    for group in pinned_memory.groups(wanted):
        arrays.update(jax.block_until_ready(_read_group(path, group)))
        watchdog.note_progress()
    return arrays


def _read_group(path: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    options = {
        name: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape, strict=False)
        for name, x in wanted.items()
    }
    arguments = ocp.args.PyTreeRestore(dict(wanted), restore_args=options, partial_restore=True)
    try:
        return _handler().restore(epath.Path(path), args=arguments)
    except Exception as error:  # Orbax raises nothing narrower.
        is_device_fault = isinstance(error, jax.errors.JaxRuntimeError | MemoryError)
        if is_device_fault or "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise Damaged("its arrays cannot be read") from error


def cause(error: BaseException) -> str:
    """TensorStore buries the system's own words in a page of detail."""
    causes = (os.strerror(code) for code in _COMMON_CAUSES)
    return next((text for text in causes if text in str(error)), str(error)[:300])
