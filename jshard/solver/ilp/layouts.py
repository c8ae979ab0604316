"""An array's layout, and the collectives that change it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jshard.hardware.costs import CollectiveTime, collective_time
from jshard.hardware.gpu import Hardware
from jshard.sharding.axes import Axes, device_groups
from jshard.sharding.specs import format_spec
from jshard.utils.partition_specs import Dims, dims_of, spec_of

Names = tuple[str, ...]


class Layout(NamedTuple):
    """On each mesh axis an array is split along a dimension, a partial sum, or else replicated."""

    dims: Dims
    partial: Names = ()

    @property
    def split(self) -> Names:
        return tuple(name for dim in self.dims for name in dim)

    def __str__(self) -> str:
        text = format_spec(spec_of(self.dims)) if self.split else "replicated"
        return f"{text} (partial on {'+'.join(self.partial)})" if self.partial else text


class Move(NamedTuple):
    kind: str
    axes: Names
    bytes: float  # of the whole array that the group shares: a gather's result, or else the operand
    is_strided: bool = False  # along an inner dimension, so that XLA transposes round it


class Cluster:
    """A mesh on some hardware. Axes of one device are left out of every layout."""

    def __init__(self, axes: Axes, hardware: Hardware) -> None:
        self.axes, self.hardware, mesh = axes, hardware, axes.mesh
        self.sizes = {name: size for name, size in mesh.shape.items() if size > 1}
        self.batch = axes.wide(axes.batch)
        ids = mesh.device_ids if isinstance(mesh, Mesh) else np.arange(mesh.size)
        # Ids may have gaps between processes, so only their order is used.
        self._devices = np.argsort(np.argsort(ids, axis=None))
        self._times: dict[Move, CollectiveTime] = {}

    def size(self, names: Sequence[str]) -> int:
        return math.prod(self.sizes[name] for name in names)

    def layout(self, spec: PartitionSpec, rank: int) -> Layout:
        return Layout(tuple(tuple(n for n in d if n in self.sizes) for d in dims_of(spec, rank)))

    def elements(self, shape: Sequence[int], layout: Layout) -> float:
        return math.prod(shape) / self.size(layout.split)

    def time(self, move: Move) -> CollectiveTime:
        if move not in self._times:
            groups = self._groups(move.axes)
            self._times[move] = collective_time(self.hardware, move.kind, groups, move.bytes)
        return self._times[move]

    def _groups(self, names: Names) -> np.ndarray:
        return self._devices[device_groups(self.axes, names)]

    def moves(
        self, shape: Sequence[int], itemsize: int, source: Layout, target: Layout
    ) -> Iterator[Move]:
        """The collectives from `source` to `target`: first those that shrink the array."""
        before, after = _places(source), _places(target)
        local = [size / self.size(dim) for size, dim in zip(shape, source.dims, strict=True)]

        def move(kind: str, names: Names, places: dict[str, tuple[int, Names]]) -> Move:
            inner = max((places[name][0] for name in names if name in places), default=0)
            return Move(kind, names, math.prod(local) * itemsize, math.prod(local[:inner]) > 1)

        def shrink(names: Sequence[str]) -> None:
            for name in names:
                local[after[name][0]] /= self.sizes[name]

        shrink([name for name in after if name not in before and name not in source.partial])
        if scattered := tuple(name for name in source.partial if name in after):
            yield move("reduce-scatter", scattered, after)
            shrink(scattered)
        summed = (name for name in source.partial if name not in target.partial)
        if reduced := tuple(name for name in summed if name not in after):
            yield move("all-reduce", reduced, {})
        if swapped := tuple(
            name for name in before if after.get(name, before[name]) != before[name]
        ):
            yield move("all-to-all", swapped, after)._replace(is_strided=True)
        if gathered := tuple(name for name in before if name not in after):
            for name in gathered:
                local[before[name][0]] *= self.sizes[name]
            yield move("all-gather", gathered, before)


def _places(layout: Layout) -> dict[str, tuple[int, Names]]:
    """For each axis, the dimension that it splits and the axes that split that first."""
    return {name: (i, dim[:j]) for i, dim in enumerate(layout.dims) for j, name in enumerate(dim)}
