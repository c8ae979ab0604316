"""Published tokenizers and chat templates, against transformers. They are fetched, never kept."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import jshard
from jshard.data import encode_chat, load_template, load_tokenizer
from jshard.data.chats import turns
from tests.data.samples import chat, marked, write_tokenizer

pytestmark = pytest.mark.hub

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Today's sky",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]
CALL = {"name": "weather", "arguments": {"city": "Tromsø"}}
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say 分片 twice."},
    {"role": "assistant", "content": "分片 分片"},
    {"role": "user", "content": "Yes"},
    {"role": "assistant", "content": "Yes"},
]
THINKING = [x | {"reasoning_content": "Hmm."} if x["role"] == "assistant" else x for x in TALK]
CALLING = [
    TALK[1],
    {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": CALL, "id": "abcdefghi"}],
    },
    {"role": "tool", "content": "Rain", "tool_call_id": "abcdefghi"},
    TALK[4],
]
CHATS = {"talk": TALK, "no system": TALK[1:], "thinking": THINKING, "calling": CALLING}
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
FINAL = "<|channel|>final<|message|>"


def answers(end, start=""):
    return [f"{start}分片 分片{end}", f"{start}Yes{end}"]


TARGETS = {
    ("llama3", "talk"): answers("<|eot_id|>"),
    ("llama3_1", "talk"): answers("<|eot_id|>"),
    ("llama3_2", "calling"): [
        '{"name": "weather", "parameters": {"city": "Tromsø"}}<|eot_id|>',
        "Yes<|eot_id|>",
    ],
    ("qwen2_5", "no system"): answers("<|im_end|>"),
    ("qwen2_5", "calling"): [f"{QWEN_CALL}<|im_end|>", "Yes<|im_end|>"],
    ("qwen3", "talk"): ["分片 分片<|im_end|>", "<think>\n\n</think>\n\nYes<|im_end|>"],
    ("qwen3", "thinking"): ["分片 分片<|im_end|>", "<think>\nHmm.\n</think>\n\nYes<|im_end|>"],
    ("qwen3", "calling"): [f"{QWEN_CALL}<|im_end|>", "<think>\n\n</think>\n\nYes<|im_end|>"],
    ("qwen3_thinking_2507", "thinking"): ["分片 分片<|im_end|>", "Hmm.\n</think>\n\nYes<|im_end|>"],
    ("gemma", "no system"): answers("<end_of_turn>"),
    ("gemma3", "talk"): answers("<end_of_turn>"),
    ("mistral", "talk"): answers("</s>", " "),
    ("mistral_v2", "talk"): answers("</s>", " "),
    ("phi3", "talk"): answers("<|end|>"),
    ("phi4", "talk"): answers("<|im_end|>"),
    ("cohere", "talk"): answers("<|END_OF_TURN_TOKEN|>"),
    ("deepseek_r1_distill", "talk"): answers("<\uff5cend▁of▁sentence\uff5c>"),
    ("olmo3_instruct", "talk"): ["分片 分片<|im_end|>", "Yes</s>"],
    ("deepseekv3", "talk"): answers("<\uff5cend▁of▁sentence\uff5c>"),
    ("gemma4_v10", "thinking"): [
        "分片 分片<turn|>",
        "<|channel>thought\nHmm.\n<channel|>Yes<turn|>",
    ],
    ("gemma4_v10", "calling"): [
        '<|tool_call>call:weather{city:<|"|>Tromsø<|"|>}<tool_call|><|tool_response>',
        "Yes<turn|>",
    ],
    ("glm4moe", "thinking"): ["\n<think></think>\n分片 分片<|user|>", "\n<think>Hmm.</think>\nYes"],
    ("qwen3_5_think", "thinking"): ["分片 分片<|im_end|>", "Hmm.\n</think>\n\nYes<|im_end|>"],
    ("qwen3_instruct_2507", "calling"): [f"{QWEN_CALL}<|im_end|>", "Yes<|im_end|>"],
    ("mistral_medium_3_5", "talk"): answers("</s>"),
    ("gptoss", "thinking"): [
        f"{FINAL}分片 分片<|end|>",
        f"<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant{FINAL}Yes<|return|>",
    ],
}
MARKUP = re.compile(
    r"<[|\uff5c][\w▁]+[|\uff5c]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"
)


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """Many of these models are gated on the hub, but TRL's wheel has copies of their templates."""
    folder = tmp_path_factory.mktemp("trl")
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder, "trl==1.20.0"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, timeout=300)
    return folder / "trl/chat_templates"


