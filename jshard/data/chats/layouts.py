"""The many layouts in which tools write a chat, brought to the few that `chats` reads."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from jshard.data.chats import chat as chats
from jshard.data.chats.chat import Chat
from jshard.data.chats.messages import as_bool, as_messages, as_text, standard_message
from jshard.data.chats.tools import with_standard_tools
from jshard.data.sources import schema
from jshard.data.sources.records import shown
from jshard.data.sources.schema import Record, Schema, is_blank, parsed
from jshard.utils.errors import ShardingError


def is_chat(record: Record, how: Schema) -> bool:
    if (field := how.own_field) is not None:
        is_answer = field in schema.PREFERENCE and any(prompt_fields(record))
        return is_answer or bool(as_messages(record.get(field))) or chats.is_chat(record, field)
    if chats.is_chat(record, None) or _list_name(record):
        return True
    # Beside a text, a question and its answer are as likely to be about it.
    return "text" not in record and _has_sides(record)


def looks_like_chat(record: Record) -> bool:
    return _has_sides(record) or any(map(as_messages, record.values()))


def _has_sides(record: Record) -> bool:
    has_question = any(name in record for name in (*schema.QUESTIONS, "input"))
    has_pair = has_question and any(name in record for name in schema.ANSWERS)
    return has_pair or set(schema.PREFERENCE) <= record.keys()


def chat_in(record: Record, how: Schema) -> Chat:
    """`record` is what `how` made of one. A fault is told without its place."""
    if media := _present(record, schema.MEDIA):
        raise ShardingError(f"It has {media[0]!r}, and only text can be trained on.")
    layout = _layout(record, how.own_field) | _beside(record)
    lists = {key: layout[key] for key in ("messages", "prompt", "completion") if key in layout}
    for key, listed in lists.items():
        if isinstance(listed := parsed(listed), list):
            layout[key] = [standard_message(x, i, how.left_out) for i, x in enumerate(listed, 1)]
    chat = chats.chat_of(layout, "messages" if "messages" in layout else None)
    _require_all_read(record, chat)
    chat = with_standard_tools(chat, is_padded=any(map(_has_null_keys, lists.values())))
    return dataclasses.replace(chat, trained=[]) if is_unwanted(record) else chat


def prompt_in(record: Record, how: Schema) -> tuple[str | list[Any], Chat]:
    """A record's prompt, as a text if it is one, and as a chat that waits for its answer."""
    name = how.own_field or next(iter(prompt_fields(record)), "prompt")
    if is_blank(record.get(name)):
        raise ShardingError(
            f"It has no {name}. For a column of another name, give --column prompt=NAME."
        )
    beside = (*schema.SYSTEMS, *schema.VARIABLES, *schema.MEDIA, *schema.TEMPLATE_INPUTS)
    asked = {x: record[x] for x in beside if x in record} | {"prompt": _prompt(record, name)}
    chat = chat_in(asked | {"completion": "-"}, dataclasses.replace(how, field=None))
    chat = Chat(chat.messages[:-1], [], chat.variables)
    return chat.messages if as_messages(record[name]) else _text(record, name), chat


def is_unwanted(record: Record) -> bool:
    """Whether it is marked as a bad answer, or has no weight."""
    for name in _present(record, schema.WEIGHTS):
        if (weight := as_bool(record[name])) is None:
            raise ShardingError(
                f"Its {name} is {shown(record[name])}. Give 0 or 1, {_or_leave_out(name)}"
            )
        if not weight:
            return True
    for name in _present(record, schema.VERDICTS):
        text = str(record[name]).strip().casefold()
        if text in ("0", "0.0", "-1"):
            raise ShardingError(
                f"Its {name} is {text}, which may mark a bad answer or be a class. Write false for "
                f"a bad one, {_or_leave_out(name)}"
            )
        if text == "false":
            return True
    return False


