"""From a text file to shuffled batches of tokens."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import TextIO

import numpy as np

from jshard import ShardingError
from jshard.models.tokenizer import Encoder

MAX_FILE_BYTES = 2**32
# A tokenizer's working memory is many times its input, so it gets a piece at a time.
_PIECE = 2**18


def encode_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def read_tokens(path: Path | None, encode: Encoder) -> np.ndarray:
    """The tokens of a UTF-8 file, or with no file, of Python's own help topics."""
    if path is None:
        return _encode_all(io.StringIO("\n".join(topics.values())), encode)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ShardingError(f"{path} is over the limit of 4 GiB. Train on a part of it.")
        with path.open(encoding="utf-8-sig") as file:
            return _encode_all(file, encode)
    except OSError as error:
        raise ShardingError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ShardingError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from error


def _encode_all(file: TextIO, encode: Encoder) -> np.ndarray:
    pieces = iter(lambda: file.read(_PIECE) + file.readline(_PIECE), "")
    return np.concatenate([encode(""), *map(encode, pieces)])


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
    sequences = tokens[: len(tokens) // seq * seq].reshape(-1, seq)
    rng = np.random.default_rng(seed)
    order = itertools.chain.from_iterable(
        rng.permutation(len(sequences)) for _ in itertools.count()
    )
    while True:
        yield {"tokens": sequences[list(itertools.islice(order, batch))].astype(np.int32)}
