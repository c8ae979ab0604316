"""A checkpoint's chat template: where it is stored, and the text that it makes of messages."""

import dataclasses
import datetime
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jshard.data.chats import sandbox
from jshard.data.sources.schema import REASONING
from jshard.data.tokens.tokenizer import Tokenizer
from jshard.data.tokens.tokenizer_config import read_optional
from jshard.utils.errors import ShardingError
from jshard.utils.files.buckets import is_url
from jshard.utils.files.disk import as_path
from jshard.utils.files.hub import Source, find_file
from jshard.utils.files.settings import read_settings_text

Message = Mapping[str, Any]


class View(NamedTuple):
    """A beginning of a chat."""

    length: int
    add_generation_prompt: bool = False
    since: str = ""  # the text to return it from
    skipped: tuple[int, int] = (0, 0)  # messages before that, which need not be rendered


MAX_TEMPLATE = 2**20
NULL = object()  # a field that the template must get as null, where others are left out
# A chat that shows what a template writes around messages. No filter of case changes digits.
QUESTION: dict[str, Any] = {"role": "user", "content": "314159"}
ANSWER: dict[str, Any] = {"role": "assistant", "content": "271828"}
_PLAIN = (
    "{{ start }}{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ end }}{% endif %}{% endfor %}"
)


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """Messages to text and tokens, as transformers' `apply_chat_template` makes them.

    Attributes:
        name: Where it came from.
        sources: Its Jinja text under "default", and under "tool_use" if chats with tools have
            their own.
        date: What the template is told that today is.
    """

    name: str
    sources: Mapping[str, str]
    tokenizer: Tokenizer
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = False,
        tools: Sequence[Any] | None = None,
        **variables: Any,
    ) -> str:
        """The chat's text. Further keywords are the template's, such as `enable_thinking`."""
        view = View(len(messages), add_generation_prompt)
        return self.render_views(messages, [view], {**variables, "tools": tools})[0]

    def encode(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = False,
        tools: Sequence[Any] | None = None,
        **variables: Any,
    ) -> list[int]:
        """The tokens of what `render` gives. The template writes any start token itself."""
        text = self.render(messages, add_generation_prompt, tools, **variables)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render_views(
        self, messages: Sequence[Message], views: Sequence[View], variables: Mapping[str, Any]
    ) -> list[str]:
        """Several beginnings of one chat, in one request to the sandbox."""
        has_tools = variables.get("tools") is not None and "tool_use" in self.sources
        request = {
            "source": self.sources["tool_use" if has_tools else "default"],
            "date": self.date.isoformat(),
            "messages": list(map(_as_given_to_templates, messages)),
            "variables": {"tools": None, "documents": None, **self.tokenizer.named, **variables},
            "views": views,
        }
        try:
            return sandbox.render(request)
        except sandbox.TemplateError as error:
            reason = str(error).rstrip(".")
            raise ShardingError(f"The chat template of {self.name} failed: {reason}.") from None

    @property
    def shown_date(self) -> str | None:
        """The date, if the template asks for it, since its text then differs from day to day."""
        asks = any("strftime_now" in source for source in self.sources.values())
        return self.date.isoformat() if asks else None

    @functools.cached_property
    def knows_reasoning(self) -> bool:
        """Whether it is for a model that reasons before it answers."""
        return any(re.search("think>|thinking|reasoning", x) for x in self.sources.values())

    @functools.cached_property
    def closing(self) -> str:
        """What follows the assistant's last words in a chat."""
        _, found, after = self.render([QUESTION, ANSWER]).rpartition(ANSWER["content"])
        return after if found else ""

    @functools.cached_property
    def markup(self) -> re.Pattern[str]:
        """It matches the text of any special token."""
        tokenizer = self.tokenizer
        texts = {text for token, text in tokenizer.added.items() if token in tokenizer.special}
        longest_first = sorted(texts, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The token that ends the assistant's turn, if the template has one."""
        tokens = self.tokenizer.encode(self.closing, add_special_tokens=False)
        added = (token for token in tokens if self.tokenizer.added.get(token, "").strip())
        return next(added, None)


def _as_given_to_templates(message: Message) -> dict[str, Any]:
    """Without null fields, and with its reasoning under each name that templates look for."""
    given = {key: None if x is NULL else x for key, x in message.items() if x is not None}
    if name := next((name for name in REASONING if name in given), None):
        return {"thinking": given[name], **given, "reasoning_content": given[name]}
    return given


def load_template(tokenizer: Tokenizer, source: Source | None = None) -> ChatTemplate:
    """The tokenizer's own chat template, or that of `source`.

    `source` is a Jinja file, a folder or hub name that has a template, or "plain", which joins the
    messages as they are and puts the end-of-text token after each of the assistant's.
    """
    if source == "plain":
        return ChatTemplate("--chat-template plain", {"default": _plain(tokenizer)}, tokenizer)
    name = str(source or tokenizer.source)
    if source and _is_file(path := as_path(source)):
        is_config = path.suffix.lower() == ".json"
        sources = _in_config(path.parent, path.name) if is_config else {"default": _read(path)}
    elif source and re.search(r"\{[{%]|\.(jinja2?|j2|json|txt)$", name):
        raise ShardingError(f"--chat-template takes a file, and there is no {name[:80]!r}.")
    else:
        sources = stored_templates(source) if source else own_templates(tokenizer)
    if not sources.get("default"):
        raise ShardingError(
            f"{name} has no chat template. Use an instruct model, or give --chat-template a Jinja "
            "file, a model that has one, or `plain` to join the messages with no markup."
        )
    return ChatTemplate(name, sources, tokenizer)


def _is_file(path: Path) -> bool:
    """Unlike `Path`, os.path takes a template's own text for a name that is too long."""
    return path.is_file() if is_url(path) else os.path.isfile(path)


def own_templates(tokenizer: Tokenizer) -> dict[str, str]:
    if tokenizer.templates:
        return dict(tokenizer.templates)
    return stored_templates(tokenizer.folder) if tokenizer.folder else {}


def stored_templates(folder: Source) -> dict[str, str]:
    """By name. As in transformers, files of their own win over tokenizer_config.json."""
    names = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    paths = {name: find_file(folder, file) for name, file in names.items()}
    return (
        {name: _read(path) for name, path in paths.items() if path}
        or _in_config(folder, "tokenizer_config.json")
        or _in_config(folder, "chat_template.json")
    )


def _in_config(folder: Source, file: str) -> dict[str, str]:
    stored = read_optional(folder, file).get("chat_template") or {}
    if isinstance(stored, list) and all(isinstance(x, dict) for x in stored):
        stored = {str(x.get("name")): x.get("template") for x in stored}
    found = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(text, str) and len(text) <= MAX_TEMPLATE for text in found.values()):
        raise ShardingError(
            f"In {as_path(folder) / file}, chat_template must be text of at most {MAX_TEMPLATE:,} "
            "characters, or a list of names and templates."
        )
    return found


def _read(path: Path) -> str:
    try:
        return read_settings_text(path, MAX_TEMPLATE)
    except (OSError, ValueError) as error:
        raise ShardingError(f"Cannot read the chat template {path}: {error}.") from error


def _plain(tokenizer: Tokenizer) -> str:
    if tokenizer.end_of_text is None or tokenizer.end_of_text not in tokenizer.added:
        raise ShardingError(
            f"--chat-template plain needs a special token to end an answer, and {tokenizer.source} "
            "has none. Give --chat-template a Jinja file, or use another --tokenizer."
        )
    start = "".join(tokenizer.added.get(token, "") for token in tokenizer.start)
    end = tokenizer.added[tokenizer.end_of_text]
    return f"{{% set start = {start!r} %}}{{% set end = {end!r} %}}{_PLAIN}"
