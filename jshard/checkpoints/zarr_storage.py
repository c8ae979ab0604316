"""Named arrays to and from a bucket, by TensorStore. Orbax's own writer knows no S3.

Each array is a Zarr folder with a chunk for each shard, so no two processes write one object.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from jshard.checkpoints import pinned_memory
from jshard.checkpoints.manifest import ZARR_FOLDER, Damaged
from jshard.utils.files.buckets import kvstore_of
from jshard.utils.runtime import processes, watchdog

# An object is sent in one request, and is sent again whole if that fails.
_CHUNK_BYTES = 2**28
# TensorStore's codes for faults of the server or the network, which say nothing of the objects.
_NOT_DAMAGE = (
    *("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "CANCELLED"),
    *("PERMISSION_DENIED", "UNAUTHENTICATED", "INTERNAL", "UNKNOWN"),
)


class Writer:
    def __init__(self) -> None:
        self._path: Any = None
        self._arrays: list[tuple[str, dict[str, Any], list[Any]]] = []

    def start(self, path: Any, arrays: Mapping[str, jax.Array]) -> None:
        """It returns once this process's shards are copied, so the arrays may be donated."""
        self._path, self._arrays = path, []
        for group in pinned_memory.groups(arrays):
            own = {
                name: [shard for shard in x.addressable_shards if not shard.replica_id]
                for name, x in group.items()
            }
            for shard in (shard for shards in own.values() for shard in shards):
                shard.data.copy_to_host_async()
            for name, shards in own.items():
                copies = [(shard.index, np.array(shard.data)) for shard in shards]
                self._arrays.append((name, _metadata(group[name]), copies))

    def finish(self) -> None:
        """Write this process's part, and wait until every process has. Any thread may call this."""
        arrays, self._arrays, writes = self._arrays, [], list[Any]()
        context = ts.Context()
        for name, metadata, shards in arrays:
            spec: Any = {"driver": "zarr", "kvstore": kvstore_of(self._path / ZARR_FOLDER / name)}
            spec |= {"metadata": metadata, "store_data_equal_to_fill_value": True}
            if processes.is_first():
                writes.append(ts.open(spec, create=True, context=context))
            store = ts.open(spec, open=True, assume_metadata=True, context=context).result()
            writes += [
                store[index].write(x, can_reference_source_data_indefinitely=True)
                for index, x in shards
            ]
        for write in writes:
            write.result()
            watchdog.note_progress()
        processes.meet(f"wrote {self._path}")


def _metadata(x: jax.Array) -> dict[str, Any]:
    chunks = list(x.sharding.shard_shape(x.shape))
    for i in range(len(chunks)):
        for factor in (2, 3, 5, 7):
            while np.prod(chunks) * x.dtype.itemsize > _CHUNK_BYTES and chunks[i] % factor == 0:
                chunks[i] //= factor
    dtype = x.dtype.str if x.dtype.type.__module__ == "numpy" else x.dtype.name
    return {"shape": x.shape, "chunks": chunks, "dtype": dtype, "compressor": None}


def read(path: Any, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Also of a checkpoint that Orbax wrote, and that was then copied to a bucket."""
    is_own, context = (path / ZARR_FOLDER).exists(), ts.Context()

    def opened(name: str) -> Any:
        in_orbax = {"driver": "ocdbt", "base": kvstore_of(path), "path": f"{name}/"}
        kvstore = kvstore_of(path / ZARR_FOLDER / name) if is_own else in_orbax
        return ts.open({"driver": "zarr", "kvstore": kvstore}, read=True, context=context)

    try:
        stores = {name: opened(name) for name in wanted}
        reads = {name: _start_reads(stores[name].result(), x) for name, x in wanted.items()}
        return {name: _placed(reads.pop(name), x) for name, x in wanted.items()}
    except ValueError as error:
        if str(error).startswith(_NOT_DAMAGE):
            raise OSError(f"its server gave {str(error).partition(':')[0]}") from None
        raise Damaged("its arrays cannot be read") from error


def _start_reads(store: Any, like: jax.ShapeDtypeStruct) -> dict[str, Any]:
    """By each shard's index. What lies past the stored shape is padding."""
    indices = like.sharding.addressable_devices_indices_map(like.shape).values()
    unique = {str(index): index for index in indices}
    return {
        key: store[
            tuple(slice(*x.indices(n)) for x, n in zip(index, store.shape, strict=True))
        ].read()
        for key, index in unique.items()
    }


def _placed(reads: Mapping[str, Any], like: jax.ShapeDtypeStruct) -> jax.Array:
    def shard(index: Any) -> np.ndarray:
        found = reads[str(index)].result()
        whole = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
        whole[tuple(map(slice, found.shape))] = found
        return whole

    return jax.make_array_from_callback(like.shape, like.sharding, shard)
