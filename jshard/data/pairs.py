"""Preference records: a prompt, with a chosen and a rejected answer."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jshard.data import loading
from jshard.data.api import make_reader
from jshard.data.chats import layouts
from jshard.data.chats.encoding import FIRST, TARGET, TOKEN
from jshard.data.chats.messages import as_messages, as_text
from jshard.data.examples import Examples, Shape, read_examples, shared_row, split_options
from jshard.data.reader import Reader
from jshard.data.sequences import Batch
from jshard.data.sources.files import DataFile
from jshard.data.sources.records import at, shown
from jshard.data.sources.schema import PREFERENCE, Record
from jshard.data.sources.text import Place
from jshard.data.tokens.corpus import Corpus
from jshard.sharding.axes import Axes
from jshard.utils.errors import ShardingError
from jshard.utils.log import log
from jshard.utils.text import counted

_FATES = {
    "cut": "Cut",
    "same": "Left out, since their answers are the same as far as they are kept",
    "no_target": "Left out, since an answer has no target that is kept",
}


class Pair(NamedTuple):
    corpus: Corpus
    spans: tuple[slice, slice]  # of what is kept of its two chats
    shared: int  # how many tokens they begin with alike
    start: int  # Any targets before this are earlier turns, which both have.
    digest: bytes

    @property
    def lengths(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]

    @property
    def size(self) -> int:
        return sum(self.lengths) - self.shared

    def row(self, shape: Shape) -> Batch:
        chats = [self.corpus[span] for span in self.spans]
        row = shared_row(chats[0][: self.shared], [x[self.shared :] for x in chats], shape)
        mask = (row["tokens"] & TARGET != 0) & (np.arange(shape.width) >= self.start)
        return row | {"tokens": row["tokens"] & TOKEN, "mask": mask}


@dataclasses.dataclass(frozen=True)
class Pairs(Examples):
    shape: Shape | None = None
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    def fitted(self, axes: Axes) -> "Pairs":
        """With rows that are no wider than its longest pair needs."""
        width, length = np.max([(x.size, max(x.lengths)) for x in self.examples], 0).tolist()
        return dataclasses.replace(self, shape=Shape(width, 2, length).rounded(axes))

    def with_column(self, name: str, values: np.ndarray) -> "Pairs":
        return dataclasses.replace(self, columns=self.columns | {name: values})

    def _sequence(self, index: int | None) -> Batch:
        shape = self.shape or Shape(2 * self.seq, 2, self.seq)
        row = shared_row([], [], shape) if index is None else self.examples[index].row(shape)
        return row | {name: x[index or 0] for name, x in self.columns.items()}


class _PairReader(Reader):
    """It reads a record as two chats, each with one of the answers in the place of `chosen`."""

    def _identify(self, name: str) -> DataFile:
        if not (file := super()._identify(name)).has_records:
            raise ShardingError(f"--objective dpo reads records, and {file.name} has none.")
        return dataclasses.replace(file, has_chats=True)

    def _with_contents(self, file: DataFile, place: Place, first: Record) -> DataFile:
        with at(place):
            _as_two(first)
        return dataclasses.replace(file, has_chats=True)

    def records(self, file: DataFile, content: IO[bytes]) -> Iterator[tuple[Place, Record]]:
        for place, record in super().records(file, content):
            with at(place):
                both = _as_two(record)
            yield from ((place, own) for own in both)

    def recipe(self, file: DataFile) -> list[object]:
        return ["pairs", *(super().recipe(file) or ())]


def _as_two(record: Record) -> list[Record]:
    answers = [record.get(name) for name in PREFERENCE]
    for name, answer in zip(PREFERENCE, answers, strict=True):
        if not (as_messages(answer) or (answer is not None and isinstance(as_text(answer), str))):
            has = f"the {name} answer {shown(answer)}" if name in record else f"no field {name!r}"
            raise ShardingError(
                f"It has {has}, and --objective dpo needs a text or messages there. For a column "
                f"of another name, give --column {name}=NAME."
            )
    if not (layouts.prompt_fields(record) or any(map(as_messages, answers))):
        texts = list(map(as_text, answers))
        alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False))
        if not (prompt := "".join(x for x, _ in alike).removesuffix(" ")):
            raise ShardingError("It has no prompt, and its two texts do not begin alike.")
        record, answers = record | {"prompt": prompt}, [x[len(prompt) :] for x in texts]
    return [record | {"chosen": answer} for answer in answers]


def pair_reader(data: Any, **options: Any) -> Reader:
    """`options` are those of `make_reader`."""
    if not data or options["field"]:
        raise ShardingError(
            "--objective dpo needs --data with chosen and rejected, and no --field."
        )
    options["field"] = "chosen"
    reader = make_reader(**options)
    return _PairReader(**{x.name: getattr(reader, x.name) for x in dataclasses.fields(reader)})


def read_pairs(data: Any, *, max_tokens: int | None = None, **options: Any) -> Pairs:
    """A chat is cut at `seq`, and an answer at `max_tokens`. `options` are those of `read`."""
    of_reader, others = split_options(options)
    reader = pair_reader(data, **of_reader)
    load = functools.partial(_load, reader, options["seq"], max_tokens or options["seq"])
    pairs = read_examples(data, reader, load, Pairs, **others)
    end = reader.template.end_of_turn
    return dataclasses.replace(pairs, ends=() if end is None else (end,))


def _load(
    reader: Reader, seq: int, max_tokens: int, found: Sequence[DataFile]
) -> tuple[list[Pair], dict[str, int]]:
    parts, name = reader.parts(found), loading.name_of(found)
    loading.report_omissions([part.notes for part in parts])
    corpus, pairs = Corpus(parts), []
    starts = ((at + np.flatnonzero(tokens & FIRST)).tolist() for at, tokens in corpus.chunks())
    edges = [*itertools.chain.from_iterable(starts), len(corpus)]
    counts, first = dict.fromkeys(_FATES, 0), dict[str, int]()
    for number in range(0, len(edges) - 1, 2):
        pair, fate = _pair(corpus, edges[number : number + 3], seq, max_tokens)
        pairs += [pair] * (fate in ("", "cut"))
        if fate:
            counts[fate] += 1
            first.setdefault(fate, number)
    for fate, number in first.items():
        place = reader.place_of(found, number)
        log(f"{_FATES[fate]}: {counted(counts[fate], 'pair')}, first at {place}.")
    if not pairs:
        raise ShardingError(f"No pair in {name} has two answers that differ within --seq {seq}.")
    return pairs, {"pairs": len(pairs), **counts}


def _pair(corpus: Corpus, edges: list[int], seq: int, max_tokens: int) -> tuple[Pair, str]:
    whole = [corpus[start:stop] for start, stop in itertools.pairwise(edges)]
    least = min(seq, *map(len, whole))
    differing = np.flatnonzero((whole[0][:least] ^ whole[1][:least]) & TOKEN)
    shared = int(differing[0]) if len(differing) else least
    start = int(np.flatnonzero(whole[0][:shared] & TARGET == 0).max(initial=-1)) + 1
    chats = [x[: min(seq, start + max_tokens)] for x in whole]
    shared = min(shared, *map(len, chats))
    digest = hashlib.sha256(np.concatenate(chats).data).digest()[:8]
    chosen, rejected = (slice(at, at + len(x)) for at, x in zip(edges, chats, strict=False))
    pair = Pair(corpus, (chosen, rejected), shared, start, digest)
    if pair.size == shared:
        return pair, "same"
    if not all(np.any(x[start:] & TARGET) for x in chats):
        return pair, "no_target"
    is_cut = any(np.any(x[len(own) :] & TARGET) for x, own in zip(whole, chats, strict=True))
    return pair, "cut" if is_cut else ""
