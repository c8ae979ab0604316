"""Packed sequences, and their batches in an order that only the seed decides."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]

_READING_THREADS, _BATCHES_AHEAD = 4, 8


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Some of the rows that the tokens make when they are cut into lengths of `seq`."""

    tokens: Any  # a Corpus, or an array
    seq: int
    rows: range
    separator: int | None = None  # if set, attention does not cross this token

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, held_out: int) -> tuple["Sequences", "Sequences"]:
        """All but the last `held_out` rows, and those."""
        cut = len(self) - held_out
        kept, held = self.rows[:cut], self.rows[cut:]
        return dataclasses.replace(self, rows=kept), dataclasses.replace(self, rows=held)

    def batch(self, indices: Sequence[int]) -> Batch:
        starts = (self.rows[i] * self.seq for i in indices)
        tokens = np.stack([self.tokens[start : start + self.seq] for start in starts])
        batch = {"tokens": tokens.astype(np.int32)}
        if self.separator is not None:  # The separator belongs to the document that it ends.
            is_end = tokens == self.separator
            batch["segments"] = np.cumsum(is_end, axis=1, dtype=np.int32) - is_end
        return batch


def training_batches(
    sequences: Sequences,
    batch: int,
    *,
    seed: int,
    position: int = 0,
    rows: Sequence[int] | None = None,
) -> Any:
    """Endless batches as a Grain dataset, with each sequence once an epoch.

    It starts after `position` sequences, and reads only these `rows` of each batch.
    """
    import grain

    # Grain adds the epoch to the seed, so seed 1 would repeat the second epoch of seed 0.
    spread = int(np.random.SeedSequence(seed).generate_state(1)[0])
    order: Any = grain.MapDataset.range(len(sequences)).shuffle(spread).repeat()
    wanted = range(batch) if rows is None else rows
    starts = grain.MapDataset.range(position, sys.maxsize, batch)
    batches = starts.map(lambda start: sequences.batch([order[start + row] for row in wanted]))
    return batches.to_iter_dataset(grain.ReadOptions(_READING_THREADS, _BATCHES_AHEAD))


def validation_batches(
    sequences: Sequences, batch: int, *, limit: int, rows: Sequence[int]
) -> Iterator[Batch]:
    """Up to `limit` sequences, evenly spread. Masked rows fill the last batch."""
    count = min(limit, len(sequences))
    for start in range(0, count, batch):
        numbers = [start + row for row in rows]
        found = sequences.batch([n % count * len(sequences) // count for n in numbers])
        is_real = np.array(numbers)[:, None] < count
        yield {**found, "mask": np.repeat(is_real, sequences.seq, axis=1)}
