"""A text that fits in memory, as tokens and batches. `jshard.data` is for any size."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jshard import ShardingError
from jshard.data.batches import Sequences, training_batches
from jshard.data.codec import Encoder
from jshard.data.default_text import DEFAULT_NAME, default_text
from jshard.data.files import open_text, read_pieces
from jshard.utils.disk import explained

MAX_FILE_BYTES = 2**32


def read_tokens(path: Path | None, encode: Encoder) -> np.ndarray:
    """The tokens of a UTF-8 file, or with no file, of Python's own help topics."""
    with explained(f"read {path}"):
        if path and path.stat().st_size > MAX_FILE_BYTES:
            raise ShardingError(f"{path} is over the limit of 4 GiB. Train on a part of it.")
    with open_text(path) if path else default_text() as file:
        pieces = read_pieces(file, path or DEFAULT_NAME)
        return np.concatenate([encode(""), *(encode(text) for _, text in pieces)])


def check_tokens(tokens: np.ndarray, seq: int, vocabulary: int) -> None:
    if len(tokens) < seq:
        raise ShardingError(
            f"The text has {len(tokens)} tokens, fewer than one sequence of {seq}. "
            "Give more text, or a smaller --seq."
        )
    if tokens.max() >= vocabulary:
        raise ShardingError(
            f"The text has the token {tokens.max()}, but the model's vocabulary has only "
            f"{vocabulary}. Use the model's own tokenizer, or a larger model."
        )


def batches(tokens: np.ndarray, batch: int, seq: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Endless batches, with each sequence once an epoch, in an order that no mesh affects."""
    sequences = Sequences(tokens, seq, range(len(tokens) // seq))
    return iter(training_batches(sequences, batch, seed=seed))
