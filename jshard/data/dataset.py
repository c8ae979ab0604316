"""Sequences from several sources, and their batches in an order that only the seed decides."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jshard.data.course import BatchSizes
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
    # In a mixture by weight, how each of the datasets that were mixed divides among its sources.
    parts: tuple[Sequence[float], ...] = dataclasses.field(default=(), repr=False)

    def __len__(self) -> int:
        return self._starts[-1]

    def batches(
        self,
        batch: int,
        *,
        seed: int = 0,
        epochs: int | None = None,
        ramp: Sequence[tuple[int, int]] = (),
        weights_at: Mapping[int, Sequence[float]] | None = None,
    ) -> Any:
        """Batches of `batch` sequences as a Grain `MapDataset`, shuffled anew for each epoch.

        Each is a dict for `jshard.models.loss`: `tokens`, and where they matter `mask` and
        `segments`. Without `epochs` there is no end to them. With it, each sequence comes exactly
        that often, and sequences with no target fill each epoch's last batch.

        `ramp` has the sizes that come before `batch`, each with its number of steps. `weights_at`
        has, by a step's number from 0, the weights that a mixture has from that step on.
        """
        if epochs is not None and (self.weights or ramp):
            what = "A mixture by weight" if self.weights else "A batch that ramps"
            raise ShardingError(f"{what} has no epochs. Give it a number of steps.")
        if weights_at and not self.weights:
            raise ShardingError("Only a mixture by weight can change its weights. Give it some.")
        for number in itertools.chain(*ramp, weights_at or ()):
            require_count("Each size and step of a ramp or a mixture", number)
        padded, count, orders = self.steps(batch) * batch, len(self), self._orders(seed)
        sizes = BatchSizes(batch, tuple(ramp))

        def index(place: int) -> int | None:
            epoch, within = divmod(place, padded)
            return orders[0][epoch * count + within] if within < count else None

        if epochs is not None:
            found = self._batches(index, sizes, self.steps(batch, epochs) * batch)
        elif len(orders) < len(self.sources):
            found = self._batches(orders[0].__getitem__, sizes, None)
        else:
            found = self._batches(int, sizes, None, is_mixed=True)
            later = {step: self._shares(x) for step, x in (weights_at or {}).items()}
            found.mix(orders, self._digests, {0: self.weights or (1.0,), **later})
        found.notes = {"ends": list(self.ends), **self.notes}
        found.identity = {
            "--seq": self.seq,
            "--seed": seed,
            "tokens": self.counts.get("tokens"),
            **self._contents,
            "sequences to train on": count,
            "sources by weight": self.weights and len(self.weights),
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

        return self._batches(index, BatchSizes(batch), count)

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

    @property
    def _is_sampled(self) -> bool:
        return any(source.tokens.is_sampled for source in self.sources)

    @property
    def _contents(self) -> dict[str, str | None]:
        """A record is compared by the keys that it has, and one of version 3 has only `digest`."""
        if self._is_sampled:
            return {"digest of samples": self.digest[:16]}
        return {"digest": self.digest[:16], "digest of samples": None}

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.sources))]

    @property
    def _digests(self) -> list[str]:
        return [source.tokens.digest[:16] for source in self.sources]

    def _shares(self, weights: Sequence[float]) -> tuple[float, ...]:
        """Each source's, from those of the datasets that were mixed."""
        check_weights(weights, len(self.parts))
        return _of_sources(self.parts, weights)

    def _orders(self, seed: int) -> list[Any]:
        """An endless one for each source or, with no weights, one for them all."""
        import grain

        # Grain adds the epoch to the seed, so seed 1 would repeat the second epoch of seed 0.
        seeds = np.random.SeedSequence(seed).generate_state(len(self.sources)).tolist()
        spans = itertools.pairwise(self._starts) if self.weights else [(0, len(self))]
        return [
            grain.MapDataset.range(*span).shuffle(own).repeat()
            for span, own in zip(spans, seeds, strict=False)
        ]

    def _batches(
        self,
        index: Callable[[int], Any],
        sizes: BatchSizes,
        stop: int | None,
        is_mixed: bool = False,
    ) -> Any:
        from jshard.data.batches import Batches, MixedBatches  # Grain is slow to import.

        kind = MixedBatches if is_mixed else Batches
        return kind(self._sequence, index, sizes, stop, self._keys(is_padded=stop is not None))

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
    if weights is not None:
        check_weights(weights, len(datasets))
    parts = tuple(x.weights or [len(source) for source in x.sources] for x in datasets)
    return Dataset(
        ", ".join(names),
        datasets[0].seq,
        tuple(source for dataset in datasets for source in dataset.sources),
        None if weights is None else _of_sources(parts, weights),
        mix(held) if held else None,
        tuple(dict.fromkeys(end for dataset in datasets for end in dataset.ends)),
        {key: sum(dataset.counts.get(key, 0) for dataset in datasets) for key in keys},
        {key: x for dataset in reversed(datasets) for key, x in dataset.notes.items()},
        parts,
    )


def check_weights(weights: Sequence[float], count: int) -> None:
    if len(weights) != count:
        raise ShardingError(
            f"{len(weights)} weights were given for {count} sources. Give one each."
        )
    positive = [weight for weight in weights if weight]
    are_numbers = all(0 < weight < math.inf for weight in positive)
    if not (positive and are_numbers) or max(positive) / min(positive) > MAX_WEIGHT_RATIO:
        raise ShardingError(
            f"The weights {', '.join(map(str, weights))} must be positive numbers, the largest at "
            f"most {MAX_WEIGHT_RATIO:,} times the smallest. Some may be 0."
        )


def _of_sources(parts: Sequence[Sequence[float]], weights: Sequence[float]) -> tuple[float, ...]:
    found = []
    for own, weight in zip(parts, weights, strict=True):
        found += [weight / max(weights) * (share / sum(own)) for share in own]
    return tuple(share / sum(found) for share in found)
