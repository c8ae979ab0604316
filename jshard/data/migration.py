"""The tokens that a run began with, if an earlier release began it.

Version 3 of a run's record took Megatron's .bin for raw tokens, and had a digest of every token.
Version 2 also took each name and message literally. Version 1 also took a file for what its name
said, and a tokenizer for what its tokenizer.json held.
"""

import dataclasses
import hashlib
import math
from pathlib import Path
from typing import Any

from jshard.data.chats import chat as chats
from jshard.data.chats.encoding import ChatEncoder, omissions, require_json
from jshard.data.chats.turns import Rendered
from jshard.data.reader import Reader
from jshard.data.sources.files import DataFile, regular_file
from jshard.data.sources.schema import Record, Schema
from jshard.data.sources.text import Place
from jshard.data.tokens.cache import CachedTokens, Make
from jshard.data.tokens.corpus import Corpus
from jshard.data.tokens.tokenizer import Tokenizer, load_tokenizer
from jshard.utils.files.hub import Source
from jshard.utils.log import log

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".npy": "npy"}


def as_begun(reader: Reader, version: int) -> Reader:
    """`--column` came after version 2, so a run that has it is read as one of version 3 is."""
    if version > 3:
        return reader
    fields = {x.name: getattr(reader, x.name) for x in dataclasses.fields(reader)}
    if version == 3 or reader.schema.columns:
        return _Version3(**fields)
    log("An earlier jshard began this run, so its data is read and tokenized as it was then.")
    fields["schema"] = _LiteralSchema(reader.schema.field)
    earlier = _Version1 if version == 1 else _Version2
    return earlier(**fields)


class _LiteralSchema(Schema):
    decodes_json = False

    @property
    def own_field(self) -> str | None:
        return self.field

    @property
    def recipe(self) -> list[Any]:
        return []

    def reads_as_text(self, name: str) -> bool:
        return name == self.text_field

    def has_header(self, rows: list[list[str]]) -> bool:
        return self.field in rows[0]

    def __call__(self, record: Record) -> Record:
        return record


class _LiteralEncoder(ChatEncoder):
    def _read(self, record: Record) -> tuple[chats.Chat, Rendered]:
        chat = chats.chat_of(record, self._how.field)
        require_json(chat)
        return chat, self._find_turns(chat)

    def _remarks(self, record: Record, chat: chats.Chat, rendered: Rendered) -> set[str]:
        return omissions(chat, rendered)


class _Version3(Reader):
    knows_indexes, most_bytes_checked = False, math.inf


class _Version2(_Version3):
    encoder, is_strict = _LiteralEncoder, False

    def _with_contents(self, file: DataFile, place: Place, first: Record) -> DataFile:
        has_text = self.schema.field is None and isinstance(first.get("text"), str)
        is_chat = chats.is_chat(first, self.schema.field) and (not has_text or self.has_template)
        return dataclasses.replace(file, has_chats=is_chat)


class _Version1(_Version2):
    def _load_tokenizer(self, source: Source) -> Tokenizer:
        return load_tokenizer(source, file_alone=True)

    def _identify(self, name: str) -> DataFile:
        suffixes = _SUFFIXES | {".bin": self.cache.format}
        suffix = Path(name.lower().removesuffix(".gz")).suffix
        format: Any = self.format or suffixes.get(suffix, "text")
        file = DataFile(name, regular_file(name, lambda: self.cache.scratch), format)
        is_gzip = name.lower().endswith(".gz") and not file.has_tokens
        return dataclasses.replace(file, compression="gz" if is_gzip else None)

    def _part(self, group: list[DataFile], make: Make, format: str) -> CachedTokens:
        """It kept a pipe's tokens in memory, and took their digest as 32-bit numbers."""
        part, digest = super()._part(group, make, format), hashlib.sha256()
        if not group[0].is_pipe:
            return part
        for _, tokens in Corpus([part]).chunks():
            digest.update(tokens.data)
        return dataclasses.replace(part, digests=[digest.hexdigest()])
