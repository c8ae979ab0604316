"""Where a mixture's tokens and experts lie, and how many rows each exchange carries."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jshard.sharding.axes import Axes
from jshard.sharding.scope import current_scope
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import spec_of

# A round of overflow aims at so many rows in its matmuls, to be worth its fixed costs.
_ROUND_ROWS = 4096
# Narrower experts than this spend long on their all-to-alls, which are then hidden in chunks.
_WIDE_EXPERT, _MOST_CHUNKS, _LEAST_CHUNK = 8192, 4, 8
# Each chunk reads every expert's weights, which a matmul of so many rows hides.
_CHUNK_ROWS = 2048

Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class ExpertLayout:
    """Mesh axes of more than one device, by what they do here. Outside a plan there are none."""

    axes: Axes | None = None
    batch: Names = ()
    sequence: Names = ()  # the tensor axes too: every device routes tokens of its own
    groups: Names = ()  # each of which has all the experts, and keeps its tokens to itself
    expert: Names = ()
    tensor: Names = ()
    features: Names = ()  # the tensor axes, if they divide an expert's width
    overlap: bool = False

    @classmethod
    def current(cls, experts: int, expert_width: int) -> "ExpertLayout":
        scope = current_scope()
        if not scope or scope.axes.mesh.size == 1 or jax.sharding.get_abstract_mesh().manual_axes:
            return cls()
        axes = scope.axes
        if spare := experts % axes.size(axes.experts):
            raise ShardingError(
                f"{axes.describe(axes.experts)} does not divide the {experts} experts: {experts} % "
                f"{axes.size(axes.experts)} = {spare}. Choose a size that divides {experts}, and "
                "give the other devices to data."
            )
        return cls(
            axes,
            batch=axes.wide(axes.batch),
            sequence=(*axes.wide(axes.sequence), *axes.tensor),
            groups=tuple(x for x in axes.wide(axes.gradient) if x not in axes.experts),
            expert=axes.experts,
            tensor=axes.tensor,
            features=() if expert_width % axes.size(axes.tensor) else axes.tensor,
            overlap=scope.overlap,
        )

    def size(self, names: Sequence[str]) -> int:
        return self.axes.size(names) if self.axes else 1

    @property
    def tokens(self) -> PartitionSpec:
        """`[batch, seq, ...]`."""
        return spec_of([self.batch, self.sequence])

    @property
    def own(self) -> PartitionSpec:
        """`[device, ...]`: something that each device knows of its own tokens."""
        return spec_of([(*self.batch, *self.sequence)])

    @property
    def rows(self) -> PartitionSpec:
        """`[row, expert, ...]`: tokens on their way to or from their experts."""
        return spec_of([(*self.groups, *self.tensor), self.expert])

    def on_shards(self, function: Callable[..., Any], before: Any, after: Any) -> Any:
        if self.axes is None:
            return function
        return jax.shard_map(function, mesh=self.axes.mesh, in_specs=before, out_specs=after)

    def constrain(self, x: jax.Array, *dims: Names) -> jax.Array:
        return self.axes.constrain(x, spec_of(dims)) if self.axes else x

    def as_tokens(self, x: jax.Array) -> jax.Array:
        """`[batch, seq, ...]`, split as the tokens are wherever that divides."""
        dims = zip((self.batch, self.sequence), x.shape, strict=False)
        return self.constrain(
            x, *(() if size % self.size(names) else names for names, size in dims)
        )

    def swap(self, x: jax.Array) -> jax.Array:
        """On a shard, an all-to-all: `[destination, ...]` becomes `[source, ...]`."""
        return jax.lax.all_to_all(x, self.expert, 0, 0, tiled=True) if self.expert else x


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Counts of the rows that one device sends to one expert."""

    experts: int
    mean: float  # under even routing
    most: int  # under any routing
    slots: int  # that are always sent, full or not
    block: int  # in each round of overflow
    chunks: int

    @classmethod
    def of(
        cls, layout: ExpertLayout, shape: Sequence[int], tokens: int, top_k: int, headroom: float
    ) -> "Sizes":
        """For experts of `shape`, on a device with so many `tokens`."""
        experts, _, width = shape
        mean = tokens * top_k / experts
        # With fewer choices than experts, as in decoding, it is best to read only those chosen.
        slots = 0 if mean < 1 else min(tokens, _aligned(min(tokens, mean * headroom)))
        senders = layout.size((*layout.expert, *layout.features))
        block = max(_LEAST_CHUNK, mean / 4, min(mean, _ROUND_ROWS / senders))
        is_narrow = travels_in_chunks(width // layout.size(layout.features))
        wanted = min(_MOST_CHUNKS, max(2, slots * senders // _CHUNK_ROWS))
        chunks = wanted if layout.expert and layout.overlap and is_narrow else 1
        chunks = max(1, min(chunks, slots // _LEAST_CHUNK))
        return cls(experts, mean, tokens, slots, min(tokens, _aligned(block)), chunks)

    @property
    def spans(self) -> list[slice]:
        """The slots of each chunk."""
        ends = [_aligned(self.slots * i / self.chunks) for i in range(self.chunks)]
        return [slice(*pair) for pair in itertools.pairwise([*ends, self.slots])]


def travels_in_chunks(expert_width: int) -> bool:
    return expert_width < _WIDE_EXPERT


def _aligned(rows: float) -> int:
    """Rounded up, and to a multiple that suits tensor cores where that adds little."""
    multiple = 8 if rows >= 128 else 1
    return math.ceil(rows / multiple) * multiple
