"""How files become tokens, once for each version of them."""

import concurrent.futures
import dataclasses
import datetime
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar

import numpy as np

from jshard.data.chats import token_records
from jshard.data.chats.encoding import VERSION, ChatEncoder
from jshard.data.chats.template import ChatTemplate, load_template, own_templates
from jshard.data.contents import with_contents
from jshard.data.sources import files
from jshard.data.sources.dataset_folder import Split
from jshard.data.sources.files import DataFile, Format
from jshard.data.sources.records import documents_of, records_of
from jshard.data.sources.schema import Record, Schema, folded
from jshard.data.sources.text import DEFAULT_NAME, Place, default_text, text_document
from jshard.data.sources.token_files import scan_tokens
from jshard.data.tokens.cache import Cache, CachedTokens, Make, Notes
from jshard.data.tokens.corpus import Corpus
from jshard.data.tokens.tokenizer import Tokenizer, for_model, load_tokenizer, require_whole
from jshard.data.tokens.tokenizing import tokenize
from jshard.utils.errors import ShardingError
from jshard.utils.files.buckets import is_url
from jshard.utils.files.hub import Source
from jshard.utils.log import log
from jshard.utils.text import format_bytes

_SECONDS_BETWEEN_LINES = 5
_REQUESTS_AT_ONCE = 32  # to a bucket

# Small files share a cache entry. A run that is killed while tokenizing keeps the finished entries.
_ENTRY_BYTES = 2**28


class ReadingProgress:
    def __init__(self, files: Sequence[DataFile]) -> None:
        *before, self._total = itertools.accumulate((file.size for file in files), initial=0)
        self._before = dict(zip(files, before, strict=True))
        self._next_line = 0.0

    def show(self, file: DataFile, done: int) -> None:
        if time.monotonic() >= self._next_line and self._total:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            verb = "Checking" if file.has_tokens else "Tokenizing"
            share = (self._before[file] + done) / self._total
            log(f"{verb} {file.name}: {share:.0%} of {format_bytes(self._total)} in all.")


