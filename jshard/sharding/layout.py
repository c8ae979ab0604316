"""Where every parameter is stored, where it is used, and why."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jshard.sharding.axes import Axes
from jshard.sharding.pipeline_schedule import Schedule
from jshard.sharding.prediction import Prediction
from jshard.sharding.rules import Rule
from jshard.sharding.specs import shard_size
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import axes_in, without
from jshard.utils.patterns import fold
from jshard.utils.statics import Statics
from jshard.utils.trees import PyTree, bytes_of, leaves_with_paths

Shapes = list[tuple[str, tuple[int, ...]]]


@dataclasses.dataclass(frozen=True)
class Placement:
    """One leaf's place. Unlike a rule's spec, these two include a stacked leaf's layer axis."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    stored: PartitionSpec
    used: PartitionSpec
    source: str
    trainable: bool
    stacked: bool
    tied_to: str | None = None
    notes: tuple[str, ...] = ()
    fp8: bool = False  # whether its matmuls run in FP8
    cast: bool | None = None  # whether `compute_dtype` casts it; None if that is whether it trains
    is_copy: bool = False  # It is cast only because a trained weight of its name and shape is.
    own_dtype: Any = None  # the model's, where `state_dtype` stores it in another
    # The layout that the model names, or else its rule: its type in code for Explicit axes.
    written: PartitionSpec | None = dataclasses.field(default=None, compare=False)

    @property
    def layer_size(self) -> int:
        return math.prod(self.shape[self.stacked :])

    def is_gathered(self, axes: Axes) -> bool:
        return axes.size(axes_in(self.stored)) > axes.size(axes_in(self.used))

    def stored_bytes(self, axes: Axes) -> int:
        return bytes_of(shard_size(self.shape, self.stored, axes), self.dtype)


@dataclasses.dataclass(frozen=True, repr=False)
class ModelLayout:
    """All that a `Plan` holds. The code that prints or saves one needs no more than this."""

    axes: Axes
    structure: Any
    placements: tuple[Placement, ...]
    activations: tuple[Rule, ...]
    zero: int
    microbatches: int
    compute_dtype: Any
    reduce_dtype: Any
    remat: str | None
    overlap: bool
    notes: tuple[str, ...] = ()
    optimizer_bytes: int | None = None  # on each device, if an optimizer was given
    prediction: Prediction | None = None  # if the solver made it
    statics: Statics = dataclasses.field(default=Statics(), compare=False)
    context_method: str | None = None  # if the user chose one
    virtual_stages: int = 1
    offload: tuple[str, ...] = ()
    recognize: bool = True
    state_dtype: Any = None

    @property
    def mesh(self) -> Mesh | AbstractMesh:
        return self.axes.mesh

    @property
    def schedule(self) -> Schedule:
        """The pipeline's. With no stage axis it has one stage."""
        return Schedule(self.axes.size(self.axes.stages), self.virtual_stages, self.microbatches)

    @property
    def shardings(self) -> PyTree:
        """The stored `NamedSharding` of every leaf, in the shape of the parameter tree.

        A leaf that is not an array has None.
        """
        return self.structure.unflatten(self.axes.sharding(p.stored) for p in self.placements)

    @functools.cached_property
    def trained(self) -> tuple[int, ...]:
        """The positions of the leaves that the optimizer sees."""
        return tuple(i for i, p in enumerate(self.placements) if p.trainable and not p.tied_to)

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {p.path: i for i, p in enumerate(self.placements)}

    @property
    def bytes_per_device(self) -> dict[str, int]:
        """Memory by kind, activations aside. With no optimizer given, Adam's is assumed."""
        axes, trained = self.axes, [self.placements[i] for i in self.trained]
        masters = sum(p.stored_bytes(axes) for p in trained)
        cast = [p for p in self.placements if p.cast and not p.trainable and not p.tied_to]
        if axes.stages:  # A stage holds its own copy of every weight that it runs.
            cast = [p for p in self.placements if not p.trainable and not p.tied_to]
        is_whole = self.zero == 0 or (self.zero == 1 and self.microbatches > 1)
        optimizer = 2 * masters if self.optimizer_bytes is None else self.optimizer_bytes
        return {
            "weights": sum(p.stored_bytes(axes) for p in self.placements),
            "compute_weights": sum(map(self._held_bytes, [*trained, *cast])),
            "gradients": sum(
                self._size_in_step(p, p.used if is_whole else p.stored) * p.dtype.itemsize
                for p in trained
            ),
            "optimizer_state": 0 if "optimizer" in self.offload else optimizer,
        }

    def _held_bytes(self, p: Placement) -> int:
        """Of the cast or gathered copy of a weight that lasts for a whole step."""
        dtype = self.compute_dtype_of(p)
        if self.axes.stages:
            return bytes_of(self._size_in_step(p, p.used if self.zero < 3 else p.stored), dtype)
        is_held = not self.is_freed(p) if self.is_fetched(p) else dtype != p.dtype
        return is_held * bytes_of(self._size_in_step(p, p.used), dtype)

    def _size_in_step(self, p: Placement, spec: PartitionSpec) -> int:
        """A stage runs its share of the layers, and all that is outside them."""
        stages = self.axes.size(self.axes.stages) if p.stacked or fold(p.path) != p.path else 1
        return shard_size(p.shape, without(spec, self.axes.stages), self.axes) // stages

    def is_fetched(self, p: Placement) -> bool:
        """Whether it is gathered, or is a stack that is cast one layer at a time.

        Microbatches share one cast of the whole stack, unless offloading shows a want of memory.
        """
        is_cast = p.stacked and self.compute_dtype_of(p) != p.dtype
        is_by_layer = bool(self.offload) or (self.microbatches == 1 and not self.axes.stages)
        return p.is_gathered(self.axes) or (is_cast and is_by_layer)

    def is_freed(self, p: Placement) -> bool:
        """Whether it is fetched again for the backward pass."""
        is_only_cast = self.microbatches == 1 and not p.is_gathered(self.axes)
        return self.is_fetched(p) and (self.zero == 3 or is_only_cast)

    def compute_dtype_of(self, placement: Placement) -> Any:
        is_cast = placement.trainable if placement.cast is None else placement.cast
        is_cast = is_cast and jnp.issubdtype(placement.dtype, jnp.floating)
        if is_cast and self.compute_dtype is not None:
            return self.compute_dtype
        return placement.dtype if placement.own_dtype is None else placement.own_dtype

    def flatten(self, params: PyTree) -> list[Any]:
        """The leaves of `params`, once they are known to be the ones that were planned."""
        found = leaves_with_paths(self.statics.split(params)[0])
        check_shapes([(path, np.shape(x)) for path, x in found], self.shapes)
        return [x for _, x in found]

    @property
    def shapes(self) -> Shapes:
        return [(p.path, p.shape) for p in self.placements]

    def trained_tree(self, structure: Any, values: Sequence[Any]) -> PyTree:
        """What the optimizer sees: the parameter tree, with None for every untrained leaf."""
        by_position = dict(zip(self.trained, values, strict=True))
        return jax.tree.unflatten(structure, map(by_position.get, range(len(self.placements))))


def check_shapes(found: Shapes, planned: Shapes) -> None:
    if found == planned:
        return
    have, want = dict(found), dict(planned)
    differences = [
        f"{path} is {have.get(path, 'absent')} here and {want.get(path, 'absent')} in the plan"
        for path in {**want, **have}
        if have.get(path) != want.get(path)
    ]
    raise ShardingError(
        "These are not the parameters that the plan was made for: "
        f"{'; '.join(differences[:3]) or 'their order differs'}. Make the plan from this model."
    )
