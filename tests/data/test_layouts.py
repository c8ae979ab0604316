"""Chats as other tools write them give the tokens of the plain record, or a clear refusal."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

import jshard
from jshard.data import encode_chat, load_template, load_tokenizer, read
from jshard.data.chats import sandbox
from jshard.data.chats.encoding import TARGET, TOKEN
from tests.data.samples import TEMPLATE, chat, json_lines, marked, write, write_tokenizer

USER, ANSWER, OTHER = *chat("Q", "A")["messages"], {"role": "assistant", "content": "B"}
SYSTEM = {"role": "system", "content": "S"}
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}
PLAIN, WITH_SYSTEM, WITH_INPUT = chat("Q", "A"), chat("Q", "A", system="S"), chat("Q\n\nI", "A")
WITH_TOOLS = TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}{{ tools | tojson }}")


@pytest.fixture(autouse=True)
def template():
    return load_template(load_tokenizer(write_tokenizer("model", chat_template=WITH_TOOLS)))


def shown(name, **options):
    """Each chat of a file, with its targets in brackets."""
    (source,) = read(name, "model", seq=2048, **options).sources
    tokens = source.tokens[:]
    text = marked(load_tokenizer("model"), tokens & TOKEN, tokens & TARGET != 0)
    return sorted(text.rstrip("!").split("<s>")[1:])


def as_lines(*records, **options):
    return shown(write("a.jsonl", json_lines(records)), **options)


def as_table(*rows, name="a.csv", **options):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return shown(name, **options)


@pytest.mark.parametrize(
    ("record", "plain"),
    [
        ({"instruction": "Q", "context": "I", "response": "A", "category": "qa"}, WITH_INPUT),
        ({"instruction": "Q", "context": "I", "output": "A"}, WITH_INPUT),
        ({"prompt": "Q", "input": "I", "completion": "A"}, WITH_INPUT),
        ({"id": 7, "system_prompt": "S", "question": "Q", "response": "A"}, WITH_SYSTEM),
        ({"System Prompt": "S", "Query": "Q", "ANSWER": "A"}, WITH_SYSTEM),
        ({"input": "Q", "output": "A"}, PLAIN),
        ({"input": [USER], "output": "A", "reasoning": "on"}, PLAIN),
        ({"prompt": "Q", "completion": "A", "answer": "the reference"}, PLAIN),
        ({"prompt": "### Q ###", "instruction": "Q", "output": "A"}, PLAIN),
        ({"prompt": "Q", "completion": 4}, chat("Q", "4")),
        (chat("Q", 4.5), chat("Q", "4.5")),
        ({"prompt": "Q", "completion": '{"role": "chef"}'}, chat("Q", '{"role": "chef"}')),
        ({"query": "R", "response": "B", "history": [["Q", "A"]]}, chat("Q", "A", "R", "B")),
        ({"query": "R", "response": "B", "history": [USER, ANSWER]}, chat("Q", "A", "R", "B")),
        ({"Messages": [{"Role": "USER", "Content": "Q"}, {"role": " Gpt", "text": "A"}]}, PLAIN),
        ({"dialog": [HUMAN, {"from": "assistant", "content": "A"}]}, PLAIN),
        ({"messages": [USER], "response": "A"}, PLAIN),
        ({"prompt": "Q", **PLAIN, "chosen": [ANSWER], "rejected": [OTHER]}, PLAIN),
        ({**PLAIN, "label": True, "weight": 1.0, "images": []}, PLAIN),
        ({**PLAIN, "label": "sports"}, PLAIN),
    ],
)
def test_a_layout_is_the_plain_chat(record, plain):
    assert as_lines(record) == as_lines(plain)


@pytest.mark.parametrize(
    ("record", "plain"),
    [
        ({"prompt": [USER], "chosen": [ANSWER], "rejected": [OTHER]}, PLAIN),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PLAIN),
        ({"prompt": "Q", "chosen": [ANSWER], "rejected": [OTHER]}, PLAIN),
        ({"prompt": "Q", "chosen": [USER, ANSWER], "rejected": [USER, OTHER]}, PLAIN),
        ({"prompt": [SYSTEM, USER], "chosen": [USER, ANSWER], "rejected": []}, WITH_SYSTEM),
        ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, WITH_SYSTEM),
        ({"instruction": "Q", "input": "I", "chosen": "A", "rejected": "B"}, WITH_INPUT),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT}, PLAIN),
    ],
)
def test_the_chosen_answer_keeps_its_prompt(record, plain):
    assert as_lines(record, field="chosen") == as_lines(plain)
    with pytest.raises(jshard.ShardingError, match=r"line 1: .*preference.*--field chosen"):
        as_lines(record)


@pytest.mark.parametrize("mark", [{"label": False}, {"kto_tag": "False"}, {"weight": 0}])
def test_a_bad_answer_is_not_trained_on(mark, capsys):
    assert as_lines(PLAIN, {"prompt": "Q", "completion": "Bad", **mark}) == as_lines(PLAIN)
    assert "the label false or the weight 0: 1 chat, first at a.jsonl, line 2" in (
        capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "key", [{"loss": False}, {"Training": False}, {"masked": True}, {"loss_scale": 0}]
)
def test_each_tools_way_to_skip_a_turn(key):
    found = as_lines({"messages": [USER, ANSWER | key, USER, OTHER]})
    assert found == as_lines({"messages": [USER, ANSWER | {"weight": 0}, USER, OTHER]})
    assert found[0].count("⟦") == 1


@pytest.mark.parametrize(
    ("record", "message", "hidden"),
    [
        ({**PLAIN, "label": 0}, "label is 0, which may mark", "label"),
        ({**PLAIN, "weight": 0.3}, "weight is 0.3", "weight"),
        ({**PLAIN, "images": ["a.png"]}, "'images', and only text", "images"),
        ({**PLAIN, "context": "I"}, "'context' is not in its chat", "context"),
        ({**PLAIN, "history": [["R", "B"]]}, "a history too", "history"),
        ({"prompt": "Q", "question": "R", "completion": "A"}, "'question' is not in", "question"),
        ({"problem": "Q", "solution": "B", "answer": "A"}, "'answer' and 'solution'", "solution"),
        ({"messages": [USER | {"train": True}, ANSWER]}, "1 has train: true", "train"),
        ({"messages": [USER, ANSWER | {"train_detail": [{}]}]}, "train_detail", "train_detail"),
        ({"messages": [USER, ANSWER | {"loss_scale": 2}]}, "the loss_scale 2", "loss_scale"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_or_left_out(record, message, hidden):
    with pytest.raises(jshard.ShardingError, match=rf"a\.jsonl, line 2: .*{message}"):
        as_lines(PLAIN, record)
    assert as_lines(record, columns={hidden: ""}) == as_lines(PLAIN)


def test_columns_name_what_jshard_cannot_guess():
    record = {"Frage": "Q", "Antwort": "A"}
    with pytest.raises(jshard.ShardingError, match="--column prompt=NAME") as caught:
        as_lines(record)
    assert "--field" not in str(caught.value)
    columns = {"prompt": "frage", "completion": "Antwort"}
    assert as_lines(record, columns=columns) == as_lines(PLAIN)
    assert as_table(record, record.values(), columns=columns) == as_lines(PLAIN)
    with pytest.raises(jshard.ShardingError, match="input=Text names a column that"):
        as_lines(record, columns=columns | {"input": "Text"})
    with pytest.raises(jshard.ShardingError, match="no field called 'Frage'"):
        as_lines(record, columns={"Frage": "prompt"})


@pytest.mark.parametrize(
    ("rows", "plain"),
    [
        ([["System", "instruction", "Input", "output"], "SQIA"], WITH_INPUT | {"system": "S"}),
        ([["Prompt", "Completion"], "QA"], PLAIN),
        ([["Our chats", ""], ["As of May"], [], ["prompt", "completion"], "QA"], PLAIN),
        ([["prompt", "completion"], [json.dumps([USER]), json.dumps([ANSWER])]], PLAIN),
        ([["prompt", "completion", "label"], ["Q", "A", "TRUE"], ["Q", "B", "FALSE"]], PLAIN),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_table_is_its_json_lines(rows, plain, name):
    assert as_table(*rows, name=name) == as_lines(plain)


def test_a_chat_is_not_read_as_text_without_a_word(capsys):
    name = write("a.jsonl", json_lines([{"text": "words", "question": "Q", "answer": "A"}]))
    assert not read(name, "model", seq=2).has_chats
    assert "looks like a chat, but only its field 'text'" in capsys.readouterr().err
    assert shown(name, columns={"text": ""}) == as_lines(PLAIN)
    with pytest.raises(jshard.ShardingError, match="is one message"):
        as_lines([USER, ANSWER])
    with pytest.raises(jshard.ShardingError, match="--column messages=turns"):
        as_lines({"turns": [USER, ANSWER]})


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, argument, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [USER, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": messages, "tools": [tool(name, argument)]}


PORT = {"port": "Brést"}
CALLS = [calling("tide", "port", PORT), calling("sky", "city", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "record",
    [
        calling("tide", "port", json.dumps(PORT)),
        calling("tide", "port", json.dumps(json.dumps(PORT))),
        calling("tide", "port", PORT | {"city": None}),
        CALLS[0] | {"tools": json.dumps([tool("tide", "port")["function"]])},
        {
            "messages": [
                USER,
                {"role": "gpt", "function_call": {"name": "tide", "arguments": PORT}},
            ],
            "functions": [tool("tide", "port")["function"]],
        },
    ],
)
def test_a_call_is_encoded_once_and_its_tool_is_wrapped(record):
    (found,) = as_lines(record)
    assert [found] == as_lines(CALLS[0])
    assert '⟦{"name": "tide", "arguments": {"port": "Brést"}}<|close|>⟧' in found


@pytest.mark.parametrize("arguments", [PORT, json.dumps(PORT)])
def test_a_template_that_joins_strings_gets_one(arguments):
    joined = TEMPLATE.replace(
        "call.function | tojson", "call.function.name + call.function.arguments"
    )
    (found,) = as_lines(calling("tide", "port", arguments), chat_template=write("a.jinja", joined))
    assert '⟦tide{"port": "Brést"}<|close|>⟧' in found


def test_a_null_is_dropped_only_where_a_table_put_it():
    table = pyarrow.Table.from_pylist(CALLS)
    parquet.write_table(table, "a.parquet")
    assert as_lines(*table.to_pylist()) == shown("a.parquet") == as_lines(*CALLS)
    assert '{"port": null}' in as_lines(calling("tide", "port", {"port": None}))[0]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_json_fields_are_decoded_at_any_depth(name):
    """As `datasets` stores them: a text that is itself JSON is not encoded again."""
    parts = [{"type": "text", "text": "R"}]
    stored = [json.dumps('"Q"\n'), "4.50", json.dumps(parts), '{"a":1}']
    roles, text = ["user", "assistant"] * 2, pyarrow.array(stored, pyarrow.json_())
    messages = pyarrow.StructArray.from_arrays([pyarrow.array(roles), text], ["role", "content"])
    tools = pyarrow.array([json.dumps(CALLS[0]["tools"])], pyarrow.json_())
    table = pyarrow.table(
        {"messages": pyarrow.ListArray.from_arrays([0, 4], messages), "tools": tools}
    )
    if name == "a.parquet":
        parquet.write_table(table, name)
    else:
        with pyarrow.ipc.new_stream(name, table.schema) as writer:
            writer.write_table(table)
    assert shown(name) == as_lines(chat('"Q"\n', "4.50", parts, '{"a":1}', tools=CALLS[0]["tools"]))


def test_a_template_may_drop_earlier_reasoning_but_not_the_last(capsys):
    dropping = write("a.jinja", TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    thought = "<think>So A</think>A"
    with pytest.raises(jshard.ShardingError, match=r"line 1: .* drops the <think> reasoning"):
        as_lines(chat("Q", thought), chat_template=dropping)
    assert "think" not in as_lines(chat("Q", thought, "R", "B"), chat_template=dropping)[0]
    assert "leaves a turn's reasoning out of 1 chat" in capsys.readouterr().err
    assert f"⟦{thought}" in as_lines(chat("Q", thought))[0]


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8], "text": "words"},
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]},
        {
            "input_ids": [0, 5, 6, 7, 8],
            "attention_mask": [0, 1, 1, 1, 1],
            "labels": [-100, -100, -100, 7, 8],
        },
    ],
)
def test_ids_train_as_they_are_with_no_template(record):
    batch = read(write("a.jsonl", json_lines([record])), seq=4).batches(1)[0]
    assert batch["tokens"].tolist() == [[5, 6, 7, 8]]
    assert batch["mask"].tolist() == [[False, False, True, True]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "differ from its input_ids at index 0"),
        ({"input_ids": [5, 6], "labels": [5]}, "2 input_ids and 1 labels"),
        ({"input_ids": [5, 10**30]}, "vocabulary has only 256"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "position_ids show that it is"),
    ],
)
def test_ids_that_cannot_be_right_are_refused(record, message):
    with pytest.raises(jshard.ShardingError, match=f"line 1: .*{message}"):
        read(write("a.jsonl", json_lines([record])), seq=4)


def test_a_long_chat_renders_each_message_a_few_times(template, monkeypatch):
    rendered, render = [], sandbox.render

    def counting(request):
        rendered.extend(x.length - x.skipped[1] + x.skipped[0] for x in request["views"])
        return render(request)

    monkeypatch.setattr(sandbox, "render", counting)
    texts = [f"text {i}" for i in range(1000)]
    found = marked(template.tokenizer, *encode_chat(chat(*texts), template))
    assert [x.partition("<")[0] for x in found.split("⟦")[1:]] == texts[1::2]
    assert sum(rendered) < 10 * len(texts)


def test_a_column_that_python_cannot_hold_does_not_stop_the_others():
    seen = pyarrow.array([{"at": 1}], pyarrow.struct({"at": pyarrow.timestamp("ns")}))
    parquet.write_table(pyarrow.table({"prompt": ["Q"], "completion": ["A"], "seen": seen}), "a")
    assert shown("a") == as_lines(PLAIN)
