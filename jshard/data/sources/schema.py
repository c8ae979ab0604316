"""The names that a record's fields may have, and which of them hold what."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from jshard.utils.errors import ShardingError, nearest

Record = dict[str, Any]

LISTS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
PAIRS = (("prompt", "completion"), ("instruction", "output"))
QUESTIONS = ("prompt", "instruction", "question", "query", "problem")
CONTEXTS = ("input", "context")
ANSWERS = ("completion", "output", "response", "answer", "solution")
SYSTEMS = ("system", "system_prompt", "system_message")
REASONING = ("reasoning_content", "thinking", "reasoning")
PREFERENCE = ("chosen", "rejected")
VERDICTS = ("label", "kto_tag")
WEIGHTS = ("weight", "loss_weight", "sample_weight")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
VARIABLES = ("enable_thinking", "reasoning_effort")
MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_IDS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)
TEMPLATE_INPUTS = ("tools", "functions", "documents", "chat_template_kwargs")
NAMES = (
    *("text", *LISTS, *QUESTIONS, *CONTEXTS, *ANSWERS, *SYSTEMS, *REASONING, *PREFERENCE),
    *(*VERDICTS, *WEIGHTS, *MEDIA, *VARIABLES, *_IDS, "history", *TEMPLATE_INPUTS),
)


@functools.lru_cache(4096)
def folded(name: str) -> str:
    """What is left to compare of a name.

    >>> folded("System Prompt") == folded("system_prompt")
    True
    """
    return re.sub(r"[\s_-]+", "", name).casefold()


def spellings(names: Iterable[str]) -> dict[str, str]:
    return {folded(name): name for name in names}


def respelled(record: Mapping[Any, Any], known: Mapping[str, str]) -> Record:
    """With each key that is among the `known` spellings as jshard writes it."""
    found: Record = {}
    sources = {}
    for key, value in record.items():
        name = known.get(folded(key), key) if isinstance(key, str) else key
        if is_blank(found.get(name)):
            found[name], sources[name] = value, key
        elif not is_blank(value) and value != found[name]:
            raise ShardingError(
                f"It has both {sources[name]!r} and {key!r}, which are read as {name!r}. Keep one."
            )
    return found


def parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as its JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_blank(value: Any) -> bool:
    """A table gives every record every column."""
    return value is None or (isinstance(value, str | list | dict) and not value)


@dataclasses.dataclass(frozen=True)
class Schema:
    """How a file's records are read.

    Attributes:
        field: The one that holds the text or the messages, if the user has named it.
        columns: The file's name for each of jshard's. An empty one leaves that field out.
    """

    field: str | None = None
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    decodes_json: ClassVar[bool] = True  # Arrow's fields of that type

    def __post_init__(self) -> None:
        for new, old in self.columns.items():
            if old and folded(new) not in self._known:
                raise ShardingError(
                    f"--column {new}={old}: jshard reads no field called {new!r}. The nearest are "
                    f"{nearest(new, NAMES)}. The name in the file goes after the sign."
                )

    @functools.cached_property
    def _known(self) -> dict[str, str]:
        return spellings([*([self.field] if self.field else []), *NAMES])

    @functools.cached_property
    def _mapped(self) -> set[str]:
        return {folded(name) for pair in self.columns.items() for name in pair}

    @functools.cached_property
    def left_out(self) -> set[str]:
        return {folded(new) for new, old in self.columns.items() if not old}

    @property
    def own_field(self) -> str | None:
        """`field`, as the records that this gives spell it."""
        return self.field and self._known[folded(self.field)]

    @property
    def text_field(self) -> str:
        return self.own_field or "text"

    @property
    def recipe(self) -> list[Any]:
        """What it adds to the key of a file's tokens."""
        return ["schema 2", sorted(self.columns.items())]

    def reads(self, name: str) -> bool:
        """Whether a chat may depend on this column."""
        return folded(name) in self._known or folded(name) in self._mapped

    def reads_as_text(self, name: str) -> bool:
        return folded(name) == folded(self.text_field) or folded(name) in self._mapped

    def has_header(self, rows: list[list[str]]) -> bool:
        """Whether a file's first lines name a chat's columns, or one that the user has named."""
        named = {folded(x) for x in (self.field, *self.columns.values()) if x}
        names = [set(map(folded, row)) for row in rows]
        has_chats = any(x & {*QUESTIONS, "input"} and x & {*ANSWERS} for x in names)
        return has_chats or bool(names[0] & named)

    def __call__(self, record: Record) -> Record:
        given = {folded(key): value for key, value in record.items()}
        mapped = {
            new: record.get(old, given[folded(old)])
            for new, old in self.columns.items()
            if old and folded(old) in given
        }
        kept = {key: value for key, value in record.items() if folded(key) not in self._mapped}
        if self.field in kept:  # Of `Text` and `text`, the user has named one.
            others = {key for key in kept if folded(key) == folded(self.field)} - {self.field}
            kept = {key: value for key, value in kept.items() if key not in others}
        return respelled(kept | mapped, self._known)


def parse_columns(texts: Iterable[str]) -> dict[str, str]:
    """From the flags `--column NEW=OLD`."""
    columns: dict[str, str] = {}
    for text in texts:
        new, sign, old = (part.strip() for part in text.partition("="))
        if not (new and sign):
            raise ShardingError(f"--column {text} must be NEW=OLD, such as prompt=Frage.")
        if folded(new) in map(folded, columns):
            raise ShardingError(f"--column gives {new} twice. Keep one.")
        columns[new] = old
    return columns
