"""Sequences from several sources, and their batches in an order that only the seed decides."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jshard.data.sequences import Batch, Sequences
from jshard.utils.errors import ShardingError, require_count

MAX_WEIGHT_RATIO = 10**6


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Sequences of `seq` tokens, which stay on disk. `read` and `mix` make one.

    Attributes:
        held_out: The part that `read` was told to hold out, or None.
        ends: The tokens that end its documents and its assistant's turns.
        counts: How many tokens, chats and targets it has, and what was cut or left out.
    """

    name: str
    seq: int
    sources: tuple[Sequences, ...] = dataclasses.field(repr=False)
    weights: tuple[float, ...] | None = None  # of each source
    held_out: "Dataset | None" = None
    ends: tuple[int, ...] = ()
    counts: dict[str, int] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return self._starts[-1]

    def batches(self, batch: int, *, seed: int = 0, epochs: int | None = None) -> Any:
        """Batches of `batch` sequences as a Grain `MapDataset`, shuffled anew for each epoch.

        Each is a dict for `jshard.models.loss`: `tokens`, and where they matter `mask` and
        `segments`. Without `epochs` there is no end to them. With it, each sequence comes exactly
        that often, and sequences with no target fill each epoch's last batch.
        """
        return self.rows_of_batches(batch, range(batch), seed=seed, epochs=epochs)

    def validation_batches(self, batch: int) -> Any:
        """Each sequence once and in order, as a Grain `MapDataset`. The last batch is padded."""
        return self.rows_of_validation(batch, range(batch))

    def steps(self, batch: int, epochs: int = 1) -> int:
        """How many batches that many epochs take."""
        require_count("batch", batch)
        require_count("epochs", epochs)
        return epochs * -(-len(self) // batch)

    @property
    def has_chats(self) -> bool:
        return any(source.has_chats for source in self.sources)

    @property
    def digest(self) -> str:
        """It depends on the tokens, and not on the files' names or dates."""
        first, *others = (source.tokens.digest for source in self.sources)
        return hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first

    def _keys(self, *, is_padded: bool) -> list[str]:
        """What a batch holds."""
        has_segments = self.has_chats or any(x.separator is not None for x in self.sources)
        return ["tokens", *["mask"] * (is_padded or self.has_chats), *["segments"] * has_segments]

    def rows_of_batches(
        self, batch: int, rows: Sequence[int], *, seed: int, epochs: int | None, position: int = 0
    ) -> Any:
        """Only these `rows` of `batches`, for one host, and after `position` sequences."""
        if epochs is not None and self.weights:
            raise ShardingError("A mixture by weight has no epochs. Give it a number of steps.")
        padded, count, order = self.steps(batch) * batch, len(self), self._order(seed)
        if epochs is None:
            return self._batches(
                order.__getitem__, range(position, sys.maxsize, batch), rows, False
            )

        def index(place: int) -> int | None:
            epoch, within = divmod(place, padded)
            return order[epoch * count + within] if within < count else None

        starts = range(position, self.steps(batch, epochs) * batch, batch)
        return self._batches(index, starts, rows, True)

    def rows_of_validation(self, batch: int, rows: Sequence[int], limit: int | None = None) -> Any:
        """Only these `rows` of `validation_batches`, of up to `limit` sequences, evenly spread."""
        require_count("batch", batch)
        count = min(limit or len(self), len(self))

        def index(place: int) -> int | None:
            return place * len(self) // count if place < count else None

        return self._batches(index, range(0, count, batch), rows, True)

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.sources))]

    def _order(self, seed: int) -> Any:
        import grain

        # Grain adds the epoch to the seed, so seed 1 would repeat the second epoch of seed 0.
        seeds = np.random.SeedSequence(seed).generate_state(len(self.sources)).tolist()
        spans = itertools.pairwise(self._starts) if self.weights else [(0, len(self))]
        orders = [
            grain.MapDataset.range(*span).shuffle(own).repeat()
            for span, own in zip(spans, seeds, strict=False)
        ]
        return grain.MapDataset.mix(orders, self.weights) if len(orders) > 1 else orders[0]

    def _batches(
        self, index: Callable[[int], Any], starts: range, rows: Sequence[int], is_padded: bool
    ) -> Any:
        import grain

        keys = self._keys(is_padded=is_padded)

        def batch(start: int) -> Batch:
            found = [self._sequence(index(start + row)) for row in rows]
            return {key: np.stack([sequence[key] for sequence in found]) for key in keys}

        return grain.MapDataset.range(starts.start, starts.stop, starts.step).map(batch)

    def _sequence(self, index: int | None) -> Batch:
        if index is None:
            zeros = np.zeros(self.seq, np.int32)
            return {"tokens": zeros, "mask": zeros.astype(bool), "segments": zeros}
        source = bisect.bisect_right(self._starts, index) - 1
        return self.sources[source][index - self._starts[source]]


def mix(datasets: Sequence[Dataset], weights: Sequence[float] | None = None) -> Dataset:
    """One dataset of several. Each gives its weight's share of the sequences, however large it is.

    A source that runs out starts again. Without weights, an epoch has each sequence once.
    """
    if len({dataset.seq for dataset in datasets}) != 1:
        raise ShardingError("To mix datasets, give at least one, and read all with the same seq.")
    if weights is None and any(dataset.weights for dataset in datasets):
        raise ShardingError("One of the datasets is a mixture by weight, so all need a weight.")
    held = [dataset.held_out for dataset in datasets if dataset.held_out]
    names = dict.fromkeys(dataset.name for dataset in datasets)
    keys = dict.fromkeys(key for dataset in datasets for key in dataset.counts)
    return Dataset(
        ", ".join(names),
        datasets[0].seq,
        tuple(source for dataset in datasets for source in dataset.sources),
        None if weights is None else _of_sources(datasets, weights),
        mix(held) if held else None,
        tuple(dict.fromkeys(end for dataset in datasets for end in dataset.ends)),
        {key: sum(dataset.counts.get(key, 0) for dataset in datasets) for key in keys},
    )


def check_weights(weights: Sequence[float], count: int) -> None:
    if len(weights) != count:
        raise ShardingError(
            f"{len(weights)} weights were given for {count} sources. Give one each."
        )
    are_positive = all(0 < weight < math.inf for weight in weights)
    if not are_positive or max(weights) / min(weights) > MAX_WEIGHT_RATIO:
        raise ShardingError(
            f"The weights {', '.join(map(str, weights))} must be positive numbers, the largest at "
            f"most {MAX_WEIGHT_RATIO:,} times the smallest."
        )


def _of_sources(datasets: Sequence[Dataset], weights: Sequence[float]) -> tuple[float, ...]:
    check_weights(weights, len(datasets))
    found = []
    for dataset, weight in zip(datasets, weights, strict=True):
        own = dataset.weights or [len(source) for source in dataset.sources]
        found += [weight / max(weights) * (share / sum(own)) for share in own]
    return tuple(share / sum(found) for share in found)
