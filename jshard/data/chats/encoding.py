"""Chats as tokens, each of which also says whether it is a target and whether it starts a chat."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jshard.data.chats import layouts
from jshard.data.chats.chat import Chat, tool_name
from jshard.data.chats.template import ChatTemplate
from jshard.data.chats.tools import CallForm
from jshard.data.chats.turns import Rendered, TurnFinder
from jshard.data.sources.records import at
from jshard.data.sources.schema import REASONING, Record, Schema
from jshard.data.sources.text import Place, check_text
from jshard.data.tokens.cache import Notes
from jshard.data.tokens.tokenizing import groups, refuse_token
from jshard.utils.errors import ShardingError

# The bits of a stored token. Raise the version if they change, or what a record becomes does.
VERSION = 1
TARGET, FIRST = 1 << 30, 1 << 29
TOKEN = FIRST - 1
UNWANTED = "unwanted"  # among the notes, beside what the template leaves out


class ChatEncoder:
    def __init__(self, template: ChatTemplate, vocabulary: int, how: Schema) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        self._vocabulary, self._how = min(vocabulary, FIRST), how
        self._special = np.array(sorted(self._tokenizer.special), np.int32)

    @functools.cached_property
    def _find_turns(self) -> TurnFinder:
        return TurnFinder(self._template)

    @functools.cached_property
    def _call_form(self) -> CallForm:
        return CallForm.of(self._template)

    def __call__(
        self, records: Iterable[tuple[Place, Record]], notes: Notes
    ) -> Iterator[np.ndarray]:
        """One array for each record. `notes` gets a count and a first place for each omission."""
        rendered = ((place, self._render(record, place, notes)) for place, record in records)
        for group in groups(rendered, lambda item: len(item[1].text)):
            encoded = self._tokenizer.encode_batch([chat.text for _, chat in group])
            for (place, chat), tokens in zip(group, encoded, strict=True):
                if not len(tokens):
                    raise ShardingError(f"{place}: The chat template makes no text of it.")
                if tokens.max() >= self._vocabulary:
                    refuse_token(place, int(tokens.max()), self._vocabulary)
                flagged = tokens.astype(np.int32)
                flagged[self._targets(chat, flagged)] |= TARGET
                flagged[0] = flagged[0] & TOKEN | FIRST  # Nothing predicts a chat's first token.
                yield flagged

    def _render(self, record: Record, place: Place, notes: Notes) -> Rendered:
        with at(place):
            chat, rendered = self._read(record)
        check_text(rendered.text, place)
        for what in self._remarks(record, chat, rendered):
            notes.setdefault(what, [0, str(place)])[0] += 1
        return rendered

    def _read(self, record: Record) -> tuple[Chat, Rendered]:
        chat = given = layouts.chat_in(record, self._how)
        require_json(chat)
        if any("tool_calls" in x for x in chat.messages):
            given = dataclasses.replace(chat, messages=self._call_form(chat.messages))
        rendered = self._find_turns(given)
        _require_targets(chat, rendered, self._template)
        if self._template.end_of_turn is None:
            spans = [(start, self._past_stop(rendered.text, end)) for start, end in rendered.spans]
            rendered = dataclasses.replace(rendered, spans=spans)
        return chat, rendered

    def _past_stop(self, text: str, end: int) -> int:
        """GLM ends a turn by naming the next speaker, and generation stops at that token."""
        stops = (self._tokenizer.added.get(token) for token in self._tokenizer.ends)
        return end + next((len(x) for x in stops if x and text.startswith(x, end)), 0)

    def _remarks(self, record: Record, chat: Chat, rendered: Rendered) -> set[str]:
        is_unwanted = not chat.trained and layouts.is_unwanted(record)
        return {UNWANTED} if is_unwanted else omissions(chat, rendered)

    def _targets(self, chat: Rendered, tokens: np.ndarray) -> np.ndarray:
        """A token that lies across the edge of a turn belongs to the turn.

        tokenizers 1.0 gives no offsets, so the text before each edge is encoded and compared. A
        special token is never merged with its neighbours, so that can begin at the nearest one.
        """
        spelled = list(self._template.markup.finditer(chat.text))
        indices = np.flatnonzero(np.isin(tokens, self._special)).tolist()
        anchors = [(0, 0)]
        if [x[0] for x in spelled] == [self._tokenizer.added[tokens[i]] for i in indices]:
            anchors += zip((x.start() for x in spelled), indices, strict=True)
        edges = [edge for span in chat.spans for edge in span]
        nearest = np.searchsorted([place for place, _ in anchors], edges, "right") - 1
        found = []
        for number, (edge, anchor) in enumerate(zip(edges, nearest, strict=True)):
            place, index = anchors[anchor]
            piece = self._tokenizer.encode(chat.text[place:edge], add_special_tokens=False)
            own = tokens[index : index + len(piece)]
            differing = np.flatnonzero(own != piece[: len(own)])
            found.append(index + (differing[0] + number % 2 if len(differing) else len(own)))
        targets = np.zeros(len(tokens), bool)
        for start, stop in zip(found[::2], found[1::2], strict=True):
            targets[start:stop] = True
        return targets


def require_json(chat: Chat) -> None:
    try:
        json.dumps([chat.messages, chat.variables])
    except TypeError as error:  # A table can hold dates and bytes.
        raise ShardingError(f"{error}. Store it as text.") from None


def _answer(message: Record) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(x["text"] for x in content)


def _lacks(text: str, turn: str) -> bool:
    """Its last word stands for it, since templates trim and escape what they write."""
    return any(word not in turn for word in re.findall(r"[^\W_]+", text[-64:])[-1:])


def _lacks_think_block(message: Record, turn: str) -> bool:
    thought, found, _ = _answer(message).partition("</think>")
    return bool(found) and thought.rpartition("<think>")[2].strip()[-64:] not in turn


def _lacking_reasoning_field(message: Record, turn: str) -> str | None:
    return next((x for x in REASONING if _lacks(str(message.get(x, "")), turn)), None)


def _require_targets(chat: Chat, rendered: Rendered, template: ChatTemplate) -> None:
    """Templates rightly drop earlier reasoning. Without the last, the model learns to skip it."""
    for index, (start, stop) in zip(chat.trained, rendered.spans, strict=True):
        message, turn = chat.messages[index], rendered.text[start:stop]
        is_last, calls = index == len(chat.messages) - 1, message.get("tool_calls", ())
        if calls and all(tool_name(call) not in turn for call in calls):
            lost, fix = f"the tool call from message {index + 1}", "give that the weight 0."
        elif is_last and _lacks_think_block(message, turn):
            lost, fix = "the <think> reasoning from its last answer", "take it out of the answer."
        elif (
            is_last
            and template.knows_reasoning
            and (name := _lacking_reasoning_field(message, turn))
        ):
            lost = "the reasoning from its last answer"
            fix = f"leave that field out, as with --column {name}="
        else:
            continue
        raise ShardingError(
            f"The chat template of {template.name} drops {lost}. Give a --chat-template that "
            f"keeps it, or {fix}"
        )


def omissions(chat: Chat, rendered: Rendered) -> set[str]:
    """What the record has and the template does not write."""
    found = {f"a message of the role {role}" for role in rendered.omitted}
    if any(tool_name(tool) not in rendered.text for tool in chat.variables.get("tools") or ()):
        found.add("the list of tools")
    for index, (start, stop) in zip(chat.trained, rendered.spans, strict=True):
        message, turn = chat.messages[index], rendered.text[start:stop]
        if any(tool_name(call) not in turn for call in message.get("tool_calls", ())):
            found.add("a tool call")
        if _lacks_think_block(message, turn) or _lacking_reasoning_field(message, turn):
            found.add("a turn's reasoning")
        if _lacks(_answer(message), turn):
            found.add("an answer")
    return found
