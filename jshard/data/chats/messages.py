"""A message as any tool writes it, with the keys and the role that templates know."""

import decimal
import json
from collections.abc import Collection
from typing import Any

from jshard.data.chats import chat as chats
from jshard.data.sources import schema
from jshard.data.sources.records import shown
from jshard.data.sources.schema import folded, is_blank, parsed, respelled, spellings
from jshard.utils.errors import ShardingError

_SPEAKERS = ("role", "from", "speaker")
# Whether a message is a target, as OpenAI, axolotl, ms-swift and slime say it.
_WEIGHTS = ("weight", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
_SWITCHES = ("train", "training", "trainable", "loss")
_FINER = ("train_detail", "train_details", "training_detail", "mask", "prefix")
_KEYS = (
    spellings(("content", "name", "tool_calls", "tool_call_id", "function_call", "masked", "eot"))
    | spellings((*_WEIGHTS, *_SWITCHES, *_FINER, *schema.REASONING, *schema.MEDIA))
    | dict.fromkeys(_SPEAKERS, "role")
    | {"value": "content"}
)
_PART_KEYS = spellings(("type", "text", *_WEIGHTS, *_SWITCHES)) | {"content": "text"}
_BOOLS = dict.fromkeys(("true", "1", "1.0"), True) | dict.fromkeys(("false", "0", "0.0"), False)
_CALLS = ("functioncall", "toolcall")
_ROLES = {
    **spellings(chats.ROLES),
    **{folded(name): role for name, role in chats.SHAREGPT_ROLES.items()},
    **dict.fromkeys(("ai", "bot", "toolcall"), "assistant"),
    **dict.fromkeys(("function", "toolresponse"), "tool"),
}


def as_messages(value: Any) -> list[dict[str, Any]] | None:
    """None unless it is a message or a list of them."""
    found = parsed(value)
    listed = list(map(parsed, found)) if isinstance(found, list) else [found]
    return listed if listed and all(map(_has_speaker, listed)) else None


def _has_speaker(item: Any) -> bool:
    """An answer may itself be JSON that has a key such as `role` or `from`."""
    keys = {folded(str(key)): x for key, x in item.items()} if isinstance(item, dict) else {}
    is_known = any(folded(str(keys.get(name))) in _ROLES for name in _SPEAKERS)
    return is_known and not keys.keys().isdisjoint(
        ("content", "value", "text", "toolcalls", *_CALLS)
    )


def as_text(value: Any) -> Any:
    """Spreadsheets and `json.dump` write the answer 4 as a number."""
    if isinstance(value, decimal.Decimal):
        return str(value)
    is_number = isinstance(value, int | float) and value == value  # NaN is pandas' missing value.
    return json.dumps(value) if is_number else value


def as_bool(value: Any) -> bool | None:
    """None unless it is true, false, 1 or 0, or the text of one."""
    return _BOOLS.get(str(value).strip().casefold())


def standard_message(item: Any, number: int, left_out: Collection[str]) -> Any:
    """What is not a message is left for `chats` to refuse."""
    if not isinstance(given := parsed(item), dict):
        return item
    name = f"Message {number}"
    kept = {k: x for k, x in given.items() if x is not None and folded(k) not in left_out}
    if "role" in kept:
        kept.pop("from", None)  # It may name the model that spoke.
    message = respelled(kept, _KEYS)
    if "content" not in message and (key := next((k for k in kept if folded(k) == "text"), None)):
        message["content"] = message.pop(key)
    speaker = folded(str(message.get("role")))
    if speaker in _ROLES:
        message["role"] = _ROLES[speaker]
    if speaker in _CALLS:
        message["function_call"], message["content"] = message.get("content"), ""
    if not is_blank(called := parsed(message.pop("function_call", None))):
        message["tool_calls"] = called if isinstance(called, list) else [called]
    if "content" in message:
        message["content"] = _content(message, name)
    for key in (*_FINER, *schema.MEDIA):
        if message.get(key):
            raise _refusal(name, key, message[key])
    is_answer = message.get("role") == "assistant" and not message.get("tool_calls")
    if is_answer and as_bool(message.get("eot")) is False:
        raise _refusal(name, "eot", False)
    weight = _weight(message, name)
    return message if weight is None else message | {"weight": int(weight)}


def _content(message: dict[str, Any], name: str) -> Any:
    content = message["content"]
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(x, str) or _is_part(x) for x in parts):
        return [_part(x, name) if isinstance(x, dict) else x for x in parts]
    if isinstance(content, dict | list) and message.get("role") in ("tool", "ipython"):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content)


def _is_part(item: Any) -> bool:
    keys = {folded(str(key)) for key in item} if isinstance(item, dict) else set()
    return "type" in keys or keys == {"text"}


def _part(given: dict[str, Any], name: str) -> dict[str, Any]:
    part = respelled({key: x for key, x in given.items() if x is not None}, _PART_KEYS)
    for key in (*_WEIGHTS, *_SWITCHES):
        if key in part and not as_bool(part[key]):
            raise ShardingError(f"{name} has a part with its own {key}. Give one to a message.")
    is_text = folded(str(part.get("type"))) in ("text", "inputtext", "outputtext")
    return part | {"type": "text"} if is_text else part


def _weight(message: dict[str, Any], name: str) -> bool | None:
    """Whether it is a target, if it says."""
    said = {key: as_bool(message[key]) for key in (*_WEIGHTS, *_SWITCHES) if key in message}
    if message.get("role") != "assistant":
        # A weight is the assistant's alone, but a switch asks for this message to be trained on.
        if key := next((key for key in _SWITCHES if said.get(key)), None):
            raise ShardingError(
                f"{name} has {key}: true, and only the assistant's turns can be targets. Leave "
                f"that out with --column {key}="
            )
        return None
    if "masked" in message:  # torchtune's
        said["masked"] = None if (masked := as_bool(message["masked"])) is None else not masked
    for key, value in said.items():
        if value is None:
            raise ShardingError(f"{name} has the {key} {shown(message[key])}. Give 0 or 1.")
    return all(said.values()) if said else None


def _refusal(name: str, key: str, value: Any) -> ShardingError:
    return ShardingError(
        f"{name} has the {key} {shown(value)}, which jshard cannot honour: it trains on whole "
        f"turns of text. To leave that out, give --column {key}="
    )
