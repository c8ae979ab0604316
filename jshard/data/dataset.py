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
        notes: Its tokenizer and chat template, which a run's folder remembers.
    """

    name: str
    seq: int
    sources: tuple[Sequences, ...] = dataclasses.field(repr=False)
    weights: tuple[float, ...] | None = None  # of each source
    held_out: "Dataset | None" = None
    ends: tuple[int, ...] = ()
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return self._starts[-1]

    def batches(self, batch: int, *, seed: int = 0, epochs: int | None = None) -> Any:
        """Batches of `batch` sequences as a Grain `MapDataset`, shuffled anew for each epoch.

        Each is a dict for `jshard.models.loss`: `tokens`, and where they matter `mask` and
        `segments`. Without `epochs` there is no end to them. With it, each sequence comes exactly
        that often, and sequences with no target fill each epoch's last batch.
        """
        if epochs is not None and self.weights:
            raise ShardingError("A mixture by weight has no epochs. Give it a number of steps.")
        padded, count, order = self.steps(batch) * batch, len(self), self._order(seed)

        def index(place: int) -> int | None:
            epoch, within = divmod(place, padded)
            return order[epoch * count + within] if within < count else None

        if epochs is None:
            found = self._batches(order.__getitem__, range(0, sys.maxsize, batch), is_padded=False)
        else:
            starts = range(0, self.steps(batch, epochs) * batch, batch)
            found = self._batches(index, starts, is_padded=True)
        found.notes = {"ends": list(self.ends), **self.notes}
        found.identity = {
            "--seq": self.seq,
            "--seed": seed,
            "tokens": self.counts.get("tokens"),
            "digest": self.digest[:16],
            "sequences to train on": count,
            "--data-weights": self.weights and [round(share, 12) for share in self.weights],
            # Padding ends each epoch, so a position means one thing only for one size of batch.
            "the --batch of --epochs": batch if epochs else None,
        }
        return found

    def validation_batches(self, batch: int, limit: int | None = None) -> Any:
        """Each sequence once and in order, or `limit` of them evenly spread, as `batches` are.

        The last batch is padded.
        """
        require_count("batch", batch)
        count = min(limit or len(self), len(self))

        def index(place: int) -> int | None:
            return place * len(self) // count if place < count else None

        return self._batches(index, range(0, count, batch), is_padded=True)

    def steps(self, batch: int, epochs: int = 1) -> int:
        """How many batches that many epochs take."""
        require_count("batch", batch)
        require_count("epochs", epochs)
        return epochs * -(-len(self) // batch)

    @property
    def has_chats(self) -> bool:
        return any(source.has_chats for source in self.sources)

    @property
    def has_only_chats(self) -> bool:
        return all(source.has_chats for source in self.sources)

    @property
    def digest(self) -> str:
        """It depends on the tokens, and not on the files' names or dates."""
        first, *others = (source.tokens.digest for source in self.sources)
        return hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first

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

    def _batches(self, index: Callable[[int], Any], starts: range, *, is_padded: bool) -> Any:
        from jshard.data.batches import Batches  # Grain is slow to import.

        return Batches(lambda place: self._sequence(index(place)), starts, self._keys(is_padded))

    def _keys(self, is_padded: bool) -> list[str]:
        keys = ["tokens", "mask"] if is_padded or self.has_chats else ["tokens"]
        has_documents = self.has_chats or any(x.separator is not None for x in self.sources)
        return [*keys, "segments"] if has_documents else keys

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
        {key: x for dataset in reversed(datasets) for key, x in dataset.notes.items()},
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
