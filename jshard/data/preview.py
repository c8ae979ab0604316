"""The first examples as the model will see them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jshard.data import loading
from jshard.data.chats.encoding import FIRST, TARGET, TOKEN
from jshard.data.reader import Reader
from jshard.data.sources.files import DataFile
from jshard.data.tokens.cache import Notes
from jshard.data.tokens.tokenizer import Tokenizer

_SEQUENCE_OF_DOCUMENTS = 256


def first_examples(
    reader: Reader, patterns: Sequence[str], count: int, seq: int | None
) -> list[dict[str, Any]]:
    """The first `count` of each source. It reads little more than those."""
    sources = [reader.find([pattern]) for pattern in patterns] or [[]]
    loading.require_use(reader, [file for source in sources for file in source])
    notes: Notes = {}
    examples = [
        as_example(name, tokens[:seq], len(tokens), reader.tokenizer)
        for source in sources
        for name, tokens in itertools.islice(_examples(reader, source, count, seq, notes), count)
    ]
    loading.report_omissions([notes])
    return examples


def _examples(
    reader: Reader, found: Sequence[DataFile], count: int, seq: int | None, notes: Notes
) -> Iterator[tuple[str, np.ndarray]]:
    """Chats, or for other data its first sequences, with the bits that chats have."""
    for file in found:
        if file.has_chats:
            with file.open() as (content, _):
                records = list(itertools.islice(reader.records(file, content), count))
            places = (str(place) for place, _ in records)
            yield from zip(places, reader.examples(file, records, notes), strict=True)
        else:
            yield from _sequences(file.name, reader.tokens(file, notes), seq)
    if not found:
        yield from _sequences(loading.name_of(found), iter([reader.corpus(found)[:]]), seq)


def _sequences(
    name: str, arrays: Iterator[np.ndarray], seq: int | None
) -> Iterator[tuple[str, np.ndarray]]:
    tokens = itertools.chain.from_iterable(array.tolist() for array in arrays)
    for number in itertools.count(1):
        row = np.fromiter(itertools.islice(tokens, seq or _SEQUENCE_OF_DOCUMENTS), np.int32)
        if not len(row):
            return
        yield f"{name}, sequence {number}", row | np.where(np.arange(len(row)), TARGET, FIRST)


def as_example(place: str, flagged: np.ndarray, length: int, tokenizer: Tokenizer) -> dict:
    tokens, mask = (flagged & TOKEN).tolist(), (flagged & TARGET != 0).tolist()
    text = ""
    for is_target, run in itertools.groupby(zip(tokens, mask, strict=True), lambda pair: pair[1]):
        words = tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
        text += f"⟦{words}⟧" if is_target else words
    return {"place": place, "text": text, "tokens": tokens, "mask": mask, "length": length}
