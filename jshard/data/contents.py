"""What a file's records hold, going by the first: documents, chats or tokens."""

import dataclasses
from collections.abc import Callable

from jshard.data.chats import layouts, token_records
from jshard.data.chats.messages import as_messages
from jshard.data.sources import schema
from jshard.data.sources.files import DataFile
from jshard.data.sources.records import at
from jshard.data.sources.schema import Record, Schema
from jshard.data.sources.text import Place
from jshard.utils.errors import ShardingError
from jshard.utils.log import log


def with_contents(
    file: DataFile, place: Place, first: Record, how: Schema, has_template: Callable[[], bool]
) -> DataFile:
    """`first` is what `how` made of the record, with all of its columns."""
    is_chat, has_text = layouts.is_chat(first, how), isinstance(first.get("text"), str)
    has_ids = how.own_field in (None, "input_ids") and token_records.has_ids(first)
    are_ids_best = how.field or token_records.has_targets(first) or not (is_chat or has_text)
    if has_ids and are_ids_best:
        if is_chat and not how.field:
            log(f"{place} has a chat and its input_ids. The ids are read as they are.")
        return dataclasses.replace(file, has_chats=True, has_ids=True)
    if not is_chat:
        _tell_what_is_unread(place, first, how)
        return file
    # Some datasets have each chat as finished text too, which serves a model with no template.
    if how.field is None and has_text:
        if not has_template():
            log(f"{place} has a chat and a text. With no chat template, its text is read.")
            return file
        log(f"{place} has a chat and a text. Its chat is read; for the text, --field text.")
    if how.own_field is None and set(schema.PREFERENCE) <= first.keys():
        with at(place):  # It may be refused, and that comes before the lack of a template.
            layouts.chat_in(first, how)
    return dataclasses.replace(file, has_chats=True)


def _tell_what_is_unread(place: Place, first: Record, how: Schema) -> None:
    field = how.text_field
    if field not in first:
        raise ShardingError(f"{place} {_lack(first, how)}")
    if layouts.looks_like_chat(first):
        log(
            f"{place} looks like a chat, but only its field {field!r} is read, as plain text. For "
            f"the chat, {'leave out --field' if how.field else 'give --column text='}."
        )


def _lack(first: Record, how: Schema) -> str:
    names = [str(name)[:40] for name in first]
    lack = f"has no field {how.text_field!r}"
    if names:
        shown = [*map(repr, names[:12]), "..."] if len(names) > 12 else map(repr, names)
        lack += f", but {', '.join(shown)}."
    if how.field or not names:
        return lack
    if as_messages(first):
        return "is one message. Give each chat a record, with its list under 'messages'."
    if lists := [name for name, x in first.items() if as_messages(x)]:
        return f"{lack} For its chat, give --column messages={lists[0][:40]}"
    if "prompt" in first and not first.keys() & {*schema.ANSWERS}:
        lack += " To sample answers and reward them, give --objective grpo."
    texts = [name for name, x in first.items() if isinstance(x, str)]
    if len(texts) == 1 and texts[0] not in (*schema.QUESTIONS, *schema.ANSWERS):
        return f"{lack} Name it with --field {texts[0][:40]}."
    return (
        f"{lack} For chats, name the columns with --column prompt=NAME --column completion=NAME. "
        "To read one column alone as plain text, name it with --column text=NAME."
    )
