"""Where a template comes from, what it may do, and turns that it later rewrites."""

import datetime
import json

import pytest

import jshard
from jshard.data import ChatTemplate, encode_chat, load_template, load_tokenizer, read
from tests.data.samples import END_OF_TEXT, TEMPLATE, chat, json_lines, marked, write
from tests.data.samples import write_tokenizer as write_model

THOUGHTS = chat("Q", "<think>x</think>A", "R", "<think>y</think>B")


@pytest.fixture
def tokenizer():
    return load_tokenizer(write_model("model"))


def each(user, assistant, prompt=""):
    """A template from what it writes for each role, in which `c` is the content."""
    return (
        "{% for m in messages %}{% set c = m.content %}{% if m.role == 'user' %}"
        f"{user}{{% elif m.role == 'assistant' %}}{assistant}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


DROPPED = "{{ c if loop.last else c.split('</think>')[-1] }}"
STYLES = {
    "no generation prompt": (
        each("[{{ c }}]", " {{ c }}</s>"),
        "[Q]⟦ <think>x</think>A</s>⟧[R]⟦ <think>y</think>B</s>⟧",
    ),
    "marked": (
        each("{{ c }}", "Bot:{% generation %}{{ c }}</s>{% endgeneration %} ", "Bot:"),
        "QBot:⟦<think>x</think>A</s>⟧ RBot:⟦<think>y</think>B</s>⟧ ",
    ),
    "drops earlier reasoning": (
        each("U:{{ c }}</s>", f"Bot:{DROPPED}</s>", "Bot:"),
        "U:Q</s>Bot:⟦A</s>⟧U:R</s>Bot:⟦<think>y</think>B</s>⟧",
    ),
    "opens the reasoning": (
        each("U:{{ c }}</s>", f"Bot:{DROPPED}</s>", "Bot:<think>"),
        "U:Q</s>Bot:⟦A</s>⟧U:R</s>Bot:<think>⟦y</think>B</s>⟧",
    ),
    "closes the reasoning": (
        each("{{ c }}", "Bot:{{ '' if 'think' in c else '</think>' }}{{ c }}</s>", "Bot:</think>"),
        "QBot:⟦<think>x</think>A</s>⟧RBot:⟦<think>y</think>B</s>⟧",
    ),
    "ends the last turn otherwise": (
        each("U:{{ c }}", f"Bot:{DROPPED}{{{{ '</s>' if loop.last else '<|close|>' }}}}", "Bot:"),
        "U:QBot:⟦A<|close|>⟧U:RBot:⟦<think>y</think>B</s>⟧",
    ),
    "rewrites the user": (
        each("{{ 'NOW ' * (loop.revindex < 3) }}{{ c }}", "Bot:{{ c[-1] }}{{ c }}</s>", "Bot:"),
        "QBot:⟦A<think>x</think>A</s>⟧NOW RBot:⟦B<think>y</think>B</s>⟧",
    ),
    "counts the messages": (
        "{{ messages | length }}" + each("U:{{ c | upper }}", "Bot:{{ c }}</s>", "Bot:"),
        "4U:QBot:⟦<think>x</think>A</s>⟧U:RBot:⟦<think>y</think>B</s>⟧",
    ),
    "no special token": (
        each("Human: {{ c }}|", "Bot: {{ c }}|", "Bot:"),
        "Human: Q|Bot:⟦ <think>x</think>A|⟧Human: R|Bot:⟦ <think>y</think>B|⟧",
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_turns_are_found_in_any_style_of_template(style, tokenizer):
    source, expected = STYLES[style]
    template = load_template(tokenizer, write("a.jinja", source))
    assert marked(tokenizer, *encode_chat(THOUGHTS, template)) == expected


def test_a_turn_never_runs_on_into_the_users_words(tokenizer):
    source, _ = STYLES["ends the last turn otherwise"]
    record = chat("Q", "", "R", "B")
    record["messages"][-1]["weight"] = 0
    found = encode_chat(record, load_template(tokenizer, write("a.jinja", source)))
    assert marked(tokenizer, *found) == "U:QBot:⟦<|close|>⟧U:RBot:B</s>"


def test_plain_joins_the_messages_for_a_base_model():
    tokenizer = load_tokenizer(write_model("base", adds_start=True, chat_template=None))
    template = load_template(tokenizer, "plain")
    found = encode_chat({"prompt": "1 + 1 =", "completion": " 2"}, template)
    assert (marked(tokenizer, *found), template.end_of_turn) == ("<s>1 + 1 =⟦ 2</s>⟧", END_OF_TEXT)


def test_a_template_is_found_wherever_checkpoints_keep_one(tokenizer):
    listed = [{"name": name, "template": name} for name in ("tool_use", "default")]
    template = load_template(tokenizer, write_model("listed", chat_template=listed))
    assert (template.render([]), template.render([], tools=[{}])) == ("default", "tool_use")
    write("listed/chat_template.jinja", "\ufeffits\r\nown\r\n")
    assert load_template(tokenizer, "listed").render([]) == "its\nown"


def test_a_new_template_or_date_is_not_served_from_the_cache(tokenizer):
    name = write("a.jsonl", json_lines([chat("Q", "A")]))
    dated = {"default": "{{ strftime_now('%d') }}" + TEMPLATE}
    days = [ChatTemplate("dated", dated, tokenizer, datetime.date(2025, 1, x)) for x in (1, 2)]
    digests = {read(name, tokenizer, seq=64, chat_template=x).digest for x in (None, *days)}
    assert len(digests) == 3


def test_what_a_template_leaves_out_is_told_each_time(tokenizer, capsys):
    record = chat("Q", "A", system="S", tools=[{"name": "weather"}])
    record["messages"][1] |= {"reasoning_content": "Hmm"}
    record["messages"] += chat("R", "B")["messages"]
    name = write("a.jsonl", json_lines([chat("Q", "A"), record, record]))
    template = write("a.jinja", each("{{ c }}", "Bot:{{ c }}</s>", "Bot:"))
    for _ in range(2):
        read(name, tokenizer, seq=64, chat_template=template)
        told = capsys.readouterr().err
        for what in ("the role system", "the list of tools", "reasoning"):
            assert f"{what} out of 2 chats, first at a.jsonl, line 2" in told
        assert "an answer" not in told


@pytest.mark.parametrize(
    ("key", "value", "lost"),
    [("tool_calls", [{"name": "weather"}], "tool call"), ("reasoning_content", "Hmm", "reasoning")],
)
def test_a_template_that_drops_a_target_is_refused(tokenizer, key, value, lost):
    record = chat("Q", "A")
    record["messages"][1][key] = value
    name = write("a.jsonl", json_lines([chat("Q", "A"), record]))
    template = write("a.jinja", each("{{ c }}", "Bot:{{ c.split('</think>')[-1] }}</s>", "Bot:"))
    with pytest.raises(jshard.ShardingError, match=f"line 2: .* drops the {lost}"):
        read(name, tokenizer, seq=64, chat_template=template)
    without = read(name, tokenizer, seq=64, chat_template=template, columns={key: ""})
    assert without.counts["chats"] == 2


def test_a_missing_template_is_refused_at_the_first_chat():
    name = write("a.jsonl", "\n" + json_lines([chat("Q", "A")]))
    with pytest.raises(jshard.ShardingError, match=r"line 2 is a chat\. base has no chat template"):
        read(name, write_model("base", chat_template=None), seq=64)


def read_with(fault, tokenizer):
    """The template does this at the second chat."""
    source = f"{{% if messages[0].content == 'fault' %}}{fault}{{% endif %}}{TEMPLATE}"
    name = write("a.jsonl", json_lines([chat("Q", "A"), chat("fault", "A")]))
    return read(name, tokenizer, seq=64, chat_template=write("a.jinja", source))


LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{% include 'a.jsonl' %}", "no loader"),
        ("{{ cycler.__init__.__globals__.os.environ }}", "unsafe"),
        ("{{ raise_exception.__globals__['sys'] }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses past the limit"),
        ("{{ messages[0].content * 10**10 }}", "limit of 1,024 MiB"),
        (LOOPS.replace("BODY", "words " * 99), "limit of 8,388,608 characters"),
        pytest.param(LOOPS.replace("BODY", ""), "limit of 5 seconds", marks=pytest.mark.slow),
    ],
    ids=lambda x: x[:30],
)
def test_a_template_that_fails_escapes_or_runs_away_is_stopped(fault, message, tokenizer):
    with pytest.raises(jshard.ShardingError, match=rf"a\.jsonl, line 2: .* a\.jinja .*{message}"):
        read_with(fault, tokenizer)
    assert read_with("", tokenizer).counts["chats"] == 2


def test_a_template_that_does_not_parse_is_refused_with_its_own_line(tokenizer):
    with pytest.raises(jshard.ShardingError, match="line 2 of the template"):
        read_with("\n{% nonsense %}", tokenizer)


def test_a_config_whose_template_is_no_text_is_refused(tokenizer):
    with pytest.raises(jshard.ShardingError, match="chat_template must be text"):
        load_template(tokenizer, write("a.json", json.dumps({"chat_template": 5})))
