"""Meshes on which further axes, such as `model`, split the batch's rows too."""

import dataclasses
from collections.abc import Sequence

from jshard.sharding.mesh import Axes
from jshard.utils.errors import ShardingError

BATCH_KEY = ":rows"


@dataclasses.dataclass(frozen=True)
class _WideAxes(Axes):
    joined: tuple[str, ...]

    @property
    def batch(self) -> tuple[str, ...]:
        return (*super().batch, *self.joined)


def with_row_axes(axes: Axes, names: Sequence[str]) -> Axes:
    """`axes` with the batch's rows split over `names`, which ZeRO then treats as it does `data`."""
    plain = Axes(axes.mesh, axes.replica, axes.data, axes.model)
    if missing := [name for name in plain.batch if name not in names and axes.size([name]) > 1]:
        raise ShardingError(
            f"{BATCH_KEY} leaves out {missing[0]!r}, which always splits the batch's rows. Name it "
            "too, as in P(('data', 'model'))."
        )
    joined = tuple(n for n in axes.mesh.axis_names if n in names and n not in plain.batch)
    return _WideAxes(axes.mesh, axes.replica, axes.data, axes.model, joined) if joined else plain


def zero_axes(axes: Axes) -> tuple[str, ...]:
    """The axes over which ZeRO spreads the state."""
    return tuple(name for name in axes.batch if name != axes.replica and axes.size([name]) > 1)


def free_axes(axes: Axes) -> tuple[str, ...]:
    """The axes that are left to split weights and activations in other ways than by rows."""
    names = axes.mesh.axis_names
    return tuple(name for name in names if name not in axes.batch and axes.size([name]) > 1)
