"""Tools and the calls to them: in one form as they are read, and then as a template needs them."""

import collections
import contextlib
import dataclasses
import itertools
import json
from typing import Any

from jshard.data.chats.chat import Chat, tool_name
from jshard.data.chats.template import NULL, QUESTION, ChatTemplate
from jshard.data.sources.schema import respelled, spellings
from jshard.data.sources.tables import without_nulls
from jshard.utils.errors import ShardingError

Message = dict[str, Any]

_KEYS = spellings(("type", "id", "function", "name", "description", "arguments", "parameters"))
_ID = "call{:05}"  # Mistral's template takes nine letters or digits.


def with_standard_tools(chat: Chat, *, is_padded: bool) -> Chat:
    """Each tool and call is wrapped in `function`, and arguments are objects.

    A padded record came through a table, which gave each object the keys of all the others.
    """
    tools = [_wrapped(tool) for tool in chat.variables.get("tools") or ()]
    calls = [_wrapped(call) for x in chat.messages for call in x.get("tool_calls", ())]
    is_padded = is_padded or _shows_padding(tools, calls)
    standard = (_call(without_nulls(call) if is_padded else call) for call in calls)
    messages = [
        x | {"tool_calls": [next(standard) for _ in x["tool_calls"]]} if "tool_calls" in x else x
        for x in chat.messages
    ]
    listed = {"tools": without_nulls(tools) if is_padded else tools} if tools else {}
    return Chat(messages, chat.trained, chat.variables | listed)


def _wrapped(given: dict[str, Any]) -> dict[str, Any]:
    item = respelled({key: x for key, x in given.items() if x is not None}, _KEYS)
    if isinstance(item.get("function"), dict):
        typed = item if "type" in item else {"type": "function", **item}
        return typed | {"function": respelled(item["function"], _KEYS)}
    if item.get("type", "function") != "function":
        return item
    outside = {"id": item.pop("id")} if "id" in item else {}
    item.pop("type", None)
    return {**outside, "type": "function", "function": item}


def _shows_padding(tools: list[dict[str, Any]], calls: list[dict[str, Any]]) -> bool:
    """A null can be an argument's value, but not a parameter's schema, or a stranger's."""
    known = {tool_name(x): _inside(x, "function", "parameters", "properties") for x in tools}
    return any(None in own.values() for own in known.values()) or any(
        value is None and tool_name(call) in known and key not in known[tool_name(call)]
        for call in calls
        for key, value in _inside(call, "function", "arguments").items()
    )


def _inside(value: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    if "function" not in call:
        return call
    function = dict(call["function"])
    given = function.get("arguments", function.pop("parameters", None))
    found = given or {}
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(found, str):  # OpenAI's files hold JSON, and some exports encode it again.
            found = json.loads(found)
    return call | {
        "function": function | {"arguments": found if isinstance(found, dict) else given}
    }


@dataclasses.dataclass(frozen=True)
class CallForm:
    """How a template needs a call to be given."""

    has_ids: bool = False
    has_null_content: bool = False
    has_text_arguments: bool = False

    @classmethod
    def of(cls, template: ChatTemplate) -> "CallForm":
        """The plainest form that it writes as a call, with its arguments encoded once."""
        parameters = {
            "type": "object",
            "properties": {"key": {"type": "string", "description": ""}},
        }
        tool = {"name": "f1618", "description": "", "parameters": parameters}
        call = {"type": "function", "function": {"name": "f1618", "arguments": {"key": "v1414"}}}
        messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}]
        for text, null, ids in itertools.product((False, True), repeat=3):
            form = cls(ids, null, text)
            with contextlib.suppress(ShardingError):
                written = template.render(form(messages), tools=[_wrapped(tool)])
                if "v1414" in written and "{'key'" not in written and '\\"v1414' not in written:
                    return form
        return cls()

    def __call__(self, messages: list[Message]) -> list[Message]:
        numbers, unanswered = itertools.count(), collections.deque[str]()
        found = []
        for message in map(dict, messages):
            if calls := message.get("tool_calls"):
                empty = NULL if self.has_null_content else ""
                message["content"] = message.get("content") or empty
                message["tool_calls"] = [self._call(call, next(numbers)) for call in calls]
                unanswered = collections.deque(x.get("id") for x in message["tool_calls"])
            elif self.has_ids and message["role"] == "tool" and unanswered:
                message.setdefault("tool_call_id", unanswered.popleft())
            found.append(message)
        return found

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        arguments = _inside(call, "function").get("arguments")
        if self.has_text_arguments and isinstance(arguments, dict):
            text = json.dumps(arguments, ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": text}}
        return {"id": _ID.format(number), **call} if self.has_ids else call
