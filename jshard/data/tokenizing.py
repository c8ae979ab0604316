"""Documents and token files as a stream of tokens that the model knows."""

import bisect
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jshard.data.files import DataFile, Piece, Place, map_tokens
from jshard.data.tokenizer import Tokenizer
from jshard.utils.errors import ShardingError

_CHARACTERS_AT_ONCE, _PIECES_AT_ONCE, _TOKENS_AT_ONCE = 2**20, 2**13, 2**22


def tokenize(
    pieces: Iterable[Piece], tokenizer: Tokenizer, vocabulary: int
) -> Iterator[np.ndarray]:
    """The documents end to end, each followed by the end-of-text token."""
    end = np.array([] if tokenizer.end_of_text is None else [tokenizer.end_of_text], np.int32)
    for group in _groups(pieces):
        texts = [(place, text) for place, text in group if text is not None]
        encoded = tokenizer.encode_batch([text for _, text in texts])
        remaining = iter(encoded)
        tokens = np.concatenate([end if text is None else next(remaining) for _, text in group])
        if tokens.max(initial=0) >= vocabulary:
            i = next(i for i, x in enumerate(encoded) if x.max(initial=0) >= vocabulary)
            place, token = _first_unknown(*texts[i], tokenizer, vocabulary)
            fix = "Use the model's own tokenizer, or --grow-vocabulary."
            raise ShardingError(f"{place} {_unknown(token, vocabulary)} {fix}")
        yield tokens


def scan_tokens(file: DataFile, vocabulary: int) -> Iterator[np.ndarray]:
    for start in range(0, len(map_tokens(file.path, file.format)), _TOKENS_AT_ONCE):
        # Mapped anew for each part, since pages that were read stay with their mapping.
        tokens = map_tokens(file.path, file.format)[start : start + _TOKENS_AT_ONCE]
        if tokens.min() < 0 or int(tokens.max()) >= vocabulary:
            i = int(np.argmax((tokens < 0) | (tokens >= vocabulary)))
            raise ShardingError(
                f"{file.path}, at index {start + i}, {_unknown(tokens[i], vocabulary)} It was read "
                f"as {file.format}: check its tokenizer, and --data-format."
            )
        yield tokens


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece[1] or "")
        if size >= _CHARACTERS_AT_ONCE or len(group) >= _PIECES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _first_unknown(
    place: Place, text: str, tokenizer: Tokenizer, vocabulary: int
) -> tuple[Place, int]:
    def largest(end: int) -> int:
        return int(tokenizer.encode_batch([text[:end]])[0].max(initial=0))

    lines = text.split("\n") if place.is_running_text else [text]
    ends = list(itertools.accumulate(len(line) + 1 for line in lines))
    i = bisect.bisect_left(ends, True, key=lambda end: largest(end) >= vocabulary)
    return Place(place.path, place.line + i), largest(ends[i])


def _unknown(token: int, vocabulary: int) -> str:
    return f"has the token {token}, but the model's vocabulary has only {vocabulary}."
