"""How files become tokens, once for each version of them."""

import dataclasses
import datetime
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jshard.data import chat_tokens, chats, files
from jshard.data.cache import Cache, Notes, Part
from jshard.data.corpus import Corpus
from jshard.data.dataset_folder import Split
from jshard.data.default_text import DEFAULT_NAME, default_text
from jshard.data.files import DataFile, Format
from jshard.data.progress import Progress
from jshard.data.records import documents_of, records_of
from jshard.data.template import ChatTemplate, load_template, stored_templates
from jshard.data.text import Place, text_document
from jshard.data.token_files import scan_tokens
from jshard.data.tokenizer import Tokenizer
from jshard.data.tokenizing import tokenize
from jshard.utils.errors import ShardingError
from jshard.utils.hub_files import Source
from jshard.utils.log import log

# Small files share a cache entry. A run that is killed while tokenizing keeps the finished entries.
_ENTRY_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class Reader:
    """The tokenizer is loaded only if there is text, and the template only if there are chats."""

    vocabulary: int
    load_tokenizer: Callable[[], Tokenizer]
    format: Format | None = None
    field: str | None = None
    cache_folder: Path | None = None
    chat_template: ChatTemplate | Source | None = None
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)
    by_name: bool = False  # Take files for what their names say, as jshard 0.1 did.

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(self.cache_folder, self.vocabulary)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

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
        return [self._with_kind(files.identify(name, *options, self.field)) for name in names]

    def _with_kind(self, file: DataFile) -> DataFile:
        """A file holds chats if its first record is one."""
        if not file.has_records:
            return file
        with file.open() as (content, _):
            place, first = next(records_of(file, content, self.fields), (None, {}))
        if not chats.is_chat(first, self.field):
            return file
        # Some datasets have each chat as finished text too, which serves a model with no template.
        if self.field is None and isinstance(first.get("text"), str):
            if not self._has_template():
                log(f"{place} has a chat and a text. With no chat template, its text is read.")
                return file
            log(f"{place} has a chat and a text. Its chat is read; for the text, --field text.")
        try:
            self.template  # noqa: B018
        except ShardingError as error:
            raise ShardingError(f"{place} is a chat. {error}") from None
        return dataclasses.replace(file, has_chats=True)

    def _has_template(self) -> bool:
        folder = self.tokenizer.folder
        return bool(self.chat_template or (folder and stored_templates(folder)))

    @property
    def fields(self) -> list[str]:
        return [self.field or "text", *chats.FIELDS]

    def place_of(self, found: Sequence[DataFile], number: int) -> Place:
        """Of a record, counting from 0 through all of the files."""
        return next(itertools.islice(self._places(found), number, None))

    def _places(self, found: Sequence[DataFile]) -> Iterator[Place]:
        for file in found:
            with file.open() as (content, _):
                yield from (place for place, _ in records_of(file, content, self.fields))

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
        if not file.has_chats:
            return [self.tokenizer.identity, self.tokenizer.end_of_text, self.field or "text"]
        template, named = self.template, dict(self.tokenizer.named)
        written = [dict(template.sources), named, template.shown_date]
        return ["chats", chat_tokens.VERSION, self.tokenizer.identity, self.field, *written]

    def tokens(
        self, file: DataFile, notes: Notes, progress: Progress | None = None
    ) -> Iterator[np.ndarray]:
        """Straight from the file: one array for each chat, or any number for other files."""
        with file.open() as (content, stored):
            if file.has_tokens:
                arrays = scan_tokens(content, file.name, file.format, self.vocabulary)
            elif file.has_chats:
                encode = chat_tokens.ChatEncoder(self.template, self.vocabulary, self.field)
                arrays = encode(records_of(file, content, self.fields), notes)
            else:
                pieces = documents_of(file, content, self.field or "text")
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
        if is_alone or room <= 0:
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
