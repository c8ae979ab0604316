"""The chat in a record: `messages`, ShareGPT's, Alpaca's, or a prompt and its completion."""

import dataclasses
from typing import Any

from jshard.data.sources.records import shown
from jshard.data.sources.schema import PAIRS, Record, parsed
from jshard.utils.errors import ShardingError

MAX_MESSAGES = 4096
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
LISTS = ("messages", "conversations", "conversation")
SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    trained: list[int]  # which of the messages are targets
    variables: dict[str, Any]  # for the template, such as `tools`


def is_chat(record: Record, field: str | None) -> bool:
    """Whether it has the fields of one, or with `field`, whether that holds a list."""
    if field is not None:
        value = record.get(field)
        return isinstance(value, list) or (field in LISTS and str(value).lstrip()[:1] == "[")
    has_pair = any(set(pair) <= record.keys() for pair in PAIRS)
    return has_pair or any(record.get(name) is not None for name in LISTS)


def chat_of(record: Record, field: str | None = None) -> Chat:
    """A fault is told without its place, for the caller to add."""
    given = {key: value for key, value in record.items() if value is not None}
    context: list[dict[str, Any]] = []
    if name := field or next((name for name in LISTS if name in given), None):
        messages = _messages(record.get(name), name)
    elif "prompt" in given or "completion" in given:
        context = _side(record, "prompt", "user")
        messages = _side(record, "completion", "assistant")
    elif "instruction" in given or "output" in given:
        messages = alpaca(record)
    else:
        raise ShardingError(
            "It is not a chat, as the file's first record is. A chat has messages, conversations, "
            "prompt and completion, or instruction and output."
        )
    if given.get("system"):
        system = {"role": "system", "content": _text(record, "system")}
        first = (context or messages)[0]
        if first["role"] != "system":
            context = [system, *context]
        elif first["content"] != system["content"]:
            raise ShardingError("It has a field 'system' and another system message. Keep one.")
    messages = [*context, *messages]
    if len(messages) > MAX_MESSAGES:
        raise ShardingError(f"It is over the limit of {MAX_MESSAGES:,} messages.")
    trained = [
        i
        for i, message in enumerate(messages)
        if i >= len(context) and message["role"] == "assistant" and _is_trained(message, i)
    ]
    return Chat(messages, trained, _variables(given))


def _is_trained(message: dict[str, Any], index: int) -> bool:
    weight = message.get("weight", message.get("train", 1))
    if weight not in (0, 1):
        raise ShardingError(f"Message {index + 1} has the weight {shown(weight)}. Give 0 or 1.")
    return bool(weight)


def _variables(record: Record) -> dict[str, Any]:
    variables = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    for name in ("tools", "documents"):
        if items := _parsed(record.get(name) or [], name, list):
            variables = {**variables, name: [_parsed(x, f"{name}' item", dict) for x in items]}
    return variables


def _parsed(value: Any, name: str, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(found := parsed(value), kind):
        wanted = "a list" if kind is list else "an object"
        raise ShardingError(f"Its {name} is {shown(value)}, and must be {wanted}.")
    return found


def _text(record: Record, name: str) -> str:
    if name not in record:
        raise ShardingError(f"It has no field {name!r}.")
    if not isinstance(record[name], str):
        raise ShardingError(f"The field {name!r} is {shown(record[name])}, not text.")
    return record[name]


def _side(record: Record, name: str, role: str) -> list[dict[str, Any]]:
    if isinstance(record.get(name), list):
        return _messages(record[name], name)
    return [{"role": role, "content": _text(record, name)}]


def alpaca(record: Record) -> list[dict[str, Any]]:
    history = _parsed(record.get("history") or [], "history", list)
    if not all(isinstance(x, list) and list(map(type, x)) == [str, str] for x in history):
        raise ShardingError("Its history must be a list of [question, answer] pairs.")
    has_input = record.get("input") is not None
    question = [_text(record, "instruction"), _text(record, "input") if has_input else ""]
    pairs = [*history, ["\n\n".join(filter(str.strip, question)), _text(record, "output")]]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _messages(value: Any, name: str) -> list[dict[str, Any]]:
    listed = _parsed(value, f"field {name!r}", list)
    if not listed:
        raise ShardingError(f"Its field {name!r} has no messages.")
    return [_message(item, f"message {i}") for i, item in enumerate(listed, start=1)]


def _message(item: Any, name: str) -> dict[str, Any]:
    message = {k: v for k, v in _parsed(item, name, dict).items() if v is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = SHAREGPT_ROLES.get(speaker, speaker)
        if "value" in message:
            message["content"] = message.pop("value")
        if speaker == "function_call":
            called = _parsed(message.pop("content", None), name, (dict, list))
            calls = called if isinstance(called, list) else [called]
            message["content"] = ""
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if message.get("role") not in ROLES:
        found = f"the unknown role {shown(message['role'])}" if "role" in message else "no role"
        raise ShardingError(f"Its {name} has {found}. Use one of {', '.join(ROLES)}.")
    if "function_call" in message:
        raise ShardingError(f"Its {name} has a function_call. Put that in a list of tool_calls.")
    if calls := _parsed(message.pop("tool_calls", None) or [], f"{name}'s tool_calls", list):
        message["tool_calls"] = [_parsed(call, f"{name}'s tool call", dict) for call in calls]
        if not all(map(tool_name, message["tool_calls"])):
            raise ShardingError(f"Its {name} has a tool call with no function's name.")
    content = message.get("content", "" if calls else None)
    if isinstance(content, list):
        message["content"] = [_text_part(part, name) for part in content]
    elif not isinstance(content, str):
        raise ShardingError(f"Its {name} has the content {shown(content)}, which is not text.")
    return message


def _text_part(part: Any, name: str) -> dict[str, str]:
    found = {"text": part} if isinstance(part, str) else part if isinstance(part, dict) else {}
    if not isinstance(found.get("text"), str) or found.get("type", "text") != "text":
        raise ShardingError(f"Its {name} has the part {shown(part)}. Only text can be trained on.")
    return {"type": "text", "text": found["text"]}


def tool_name(tool: dict[str, Any]) -> str:
    """Of a tool or a call to one, which may or may not be wrapped in `function`."""
    inner = tool.get("function", tool)
    name = inner.get("name") if isinstance(inner, dict) else None
    return name if isinstance(name, str) else ""
