import json

import pytest

from jshard.scripts.commands import generate
from tests.data.samples import json_lines, write
from tests.helpers import python
from tests.models.checkpoints import TENSORS, write_checkpoint
from tests.released import surface


def run(*args):
    return python("-m", "jshard", "generate", *args)


@pytest.fixture
def folder(tmp_path):
    """A model that can only say the four tokens that its tokenizer knows."""
    head = TENSORS["lm_head.weight"].copy()
    head[2:4], head[4:] = -head[:2], 0
    return write_checkpoint(tmp_path, {**TENSORS, "lm_head.weight": head})


@pytest.mark.slow
def test_a_folder_streams_the_text_that_a_batch_gives_in_two_processes(folder):
    common = ("--model", folder, "--max-tokens", 9, "--prompt", "ab c")
    streamed = run(*common)
    sharded = run(
        *common, "--prompt", "b", "--processes", 2, "--cpu-devices", 2, "--tp", "manual", "--json"
    )
    assert "model=4" in sharded.stderr
    result = json.loads(sharded.stdout)
    assert streamed.stdout == result["text"] + "\n"
    assert [len(text.split()) for text in result["texts"]] == [9, 9]


def test_the_models_end_of_text_stops_it(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 1, 2, 3]}')
    assert json.loads(run("--model", folder, "--prompt", "c", "--json").stdout)["text"] == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--prompt", ""], "The prompt is empty"),
        (["--prompt", "a", "--stop", ""], "--stop is empty"),
        (["--prompt", "a", "--model", "llama3-70b", "--layers", 800], "this machine's memory"),
    ],
)
def test_a_mistake_exits_with_2_and_a_message(args, message):
    result = run(*args)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_models_text_cannot_steer_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    generate._show("é\n\t\x1b[2J")
    assert capsys.readouterr().out == "é\n\t\\x1b[2J"


def test_a_file_of_prompts_gives_json_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        "a.jinja",
        "{{ tools[0].name if tools }}{{ mood }}{% for m in messages %}{{ m.content }}{% endfor %}",
    )
    write("tools.json", '[{"name": "T"}]')
    write(
        "a.jsonl", json_lines([{"prompt": "a"}, {"messages": [{"role": "user", "content": "b"}]}])
    )
    write("a.txt", "\ufeffT1a\r\n\r\nT1b")
    common = "jshard generate --layers 1 --samples 2 --temperature 1 --max-tokens 3"
    chats = "--chat-template a.jinja --tools tools.json --template-argument mood=1"
    assert not surface.run(f"{common} --prompts a.jsonl {chats} --out out.jsonl")
    found, plain = (
        list(map(json.loads, text.splitlines()))
        for text in ((tmp_path / "out.jsonl").read_text(), surface.run(f"{common} --prompts a.txt"))
    )
    assert [(x["index"], x["sample"]) for x in found] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [x["prompt"] for x in plain[::2]] == ["T1a", "T1b"]
    assert [x["log_probs"] for x in found] == [x["log_probs"] for x in plain]
    assert {(len(x["tokens"]), x["finish"]) for x in found} == {(3, "length")}
    with pytest.raises(AssertionError, match="ended with 2"):
        surface.run(f"{common} --prompts a.txt --out out.jsonl")
