"""What a plan may keep in host memory, and the way there and back."""

from collections.abc import Iterable

import jax
from jax.sharding import NamedSharding, Sharding

from jshard.utils.errors import ShardingError

OFFLOADABLE = ("optimizer", "activations")
HOST_MEMORY, DEVICE_MEMORY = "pinned_host", "device"


def read_offload(offload: str | Iterable[str] | None, remat: str | None) -> tuple[str, ...]:
    given = list(offload) if isinstance(offload, list | tuple | set | frozenset) else [offload]
    for name in given:
        if name is not None and name not in OFFLOADABLE:
            raise ShardingError(f"offload={name!r} is not one of {' and '.join(OFFLOADABLE)}.")
    if "activations" in given and remat == "none":
        raise ShardingError(
            "Offloading activations moves what a remat policy saves, and remat='none' has no "
            "policy. Leave remat unset, which is then 'full', or choose another."
        )
    return tuple(name for name in OFFLOADABLE if name in given)


def in_memory(sharding: NamedSharding, kind: str) -> NamedSharding:
    """Compile-only devices list no memories, so JAX forgets a kind unless the mesh is abstract."""
    moved = sharding.with_memory_kind(kind)
    if moved.memory_kind == kind:
        return moved
    return NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind=kind)


def is_on_host(sharding: Sharding | None) -> bool:
    return getattr(sharding, "memory_kind", None) == HOST_MEMORY


def on_device(x: jax.Array) -> jax.Array:
    """`x` where a kernel can read it."""
    if not is_on_host(x.sharding):
        return x
    return _to_device(x)


@jax.jit
def _to_device(x: jax.Array) -> jax.Array:
    """Outside a jit, the CPU client of jax 0.12 cannot copy what a step left in host memory."""
    return jax.device_put(x, jax.memory.Space.Device)


def kept_like(x: jax.Array, other: Sharding) -> jax.Array:
    """`x` in host memory if `other` is. It waits, so that the device's copy can be freed."""
    if not is_on_host(other):
        return x
    return jax.device_put(x, x.sharding.with_memory_kind(HOST_MEMORY)).block_until_ready()
