"""What a plan may keep in host memory."""

from collections.abc import Iterable

from jshard.utils.errors import ShardingError

OFFLOADABLE = ("optimizer", "activations")
HOST_MEMORY = "pinned_host"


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
