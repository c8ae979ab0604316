"""`jshard generate --prompts`: a file of prompts in, and a line of JSON for each text out."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from jshard import ShardingError
from jshard.data.chats import layouts
from jshard.data.chats.encoding import require_json
from jshard.data.sources import files
from jshard.data.sources.opening import as_text
from jshard.data.sources.records import at, records_of
from jshard.data.sources.schema import Record, Schema
from jshard.data.sources.text import Place
from jshard.data.tokens.cache import Cache
from jshard.models import Completion


class Asked(NamedTuple):
    place: str
    given: Any  # a text, or messages
    chat: dict[str, Any]  # the same, as `sample` takes a chat


def read_prompt_file(name: str, field: str | None) -> list[Asked]:
    """Records, or a text with a prompt on each line that is not blank."""
    how, found = Schema(field), []
    for place, record in _records(name, how):
        with at(place):
            is_plain = not layouts.prompt_fields(record) and "text" in record and not field
            given, chat = layouts.prompt_in(record, Schema("text") if is_plain else how)
            require_json(chat)
        found.append(
            Asked(f"The prompt at {place}", given, {"messages": chat.messages, **chat.variables})
        )
    if not found:
        raise ShardingError(f"{name} has no prompt.")
    return found


def _records(pattern: str, how: Schema) -> Iterator[tuple[Place, Record]]:
    cache = Cache(None, 0)
    for name in files.find_names([pattern]):
        file = files.identify(name, None, 0, lambda: cache.scratch, how)
        with file.open() as (content, _):
            if file.format != "text":
                yield from records_of(file, content, how)
                continue
            for number, line in enumerate(as_text(content), 1):
                if line.strip():
                    yield Place(file.name, number), {how.field or "prompt": line.rstrip("\r\n")}


def as_lines(index: int, prompt: Any, completions: list[Completion]) -> str:
    rows = (
        {"index": index, "sample": number, "prompt": prompt, **dataclasses.asdict(completion)}
        for number, completion in enumerate(completions)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)
