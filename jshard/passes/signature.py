"""What a pass is told of a program's inputs and outputs."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import jax

from jshard.passes.weights import Weight, weights_of
from jshard.sharding.plan import Plan


@dataclasses.dataclass(frozen=True)
class Signature:
    """A program takes the plan's leaves, then the batch's arrays, and last the loss's scale."""

    plan: Plan
    gradients: Sequence[int] = ()  # the leaves whose gradients are its first outputs
    batch_arrays: int = 0
    fetched: Collection[int] = ()  # leaves that come cast and gathered already
    returned: Sequence[int] = ()  # leaves to give back last, cast and gathered
    cotangents: int = 1  # how many of its last inputs the backward pass starts from
    largest: Mapping[int, jax.Array] = dataclasses.field(default_factory=dict)  # as in Weight

    @functools.cached_property
    def weights(self) -> list[Weight]:
        weights = enumerate(weights_of(self.plan))
        return [dataclasses.replace(x, largest=self.largest.get(i)) for i, x in weights]
