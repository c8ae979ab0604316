"""Named arrays to and from a folder, by Orbax. Each process moves only its own shards."""

import errno
import gc
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

from jshard.checkpoints import pinned_memory, zarr_storage
from jshard.checkpoints.manifest import ZARR_FOLDER, Damaged
from jshard.sharding.offload import is_on_host, kept_like, on_device
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import explained
from jshard.utils.runtime import processes, watchdog

_COMMON_CAUSES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO)


def _handler(*, is_pinned: bool = True) -> Any:
    # The checksums are of each shard's first replica. Orbax would take a slice from every replica,
    # and a checkpoint would read as damaged if those differed in one bit.
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    return ocp.PyTreeCheckpointHandler(
        # Trained floats hardly compress, and trying takes the cores that feed the devices.
        use_compression=False,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, arrays)),
        # Unpinned, it reads each shard as it stands, and so finds what was fetched before.
        enable_pinned_host_transfer=None if is_pinned else False,
    )


class Writer:
    def __init__(self) -> None:
        self._checkpointer: Any = None
        self._is_pinned: bool | None = None

    def start(self, path: Path, arrays: Mapping[str, jax.Array]) -> None:
        """It returns once the arrays may be donated, which is usually when they are on the host."""
        # The processes must agree, since they wait for each other in different places.
        is_pinned = all(processes.gather(pinned_memory.fits(arrays)))
        if is_pinned != self._is_pinned:
            # Made in the background, a folder that cannot be made leaves every write waiting.
            options = ocp.AsyncOptions(create_directories_asynchronously=False, timeout_secs=3600)
            handler = _handler(is_pinned=is_pinned)
            self._checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
            self._is_pinned = is_pinned
        # Orbax only views what is in host memory already, and a GPU cannot donate a viewed array.
        # So an offloaded array is copied if there is room, and else written before this returns.
        offloaded = {name: x for name, x in arrays.items() if is_on_host(x.sharding)}
        if is_pinned:
            copies = {name: kept_like(on_device(x), x.sharding) for name, x in offloaded.items()}
            arrays = {**arrays, **copies}
        else:
            pinned_memory.fetch_in_groups(arrays)
        self._checkpointer.save(path, args=ocp.args.PyTreeSave(dict(arrays)))
        if offloaded and not is_pinned:
            self.finish()
            gc.collect()  # Orbax's finished writes still hold their views, in cycles.

    def finish(self) -> None:
        """Wait until every process has written its part. Any thread may call this."""
        self._checkpointer.wait_until_finished()


def read(path: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Arrays that are stored smaller than wanted get zeros. It waits for no other process."""
    arrays, is_zarr = {}, is_url(path) or (path / ZARR_FOLDER).is_dir()
    for group in pinned_memory.groups(wanted):
        with explained(f"read {path}"):
            found = zarr_storage.read(path, group) if is_zarr else _read_group(path, group)
        arrays.update(jax.block_until_ready(found))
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
    # A bucket's own answer, which follows, may quote the key that it refused.
    said = re.split(r" \[|<\?xml|<Error|with body", str(error))[0][:300]
    return next((text for text in causes if text in str(error)), said)