def _layout(record: Record, field: str | None) -> Record:
    if field is not None:
        return _with_field(record, field)
    answers = _answers(record)
    if name := _list_name(record):
        is_open = not _ends_with_answer(record[name])
        if is_open and answers:
            return {"prompt": parsed(record[name]), "completion": _answer(record, answers[0])}
        if not (is_open and _present(record, schema.PREFERENCE)):
            return {"messages": record[name]}
    if not answers and set(schema.PREFERENCE) <= record.keys():
        raise ShardingError(
            "It is a preference record. Give --objective dpo or, to train on the better answers "
            "alone, --field chosen."
        )
    if not answers or not (question := _question(record)):
        return _incomplete(record)
    answer = _answer(record, answers[0])
    if as_messages(record[question]) or isinstance(answer, list):
        return {"prompt": _prompt(record, question), "completion": answer}
    asked = {"instruction": _text(record, question), "input": _context(record, question)}
    return {**asked, "output": answer, "history": _history(record)}


def _incomplete(record: Record) -> Record:
    """What `chats` needs to say which half is lacking."""
    for names in (schema.QUESTIONS, schema.ANSWERS):
        for name in names[2:]:
            if name in record and (record[name] is None or not _has_sides(record)):
                lacking = "is null" if record[name] is None else "has no other half"
                raise ShardingError(f"The field {name!r} {lacking}: a chat asks and answers.")
    return {name: as_text(record[name]) for pair in schema.PAIRS for name in pair if name in record}


def _with_field(record: Record, field: str) -> Record:
    """A preference record has its prompt apart, or repeats it in both answers."""
    own, prompts = as_messages(record.get(field)), [x for x in prompt_fields(record) if x != field]
    if not prompts or field in schema.LISTS or (not own and field not in schema.PREFERENCE):
        return {"messages": own or record.get(field)}
    prompt = _prompt(record, prompts[0])
    if not own:
        return {"prompt": prompt, "completion": _text(record, field)}
    said, last = list(map(_said, own)), _said(prompt[-1])
    if not as_messages(record[prompts[0]]) and any(role == "user" for role, _ in said):
        return {"messages": own}
    return {"prompt": prompt, "completion": own[said.index(last) + 1 :] if last in said else own}


def prompt_fields(record: Record) -> list[str]:
    """The fields that a separate answer may follow, the fullest first."""
    lists = [x for x in _lists(record) if not _ends_with_answer(record[x])]
    return [*lists, *filter(None, [_question(record)])]


def _lists(record: Record) -> list[str]:
    found = [name for name in chats.LISTS if record.get(name) not in (None, "")]
    others = (name for name in schema.LISTS if name not in chats.LISTS)
    return [*found, *(name for name in others if as_messages(record.get(name)))]


def _list_name(record: Record) -> str | None:
    return next(iter(_lists(record)), None)


def _question(record: Record) -> str | None:
    paired = [name for name, answer in schema.PAIRS if record.get(answer) is not None]
    names = [*paired, *schema.QUESTIONS, "input"]
    given = _present(record, names) or [name for name in names if record.get(name) is not None]
    return given[0] if given else None


def _answers(record: Record) -> list[str]:
    """Beside a `completion` or an `output`, any other is a reference to grade it by."""
    given = _present(record, schema.ANSWERS)
    first = [name for name in given if name in schema.ANSWERS[:2]] or given
    if any(record[name] != record[first[0]] for name in first):
        raise ShardingError(
            f"It has the answers {' and '.join(map(repr, first))}. Choose one, as in --column "
            f"completion={first[-1]}."
        )
    return first or [name for name in schema.ANSWERS if record.get(name) == ""]


def _answer(record: Record, name: str) -> str | list[Any]:
    if messages := as_messages(record[name]):
        return messages
    text = _text(record, name)
    if reasoning := [x for x in _reasoning(record) if record[x].strip() not in text]:
        return [{"role": "assistant", "content": text, "reasoning_content": record[reasoning[0]]}]
    return text


def _reasoning(record: Record) -> list[str]:
    """Some datasets only say in such a column whether the answer has any."""
    texts = [name for name in _present(record, schema.REASONING) if isinstance(record[name], str)]
    return [x for x in texts if record[x].casefold() not in ("on", "off", "true", "false")]


