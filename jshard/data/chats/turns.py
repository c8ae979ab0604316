"""Where the assistant's turns are in a rendered chat.

A turn starts where the chat before it, with the generation prompt, ends, and it ends where the chat
through it does. But a template may write a message differently once others follow it, as Qwen3's
drops earlier reasoning, so those shorter texts need not be beginnings of the whole. Each is
therefore compared with the whole only from a marker, which is put in the message before the turn.
"""

import bisect
import contextlib
import dataclasses
import itertools
import re
from typing import Any

from jshard.data.chats.chat import Chat
from jshard.data.chats.template import ANSWER, QUESTION, ChatTemplate, View
from jshard.utils.errors import ShardingError

Span = tuple[int, int]

_SPEAKERS = ("user", "assistant")
# Past this, a turn is rendered with only the start of the chat and its own neighbours.
_LONG_CHAT = 64


@dataclasses.dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # of the turns that are trained on
    omitted: set[str]  # the roles of messages that the template left out


class TurnFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        bare, prompted = (template.render([QUESTION], prompt) for prompt in (False, True))
        self._prompt = prompted[_common(bare, prompted) :]
        # Earlier turns may have only the first part of it, such as the role without `<think>`.
        earlier = template.render([QUESTION, ANSWER, QUESTION])
        earlier = earlier.rpartition(ANSWER["content"])[0]
        tail, earlier = (x.rpartition(QUESTION["content"])[2] for x in (prompted, earlier))
        shared = tail[max(0, len(tail) - len(self._prompt)) : _common(tail, earlier)]
        self._header = _without_open_tag(shared)
        end, closing = template.end_of_turn, template.closing
        self._ending = closing if end is None else template.tokenizer.added[end]
        self._after_ending = closing.partition(self._ending)[2] if self._ending else ""
        self._takes_parts = False
        with contextlib.suppress(ShardingError):
            chat = [QUESTION, ANSWER]
            parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in chat]
            self._takes_parts = template.render(parts) == template.render(chat)

    def __call__(self, chat: Chat) -> Rendered:
        messages = list(map(self._readable, chat.messages))
        (text,) = self._template.render_views(messages, [View(len(messages))], chat.variables)
        if not chat.trained:
            return Rendered(text, [], set())
        word = next(w for n in itertools.count() if (w := f"qzj{n}x") not in text)
        markers = {
            i: f"{word}{i}z"
            for i, message in enumerate(messages)
            if message["role"] != "assistant" and _first_text(message).strip()
        }
        found = None
        with contextlib.suppress(ShardingError):  # The template may look into what was marked.
            found = self._find(chat, messages, text, markers, word)
        found = found or self._find(chat, messages, text, {}, word)
        assert found
        return found

    def _readable(self, message: dict[str, Any]) -> dict[str, Any]:
        """Most templates fail on content in parts, print it as a list or leave it out."""
        parts = message.get("content")
        if isinstance(parts, list) and not (self._takes_parts and message["role"] in _SPEAKERS):
            return message | {"content": "".join(part["text"] for part in parts)}
        return message

    def _find(
        self, chat: Chat, messages: list[Any], text: str, markers: dict[int, str], word: str
    ) -> Rendered | None:
        """None if the markers change what the template does."""
        turns = [
            i for i, x in enumerate(messages[: chat.trained[-1] + 1]) if x["role"] == "assistant"
        ]
        # Some templates move the system prompt, so its marker says nothing of a turn's place.
        fixed = [i for i in markers if messages[i]["role"] not in ("system", "developer")]
        befores = [bisect.bisect(fixed, i) for i in turns]
        since = [markers[fixed[n - 1]] if n else "" for n in befores]
        views = [View(len(messages))]
        for i, n, marker in zip(turns, befores, since, strict=True):
            earlier = bisect.bisect(turns, fixed[n - 1]) if n and i > _LONG_CHAT else 0
            skipped = (turns[0], turns[earlier - 1]) if earlier else (0, 0)
            if i > 0:
                views.append(View(i, True, marker, skipped))
            views.append(View(i + 1, False, marker, skipped))
        marked = [_marked(x, markers[i]) if i in markers else x for i, x in enumerate(messages)]
        texts = iter(self._template.render_views(marked, views, chat.variables))
        pattern = re.compile(rf"{word}\d+z")
        whole, places, removed = next(texts), {}, 0
        for match in pattern.finditer(whole):
            places[match[0]] = match.start() - removed
            removed += len(match[0])
        if pattern.sub("", whole) != text:
            return None

        spans, end, trained = [], 0, set(chat.trained)
        written = [j for j in fixed if markers[j] in places]
        for i, marker in zip(turns, since, strict=True):
            prompt, through = next(texts) if i else "", next(texts)
            if marker and not prompt.startswith(marker) == through.startswith(marker) == (
                marker in places
            ):
                return None
            at = places.get(marker, 0)
            after = bisect.bisect(written, i)
            limit = places[markers[written[after]]] if after < len(written) else len(text)
            prompt, through, rest = (
                pattern.sub("", prompt),
                pattern.sub("", through),
                text[at:limit],
            )
            start = self._start(rest, prompt, max(0, end - at))
            length = None if start is None else self._length(rest, start, through)
            if start is None or length is None:
                raise ShardingError(
                    f"Message {i + 1}, the assistant's, cannot be found in what the chat template "
                    f"of {self._template.name} writes. Give another with --chat-template."
                )
            end = at + start + length
            if i in trained:
                spans.append((at + start, end))
        omitted = {messages[i]["role"] for i, marker in markers.items() if marker not in places}
        return Rendered(text, spans, omitted)

    def _start(self, text: str, prompt: str, earliest: int) -> int | None:
        """Where `text` has the end of `prompt`."""
        same, header = _common(text, prompt), self._header
        if prompt and earliest <= same == len(prompt):
            return same
        if not header:
            bare = len(prompt.removesuffix(self._prompt))
            return bare if prompt and earliest <= bare <= same else None
        own = prompt.rfind(header)
        at = text.find(header, max(earliest, min(same, own)))
        if at < 0:  # The prompt may hold more than the role, such as the end of no reasoning.
            same = len(_without_open_tag(prompt[:same]))
            return same if max(earliest - 1, own) < same and own >= 0 else None
        return at + len(prompt[own:] if own >= 0 and text.startswith(prompt[own:], at) else header)

    def _length(self, text: str, start: int, through: str) -> int | None:
        """Of the turn at `start`, which is the last in `through`, with its end-of-turn token."""
        closing = self._template.closing
        if closing and through.endswith(closing):
            through, ending = through[: len(through) - len(self._after_ending)], self._ending
        else:  # A call to a tool may end in a token of its own.
            special = list(self._template.markup.finditer(through.rstrip()[-256:]))
            is_last = bool(special) and through.rstrip().endswith(special[-1][0])
            through, ending = (through.rstrip(), special[-1][0]) if is_last else (through, "")
        if len(through) >= start and text.startswith(through):
            return len(through) - start
        own = through.rfind(self._header) + len(self._header) if self._header else start
        turn, rest = through[own:], text[start:]
        if ending.strip() and ending in rest:  # The turn was rewritten, and ends as it did.
            pieces = rest.split(ending)
            count = min(max(1, turn.count(ending)), len(pieces) - 1)
            found = ending.join(pieces[:count])
            # Unless that is where a later turn ends.
            if not self._header or found.count(self._header) <= turn.count(self._header):
                return len(found) + len(ending)
        # Else it is known by its last words, and by whatever now closes them.
        words = turn.removesuffix(closing.removesuffix(self._after_ending))
        size = next((n for n in range(min(len(words), 256), 0, -1) if words[-n:] in rest), 0)
        last_line = words.rstrip().rpartition("\n")[2].rpartition(">")[2]
        if size < min(len(last_line), 256) or (words and not size):
            return None
        stop = rest.find(words[-size:], len(words) - size if rest.startswith(words) else 0) + size
        token = self._template.markup.match(rest, stop) if closing.strip() else None
        return token.end() if token else stop + _common(rest[stop:], turn[len(words) :])


def _common(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, len(first))


def _without_open_tag(text: str) -> str:
    """`<think>` and `</think>` begin alike, but no turn starts inside one."""
    return text.removesuffix("/").removesuffix("<") if text.endswith(("<", "</")) else text


def _first_text(message: dict[str, Any]) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else content[0]["text"] if content else ""


def _marked(message: dict[str, Any], marker: str) -> dict[str, Any]:
    """In the middle, since templates trim a message and test how it starts and ends."""
    text = _first_text(message)
    middle = len(text) - len(text.lstrip()) + len(text.strip()) // 2
    text = text[:middle] + marker + text[middle:]
    if isinstance(message["content"], str):
        return message | {"content": text}
    return message | {"content": [{"type": "text", "text": text}, *message["content"][1:]]}