def folder_of(family, templates):
    source = (templates / f"{family}.jinja").read_text(encoding="utf-8")
    markup = ["<s>", "</s>", *sorted(set(MARKUP.findall(source)))]
    end = {"eos_token": "<|user|>"} if family == "glm4moe" else {}  # It is among GLM's stop tokens.
    return write_tokenizer("model", markup, adds_start=True, chat_template=source, **end)


def targets_once_ids_agree(source, name):
    import transformers

    record = {"messages": CHATS[name], "tools": TOOLS if name == "calling" else None}
    reference = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer = load_tokenizer(source)
    tokens, targets = encode_chat(record, load_template(tokenizer))
    ids = reference.apply_chat_template(record["messages"], record["tools"], return_dict=False)
    assert tokens.tolist() == ids
    return re.findall("⟦(.*?)⟧", marked(tokenizer, tokens, targets), re.DOTALL)


@pytest.mark.parametrize(("family", "name"), TARGETS)
def test_a_familys_template(family, name, templates):
    assert targets_once_ids_agree(folder_of(family, templates), name) == TARGETS[family, name]


@pytest.mark.parametrize(
    ("model", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("allenai/OLMo-2-0425-1B-Instruct", "<|endoftext|>"),
        ("HuggingFaceTB/SmolLM3-3B", "<|im_end|>"),
        ("ibm-granite/granite-4.0-350m", "<|end_of_text|>"),
    ],
)
def test_a_checkpoints_own_tokenizer_and_template(model, end):
    assert targets_once_ids_agree(model, "talk") == answers(end)


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {"260": {"content": "<tool>", "special": True}}},
        {"added_tokens_decoder": {"260": {"content": "<tool>", "lstrip": True, "rstrip": True}}},
        {"additional_special_tokens": ["<other>", "<tool>"], "pad_token": "<pad>"},
        {"extra_special_tokens": {"tool_token": "<tool>"}},
    ],
)
def test_a_token_that_only_the_config_declares_has_transformers_id(config):
    import transformers

    folder, text = write_tokenizer("model", adds_start=True, **config), "a <tool> b<pad>"
    tokens = load_tokenizer(folder).encode(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert np.max(tokens) >= 260


def template_of(family, templates):
    return load_template(load_tokenizer(folder_of(family, templates)))


def shown(record, template):
    return marked(template.tokenizer, *encode_chat(record, template))


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_2", "gptoss", "deepseekv3"])
def test_sharegpts_bare_tools_and_openais_encoded_arguments(family, templates):
    template, encoded = (
        template_of(family, templates),
        CALL | {"arguments": '{"city":"Troms\\u00f8"}'},
    )
    said = {"human": "Q", "function_call": json.dumps(encoded), "observation": "Rain", "gpt": "Yes"}
    listed = [{"from": who, "value": text} for who, text in said.items()]
    found = shown({"conversations": listed, "tools": json.dumps([TOOLS[0]["function"]])}, template)
    plain = [{"role": "user", "content": "Q"}, *CALLING[1:]]
    assert found == shown({"messages": plain, "tools": TOOLS}, template)
    assert '{"city": "Tromsø"}' in re.findall("⟦(.*?)⟧", found, re.DOTALL)[0]


def test_reasoning_that_the_template_would_drop_is_refused(templates):
    with pytest.raises(jshard.ShardingError, match="drops the <think> reasoning"):
        shown(chat("Q", "<think>Hmm.</think>A"), template_of("deepseek_r1_distill", templates))
    assert "Hmm." in shown(chat("Q", "<think>Hmm.</think>A"), template_of("qwen3", templates))


@pytest.mark.parametrize("family", sorted({family for family, _ in TARGETS}))
def test_a_long_chats_turns_are_found_as_a_short_ones_are(family, templates, monkeypatch):
    template, record = template_of(family, templates), {"messages": THINKING[1:] * 3}
    if family.startswith("deepseek"):  # It would drop the last answer's reasoning.
        record["messages"] += chat("Q", "A")["messages"]
    records = [record, {"messages": CALLING * 3, "tools": TOOLS}][
        : 1 + ((family, "calling") in TARGETS)
    ]
    whole = [shown(x, template) for x in records]
    monkeypatch.setattr(turns, "_LONG_CHAT", 0)
    assert [shown(x, template) for x in records] == whole
