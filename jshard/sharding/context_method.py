"""How attention shares its work over the context axis: by heads, by queries, or by both."""

import functools
import math
from typing import NamedTuple

from jshard.hardware.costs import collective_time, kernel_seconds
from jshard.hardware.gpu import Hardware
from jshard.hardware.profiles import HARDWARE, nearest_hardware
from jshard.hardware.topology import devices_of
from jshard.sharding.axes import Axes, device_groups
from jshard.utils.errors import ShardingError

METHODS = ("all-to-all", "all-gather")
# Every cost grows in step with the length, so one length decides for all.
_TOKENS = 2**14
# Arrays that cross in a step: queries, outputs and their gradients; keys, values and theirs.
_QUERY_TRIPS, _KEY_TRIPS = 6, 6
# Bytes of memory that one more stripe of keys touches for each number of the queries.
_MERGE_BYTES = 40


class Heads(NamedTuple):
    """Those that the devices of one context group share."""

    queries: int
    keys: int
    dim: int


class Split(NamedTuple):
    """A device gets one group of heads, all of their keys, and every `stripes`th query."""

    head_groups: int
    stripes: int

    def __str__(self) -> str:
        by_heads = f"all-to-all (Ulysses) into {self.head_groups} groups of heads"
        by_keys = f"all-gather of keys and values for {self.stripes} even stripes of queries"
        return " and ".join([by_heads] * (self.head_groups > 1) + [by_keys] * (self.stripes > 1))


def check_method(method: str | None, axes: Axes) -> None:
    if method is not None and method not in METHODS:
        raise ShardingError(f"context_method={method!r} is not one of {', '.join(METHODS)}.")
    if method is not None and not axes.sequence:
        raise ShardingError(
            f"context_method={method!r} needs a context axis, and this mesh has none. Add one, as "
            "in make_mesh(context=8) or --mesh context=8, or leave the method out."
        )


@functools.lru_cache(maxsize=256)
def choose_split(axes: Axes, method: str | None, heads: Heads, head_shards: int) -> Split:
    """`heads` are the model's, of which tensor parallelism makes `head_shards` parts first."""
    shards, own = axes.sequence_shards, heads.queries // head_shards
    if method == "all-gather":
        return Split(1, shards)
    if method == "all-to-all" and own % shards:
        tensor = f" / {head_shards} (tensor parallelism)" if head_shards > 1 else ""
        raise ShardingError(
            f"The context method all-to-all gives each device of {axes.describe(axes.sequence)} "
            f"whole heads, but {heads.queries} heads{tensor} % {shards} = {own % shards}. Leave "
            f"the method out, use all-gather, or choose a context size that divides {own}."
        )
    if method == "all-to-all" or shards == 1:
        return Split(shards, 1)
    splits = [Split(n, shards // n) for n in range(shards, 0, -1) if not (own % n or shards % n)]
    devices = devices_of(axes.mesh)
    is_gpu = devices and devices[0].platform == "gpu"
    hardware = nearest_hardware(devices) if is_gpu else HARDWARE["h100"]
    return min(splits, key=lambda x: split_seconds(axes, x, heads, head_shards, _TOKENS, hardware))


def split_seconds(
    axes: Axes, split: Split, heads: Heads, head_shards: int, tokens: int, hardware: Hardware
) -> float:
    """What `split` adds to one call and its gradient, with so many 16-bit tokens on a device."""
    groups = device_groups(axes, axes.sequence)
    head, parts = 2 * tokens * heads.dim, head_shards * split.head_groups
    queries = head * heads.queries // head_shards
    keys = head * axes.sequence_shards * math.lcm(heads.keys, parts) // parts
    for_keys = "all-gather" if split.head_groups == 1 else "all-to-all"
    return (
        _QUERY_TRIPS * collective_time(hardware, "all-to-all", groups, queries).transfer
        + _KEY_TRIPS * collective_time(hardware, for_keys, groups, keys).transfer
        + kernel_seconds(hardware, (split.stripes - 1) * queries / 2 * _MERGE_BYTES)
    )


def describe_method(
    axes: Axes, method: str | None, heads: tuple[int, int, int] | None
) -> list[str]:
    """A note for the plan. Only some models declare their `heads`."""
    if not axes.sequence:
        return []
    start = f"Each sequence is split over {axes.describe(axes.sequence)}."
    if heads is None:
        how = method or "the method that the cost model prefers for its heads, which inspect shows"
        return [f"{start} jshard.nn.attention uses {how}."]
    tensor = axes.size(axes.tensor)
    split = choose_split(axes, method, Heads(*heads), 1 if heads[0] % tensor else tensor)
    return [f"{start} Attention uses {split}, {'as asked' if method else 'by the cost model'}."]