@dataclasses.dataclass(frozen=True)
class Reader:
    """The tokenizer is loaded only if there is text, and the template only if there are chats."""

    vocabulary: int
    given_tokenizer: Tokenizer | Source
    format: Format | None = None
    schema: Schema = dataclasses.field(default_factory=Schema)
    cache_folder: Path | None = None
    chat_template: ChatTemplate | Source | None = None
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)
    end_of_text: int | None = None  # if the user has named it

    encoder: ClassVar[type[ChatEncoder]] = ChatEncoder
    knows_indexes: ClassVar[bool] = True  # Megatron's
    most_bytes_checked: ClassVar[float] = 2**28  # of files of tokens, before a run starts
    is_strict: ClassVar[bool] = True  # whether to refuse an idle option, or documents with no end

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(self.cache_folder, self.vocabulary)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        given = self.given_tokenizer
        loaded = given if isinstance(given, Tokenizer) else self._load_tokenizer(given)
        if self.is_strict:
            require_whole(loaded)
        return for_model(loaded, self.vocabulary, self.end_of_text)

    def _load_tokenizer(self, source: Source) -> Tokenizer:
        return load_tokenizer(source)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if isinstance(self.chat_template, ChatTemplate):
            return dataclasses.replace(self.chat_template, tokenizer=self.tokenizer)
        template = load_template(self.tokenizer, self.chat_template)
        return dataclasses.replace(template, date=self.date)

    def find(self, patterns: Sequence[str | Path], split: Split = "train") -> list[DataFile]:
        names = files.find_names(patterns, split)
        if not all(is_url(name) and name.endswith((".bin", ".npy")) for name in names):
            found = list(map(self._identify, names))
            size = sum(file.size for file in found if file.is_read_in_place)
            is_large = size > self.most_bytes_checked
            return [dataclasses.replace(x, is_of_large_corpus=is_large) for x in found]
        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(self._identify, names))

    def _identify(self, name: str) -> DataFile:
        """A file holds chats if its first record is one."""
        file = files.identify(
            name,
            self.format,
            self.vocabulary,
            lambda: self.cache.scratch,
            self.schema,
            self.knows_indexes,
        )
        if not file.has_records:
            return file
        with file.open() as (content, _):
            records = records_of(file, content, self.schema, self.schema.reads, peeks=True)
            place, first = next(records, (None, {}))
        if place is None:
            return file
        file = self._with_contents(file, place, first)
        try:
            if file.needs_template:
                self.template  # noqa: B018
        except ShardingError as error:
            raise ShardingError(f"{place} is a chat. {error}") from None
        return file

    def _with_contents(self, file: DataFile, place: Place, first: Record) -> DataFile:
        return with_contents(file, place, first, self.schema, lambda: self.has_template)

    def has_column(self, found: Sequence[DataFile], name: str) -> bool:
        """Whether any record has one. It reads on only while none does."""
        alone = Schema("text", {"text": name}) if folded(name) != "text" else Schema("text")
        for file in (file for file in found if file.has_records):
            with file.open() as (content, _):
                records = records_of(file, content, alone, alone.reads)
                if any("text" in record for _, record in records):
                    return True
        return False

    @property
    def has_template(self) -> bool:
        return bool(self.chat_template or own_templates(self.tokenizer))

    def records(self, file: DataFile, content: IO[bytes]) -> Iterator[tuple[Place, Record]]:
        return records_of(file, content, self.schema, self.schema.reads)

    def examples(
        self, file: DataFile, records: Iterable[tuple[Place, Record]], notes: Notes
    ) -> Iterator[np.ndarray]:
        """One array for each record of a file of chats."""
        if file.has_ids:
            return token_records.flagged_tokens(records, self.vocabulary)
        return self.encoder(self.template, self.vocabulary, self.schema)(records, notes)

    def place_of(self, found: Sequence[DataFile], number: int) -> Place:
        """Of a record, counting from 0 through all of the files."""
        return next(itertools.islice(self._places(found), number, None))

    def _places(self, found: Sequence[DataFile]) -> Iterator[Place]:
        for file in found:
            with file.open() as (content, _):
                yield from (place for place, _ in self.records(file, content))

    def corpus(self, found: Sequence[DataFile]) -> Corpus:
        """The documents and tokens of some files, or with none, of Python's help topics."""
        if not found:
            pieces = text_document(default_text(), DEFAULT_NAME)
            return Corpus([np.concatenate(list(tokenize(pieces, self.tokenizer, self.vocabulary)))])
        return Corpus(self.parts(found))

    def parts(self, found: Sequence[DataFile]) -> list[CachedTokens]:
        progress = ReadingProgress([file for file in found if not file.is_sampled])

        def sources(group: list[DataFile], notes: Notes) -> Iterator[Iterator[np.ndarray]]:
            return (self.tokens(file, notes, progress) for file in group)

        def part(group: list[DataFile]) -> CachedTokens:
            format = "int32" if group[0].has_chats else self.cache.format
            return self._part(group, functools.partial(sources, group), format)

        with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            sampled = {x: pool.submit(self.cache.sampled, x) for x in found if x.is_sampled}
        return [sampled[x[0]].result() if x[0] in sampled else part(x) for x in _entries(found)]

    def _part(self, group: list[DataFile], make: Make, format: str) -> CachedTokens:
        return self.cache.part(group, self.recipe(group[0]), make, format)

    def recipe(self, file: DataFile) -> list[object] | None:
        """All but the file that its tokens depend on."""
        if file.has_tokens:
            return None
        field, how = self.schema.field, self.schema.recipe
        if file.has_ids:
            return ["ids", VERSION, *how]
        if not file.has_chats:
            how = how if file.has_records else []
            return [self.tokenizer.identity, self.tokenizer.end_of_text, field or "text", *how]
        template, named = self.template, dict(self.tokenizer.named)
        written: list[object] = [dict(template.sources), named, template.shown_date]
        if template.end_of_turn is None:  # Its turns end at the stop tokens.
            written.append(list(self.tokenizer.ends))
        return ["chats", VERSION, self.tokenizer.identity, field, *written, *how]

    def tokens(
        self, file: DataFile, notes: Notes, progress: ReadingProgress | None = None
    ) -> Iterator[np.ndarray]:
        """Straight from the file: one array for each chat, or any number for other files."""
        with file.open() as (content, stored):
            if file.has_tokens:
                arrays = scan_tokens(content, file.name, file.format, self.vocabulary)
            elif file.has_chats:
                arrays = self.examples(file, self.records(file, content), notes)
            else:
                pieces = documents_of(file, content, self.schema)
                arrays = tokenize(pieces, self.tokenizer, self.vocabulary)
            for tokens in arrays:
                if progress:
                    progress.show(file, file.size if stored.closed else stored.tell())
                yield tokens


def _entries(found: Sequence[DataFile]) -> list[list[DataFile]]:
    groups: list[list[DataFile]] = []
    room = 0
    for file in found:
        is_alone = file.has_tokens or file.is_pipe
        kind = file.has_ids, file.has_records  # These decide its recipe.
        if is_alone or room <= 0 or kind != (groups[-1][0].has_ids, groups[-1][0].has_records):
            groups.append([])
            room = 0 if is_alone else _ENTRY_BYTES
        groups[-1].append(file)
        room -= file.size
    return groups
