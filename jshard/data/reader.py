"""How files become tokens, once for each version of them."""

import dataclasses
import datetime
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from jshard.data.chats import encoding as chat_tokens
from jshard.data.chats import token_records
from jshard.data.chats.template import ChatTemplate, load_template, stored_templates
from jshard.data.contents import with_contents
from jshard.data.progress import Progress
from jshard.data.sources import files
from jshard.data.sources.dataset_folder import Split
from jshard.data.sources.default_text import DEFAULT_NAME, default_text
from jshard.data.sources.files import DataFile, Format
from jshard.data.sources.records import documents_of, records_of
from jshard.data.sources.schema import Record, Schema, folded
from jshard.data.sources.text import Place, text_document
from jshard.data.sources.token_files import scan_tokens
from jshard.data.tokens.cache import Cache, Notes, Part
from jshard.data.tokens.corpus import Corpus
from jshard.data.tokens.tokenizer import Tokenizer, require_whole
from jshard.data.tokens.tokenizing import tokenize
from jshard.utils.errors import ShardingError
from jshard.utils.files.hub import Source

# Small files share a cache entry. A run that is killed while tokenizing keeps the finished entries.
_ENTRY_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class Reader:
    """The tokenizer is loaded only if there is text, and the template only if there are chats."""

    vocabulary: int
    load_tokenizer: Callable[[], Tokenizer]
    format: Format | None = None
    schema: Schema = dataclasses.field(default_factory=Schema)
    cache_folder: Path | None = None
    chat_template: ChatTemplate | Source | None = None
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)
    by_name: bool = False  # Take files for what their names say, as jshard 0.1 did.

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(self.cache_folder, self.vocabulary)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.load_tokenizer()
        if not self.schema.is_literal:
            require_whole(tokenizer)
        return tokenizer

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if isinstance(self.chat_template, ChatTemplate):
            return dataclasses.replace(self.chat_template, tokenizer=self.tokenizer)
        template = load_template(self.tokenizer, self.chat_template)
        return dataclasses.replace(template, date=self.date)

    def find(self, patterns: Sequence[str | Path], split: Split = "train") -> list[DataFile]:
        names = files.find_names(patterns, split)
        options = self.format, self.vocabulary, lambda: self.cache.scratch
        if self.by_name:
            return [files.identify_by_name(name, *options) for name in names]
        return [self._with_kind(files.identify(name, *options, self.schema)) for name in names]

    def _with_kind(self, file: DataFile) -> DataFile:
        """A file holds chats if its first record is one."""
        if not file.has_records:
            return file
        with file.open() as (content, _):
            records = records_of(file, content, self.schema, self.schema.reads, peeks=True)
            place, first = next(records, (None, {}))
        if place is None:
            return file
        file = with_contents(file, place, first, self.schema, self._has_template)
        try:
            if file.needs_template:
                self.template  # noqa: B018
        except ShardingError as error:
            raise ShardingError(f"{place} is a chat. {error}") from None
        return file

    def has_column(self, found: Sequence[DataFile], name: str) -> bool:
        """Whether any record has one. It reads on only while none does."""
        alone = Schema("text", {"text": name}) if folded(name) != "text" else Schema("text")
        for file in (file for file in found if file.has_records):
            with file.open() as (content, _):
                records = records_of(file, content, alone, alone.reads)
                if any("text" in record for _, record in records):
                    return True
        return False

    def _has_template(self) -> bool:
        folder = self.tokenizer.folder
        return bool(self.chat_template or (folder and stored_templates(folder)))

    def records(self, file: DataFile, content: IO[bytes]) -> Iterator[tuple[Place, Record]]:
        return records_of(file, content, self.schema, self.schema.reads)

    def examples(
        self, file: DataFile, records: Iterable[tuple[Place, Record]], notes: Notes
    ) -> Iterator[np.ndarray]:
        """One array for each record of a file of chats."""
        if file.has_ids:
            return token_records.flagged_tokens(records, self.vocabulary)
        return chat_tokens.ChatEncoder(self.template, self.vocabulary, self.schema)(records, notes)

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

    def parts(self, found: Sequence[DataFile]) -> list[Part]:
        progress = Progress(found)

        def sources(group: list[DataFile], notes: Notes) -> Iterator[Iterator[np.ndarray]]:
            return (self.tokens(file, notes, progress) for file in group)

        parts = []
        for group in _entries(found):
            format = "int32" if group[0].has_chats else self.cache.format
            make = functools.partial(sources, group)
            part = self.cache.part(group, self.recipe(group[0]), make, format)
            parts.append(_with_old_digest(part) if self.by_name and group[0].is_pipe else part)
        return parts

    def recipe(self, file: DataFile) -> list[object] | None:
        """All but the file that its tokens depend on."""
        if file.has_tokens:
            return None
        field, how = self.schema.field, self.schema.recipe
        if file.has_ids:
            return ["ids", chat_tokens.VERSION, *how]
        if not file.has_chats:
            how = how if file.has_records else []
            return [self.tokenizer.identity, self.tokenizer.end_of_text, field or "text", *how]
        template, named = self.template, dict(self.tokenizer.named)
        written = [dict(template.sources), named, template.shown_date]
        return ["chats", chat_tokens.VERSION, self.tokenizer.identity, field, *written, *how]

    def tokens(
        self, file: DataFile, notes: Notes, progress: Progress | None = None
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


def _with_old_digest(part: Part) -> Part:
    """jshard 0.1 kept a pipe's tokens in memory, and took their digest as 32-bit numbers."""
    digest = hashlib.sha256()
    for _, tokens in Corpus([part]).chunks():
        digest.update(tokens.data)
    return dataclasses.replace(part, digests=[digest.hexdigest()])
