"""What NCCL and CUDA take of each GPU, against what JAX leaves them."""

import ctypes
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jshard.hardware.memory import NVLS_VARIABLE
from jshard.scripts.check.common import Outcome, Setup, not_tested
from jshard.utils.text import format_bytes

ADVICE = (
    f"Unset {NVLS_VARIABLE}, see in nvidia-smi that no other program holds memory, or set "
    "XLA_PYTHON_CLIENT_MEM_FRACTION to less than it is."
)
# For the kernels and CUDA graphs of a large step, which are loaded outside JAX's memory too.
LEAST_SPARE = 2**29
_MOST_AXES, _ELEMENTS = 3, 2**16


class Room(NamedTuple):
    """In bytes, of one GPU."""

    left: int  # by JAX
    taken: int  # of that

    @property
    def spare(self) -> int:
        return self.left - self.taken


def check(setup: Setup) -> Outcome:
    groupings, program = grouped_collectives(setup)
    jax.block_until_ready(program())
    if not (rooms := [room for device in setup.own_devices if (room := room_of(device))]):
        return not_tested("only a GPU has memory for NCCL.")
    room = min(rooms, key=lambda room: room.spare)
    detail = (
        f"With devices grouped in {groupings} ways, NCCL and CUDA take {format_bytes(room.taken)} "
        f"of the {format_bytes(room.left)} that JAX leaves on a GPU (measured)."
    )
    figures = {"groupings": groupings, "taken_bytes": room.taken, "left_bytes": room.left}
    return Outcome(room.spare >= LEAST_SPARE, detail, figures)


def grouped_collectives(setup: Setup) -> tuple[int, Any]:
    """A program with as many communicators as a step on three axes has, and their number."""
    count, sizes = len(setup.devices), list[int]()
    while len(sizes) < _MOST_AXES - 1 and count % 2 == 0 and count > 2:
        count, sizes = count // 2, [*sizes, 2]
    names = tuple(f"axis{i}" for i in range(len(sizes) + 1))
    mesh = Mesh(np.reshape(setup.devices, (count, *sizes)), names)
    groupings = {names, *itertools.combinations(names, 1), *itertools.pairwise(names)}

    def run() -> jax.Array:
        x = jnp.full(_ELEMENTS * math.prod(mesh.axis_sizes), jax.lax.axis_index(names), jnp.float32)
        for axes in sorted(groupings):  # Rings and direct sends have buffers of their own.
            x += jax.lax.psum(jax.lax.all_to_all(x, axes, 0, 0, tiled=True), axes)
        return x[:1]

    return len(groupings), jax.jit(
        jax.shard_map(run, mesh=mesh, in_specs=(), out_specs=jax.P(names))
    )


def room_of(device: Any) -> Room | None:
    stats = device.memory_stats() if device.platform == "gpu" else None
    if not stats or "bytes_limit" not in stats:
        return None
    free, total = driver_memory(device.local_hardware_id)
    pool = stats.get("pool_bytes", stats["bytes_limit"])
    return Room(total - stats["bytes_limit"], total - free - pool)


def driver_memory(ordinal: int) -> tuple[int, int]:
    """The free and the total bytes of a GPU. JAX reports only on its own pool."""
    cuda = ctypes.CDLL("libcuda.so.1")
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"CUDA's {name} gave the error {status}")

    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    call("cuCtxPopCurrent_v2", ctypes.byref(context))
    call("cuDevicePrimaryCtxRelease_v2", device)
    return free.value, total.value
