"""What a pass is told of a program's inputs and outputs."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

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

    @functools.cached_property
    def weights(self) -> list[Weight]:
        return weights_of(self.plan)