def _prompt(record: Record, name: str) -> list[Any]:
    if messages := as_messages(record[name]):
        return [*(as_messages(record.get("history")) or []), *messages]
    asked = "\n\n".join(filter(str.strip, [_text(record, name), _context(record, name)]))
    return chats.alpaca({"instruction": asked, "output": "", "history": _history(record)})[:-1]


def _context(record: Record, question: str) -> str:
    texts = [_text(record, name) for name in _present(record, schema.CONTEXTS) if name != question]
    # Alpaca's input follows its instruction even if that quotes it.
    asked = "" if question == "instruction" else _text(record, question)
    return "\n\n".join(text for text in dict.fromkeys(texts) if text.strip() not in asked)


def _history(record: Record) -> Any:
    if messages := as_messages(record.get("history")):
        roles, texts = zip(*map(_said, messages), strict=True)
        if roles == ("user", "assistant") * (len(roles) // 2):
            return [list(texts[i : i + 2]) for i in range(0, len(texts), 2)]
    return record.get("history")


def _beside(record: Record) -> Record:
    systems = _present(record, schema.SYSTEMS)
    if any(record[name] != record[systems[0]] for name in systems):
        raise ShardingError(f"It has both {' and '.join(map(repr, systems))}. Keep one.")
    variables = parsed(record.get("chat_template_kwargs")) or {}
    if isinstance(variables, dict):
        own = {name: record[name] for name in _present(record, schema.VARIABLES)}
        if "enable_thinking" in own:
            own["enable_thinking"] = as_bool(own["enable_thinking"])
        variables = own | variables
    return {
        "system": as_text(record[systems[0]]) if systems else None,
        "tools": record.get("tools") or record.get("functions"),
        "documents": record.get("documents"),
        "chat_template_kwargs": variables,
    }


def _require_all_read(record: Record, chat: Chat) -> None:
    """A field that belongs in the chat must not vanish. It may repeat what the chat has."""
    has_list = bool(_list_name(record))
    names = [*schema.CONTEXTS, *_reasoning(record), *([] if has_list else schema.QUESTIONS)]
    texts = {x: record[x] for x in _present(record, names) if isinstance(record[x], str)}
    texts = {name: text.strip() for name, text in texts.items() if not as_messages(text)}
    said = [text.strip() for message in chat.messages for text in _texts(message)]
    for name, text in texts.items():
        # A question may be kept a second time, inside the prompt that was made of it.
        is_wrapped = name in schema.QUESTIONS and str(record[_question(record) or name]) in text
        if not is_wrapped and not any(text in own for own in said):
            raise ShardingError(
                f"Its field {name!r} is not in its chat. Put it there, name it with --column "
                f"input={name} if it follows the question, {_or_leave_out(name)}"
            )
    if has_list and not is_blank(parsed(record.get("history"))):
        raise ShardingError(f"It has a history too. Join the two, {_or_leave_out('history')}")


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        inside = value.values() if isinstance(value, dict) else value
        return [text for item in inside for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _has_null_keys(listed: Any) -> bool:
    """`Dataset.to_json` gives each message every key that any of them has."""
    messages = as_messages(listed) or []
    return any(None in x.values() and _said(x)[0] != "assistant" for x in messages)


def _said(message: Any) -> tuple[Any, Any]:
    with contextlib.suppress(ShardingError):  # Such a fault is told when the message is read.
        if isinstance(found := standard_message(message, 1, ()), dict):
            return found.get("role"), found.get("content")
    return None, json.dumps(message, default=str)


def _ends_with_answer(listed: Any) -> bool:
    messages = as_messages(listed)
    return not messages or _said(messages[-1])[0] in ("assistant", None)


def _text(record: Record, name: str) -> str:
    if not isinstance(text := as_text(record.get(name)), str):
        raise ShardingError(f"The field {name!r} is {shown(text)}, not text.")
    return text


def _present(record: Record, names: Sequence[str]) -> list[str]:
    return [name for name in names if not is_blank(record.get(name))]


def _or_leave_out(name: str) -> str:
    return f"or leave it out with --column {name}="
