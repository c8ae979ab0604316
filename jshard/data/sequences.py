"""A corpus cut into sequences of one length."""

import dataclasses

import numpy as np

from jshard.data.chats.encoding import FIRST, TARGET, TOKEN
from jshard.data.tokens.corpus import Corpus

Batch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Some of the sequences that the tokens make when they are cut into lengths of `seq`."""

    tokens: Corpus
    seq: int
    numbers: range
    # If set, attention crosses neither this token nor the edge of a document in an index.
    separator: int | None = None
    has_chats: bool = False  # then the tokens carry the bits of `chat_tokens`

    def __len__(self) -> int:
        return len(self.numbers)

    def split(self, held_out: int) -> tuple["Sequences", "Sequences"]:
        """All but the last `held_out` sequences, and those."""
        cut = len(self) - held_out
        kept, held = self.numbers[:cut], self.numbers[cut:]
        return dataclasses.replace(self, numbers=kept), dataclasses.replace(self, numbers=held)

    def __getitem__(self, index: int) -> Batch:
        start = self.numbers[index] * self.seq
        tokens = self.tokens[start : start + self.seq]
        if self.has_chats:
            segments = np.cumsum(tokens & FIRST != 0, dtype=np.int32) - 1
            return {"tokens": tokens & TOKEN, "mask": tokens & TARGET != 0, "segments": segments}
        # The separator belongs to the document that it ends.
        is_end = tokens == (-1 if self.separator is None else self.separator)
        if self.separator is not None:
            starts = self.tokens.document_starts(start + 1, start + self.seq)
            is_end[[x - start - 1 for x in starts]] = True
        segments = np.cumsum(is_end, dtype=np.int32) - is_end
        return {"tokens": tokens, "mask": np.ones(self.seq, bool), "segments": segments}
