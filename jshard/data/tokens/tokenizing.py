"""Documents as a stream of tokens that the model knows."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn, TypeVar

import numpy as np

from jshard.data.sources.text import Piece, Place
from jshard.data.sources.token_files import unknown_token
from jshard.data.tokens.tokenizer import Tokenizer
from jshard.utils.errors import ShardingError

T = TypeVar("T")

_CHARACTERS_AT_ONCE, _PIECES_AT_ONCE = 2**20, 2**13


def tokenize(
    pieces: Iterable[Piece], tokenizer: Tokenizer, vocabulary: int
) -> Iterator[np.ndarray]:
    """The documents end to end, each between the start token and the end-of-text token."""
    start = np.array(tokenizer.start, np.int32)
    end = np.array([] if tokenizer.end_of_text is None else [tokenizer.end_of_text], np.int32)
    is_first = True
    for group in groups(pieces, lambda piece: len(piece[1] or "")):
        encoded = iter(tokenizer.encode_batch([text for _, text in group if text is not None]))
        found = []
        for _, text in group:
            tokens = end if text is None else next(encoded)
            if is_first and len(start) and not np.array_equal(tokens[: len(start)], start):
                tokens = np.concatenate([start, tokens])
            found.append(tokens)
            is_first = text is None
        joined = np.concatenate(found)
        if joined.max(initial=0) >= vocabulary:
            i = next(i for i, x in enumerate(found) if x.max(initial=0) >= vocabulary)
            place, text = group[i]
            token = int(found[i][found[i] >= vocabulary][0])
            refuse_token(_first_unknown(place, text or "", tokenizer, token), token, vocabulary)
        yield joined


def refuse_token(place: Place, token: int, vocabulary: int) -> NoReturn:
    fix = "Use the model's own tokenizer, or --grow-vocabulary."
    raise ShardingError(f"{place} {unknown_token(token, vocabulary)} {fix}")


def groups(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """As many at a time as keep a tokenizer's threads busy."""
    group, size = [], 0
    for item in items:
        group.append(item)
        size += characters(item)
        if size >= _CHARACTERS_AT_ONCE or len(group) >= _PIECES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _first_unknown(place: Place, text: str, tokenizer: Tokenizer, token: int) -> Place:
    if not place.is_running_text or token in tokenizer.start:
        return place
    ends = list(itertools.accumulate(len(line) + 1 for line in text.split("\n")))
    i = bisect.bisect_left(
        ends, True, key=lambda end: token in tokenizer.encode_batch([text[:end]])[0].tolist()
    )
    return dataclasses.replace(place, line=place.line + i)
