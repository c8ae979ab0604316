"""Records that hold a prompt and no answer to train on."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jshard.data import loading
from jshard.data.api import make_reader
from jshard.data.chats import layouts
from jshard.data.chats.encoding import require_json
from jshard.data.chats.template import View
from jshard.data.examples import Examples, read_examples, split_options
from jshard.data.preview import as_example
from jshard.data.reader import Reader
from jshard.data.sources.files import DataFile
from jshard.data.sources.records import at, records_of
from jshard.data.sources.schema import Record
from jshard.data.sources.text import Place, check_text
from jshard.data.tokens.tokenizer import Tokenizer
from jshard.data.tokens.tokenizing import refuse_token
from jshard.utils.errors import ShardingError
from jshard.utils.log import log
from jshard.utils.text import counted


class Prompt(NamedTuple):
    place: Place
    given: Any  # a text, or messages
    tokens: np.ndarray
    columns: Record  # the rest of its record

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.tokens.data).digest()[:8]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts(Examples):
    tokenizer: Tokenizer


class _PromptReader(Reader):
    def _identify(self, name: str) -> DataFile:
        if not (file := super()._identify(name)).has_records:
            raise ShardingError(f"--objective grpo reads records, and {file.name} has none.")
        return file

    def _with_contents(self, file: DataFile, place: Place, first: Record) -> DataFile:
        with at(place):
            given, _ = layouts.prompt_in(first, self.schema)
        return dataclasses.replace(file, has_chats=self.has_template or not isinstance(given, str))

    def prompts(self, found: Sequence[DataFile]) -> Iterator[Prompt]:
        """Where there is a chat template, a text is a user's turn, as it is in other records."""
        for file in found:
            with file.open() as (content, _):
                for place, record in records_of(file, content, None):
                    with at(place):
                        named = self.schema(record)
                        given, text = self._read(named, file.has_chats)
                    check_text(text, place)
                    tokens = self.tokenizer.encode(text, add_special_tokens=not file.has_chats)
                    if max(tokens, default=0) >= self.vocabulary:
                        refuse_token(place, max(tokens), self.vocabulary)
                    if not tokens:
                        raise ShardingError(f"{place}: Its prompt has no token.")
                    columns = {k: x for k, x in (record | named).items() if k != "prompt"}
                    yield Prompt(place, given, np.array(tokens, np.int32), columns)

    def _read(self, record: Record, is_chat: bool) -> tuple[Any, str]:
        given, chat = layouts.prompt_in(record, self.schema)
        if not is_chat and isinstance(given, str) and len(chat.messages) == 1:
            return given, chat.messages[0]["content"]
        require_json(chat)
        whole = View(len(chat.messages), add_generation_prompt=True)
        return given, self.template.render_views(chat.messages, [whole], chat.variables)[0]


def _reader(data: Any, options: dict[str, Any]) -> _PromptReader:
    if not data:
        raise ShardingError("--objective grpo needs --data, with a prompt in each record.")
    reader = make_reader(**options)
    return _PromptReader(**{x.name: getattr(reader, x.name) for x in dataclasses.fields(reader)})


def read_prompt_records(data: Any, *, longest: int, **options: Any) -> Prompts:
    """Those of at most `longest` tokens. `options` are those of `read`."""
    of_reader, others = split_options(options)
    reader = _reader(data, of_reader)
    tokenizer = reader.tokenizer
    ends = [*tokenizer.ends, tokenizer.end_of_text]
    ends += [reader.template.end_of_turn] if reader.has_template else []
    known = tuple(x for x in dict.fromkeys(ends) if x is not None)
    make = functools.partial(Prompts, tokenizer=tokenizer, ends=known)
    return read_examples(data, reader, functools.partial(_load, reader, longest), make, **others)


def _load(
    reader: _PromptReader, longest: int, found: Sequence[DataFile]
) -> tuple[list[Prompt], dict[str, int]]:
    every = list(reader.prompts(found))
    names = dict.fromkeys(name for prompt in every for name in prompt.columns)
    kept = [x._replace(columns=names | x.columns) for x in every if x.size <= longest]
    room = f"the {longest:,} tokens that --max-tokens leaves of --seq"
    if not kept:
        raise ShardingError(f"{loading.name_of(found)} has no prompt within {room}.")
    if long := [x.place for x in every if x.size > longest]:
        log(f"Left out, for being over {room}: {counted(len(long), 'prompt')}, first at {long[0]}.")
    return kept, {"prompts": len(kept), "too_long": len(long)}


def preview_prompts(data: Any, count: int, **options: Any) -> list[dict[str, Any]]:
    reader = _reader(data, options)
    first = itertools.islice(reader.prompts(reader.find(data)), count)
    return [as_example(str(x.place), x.tokens, x.size, reader.tokenizer) for x in first]
