"""The tokenizer, templates and end tokens of an export, and of generation."""

import json

import jax
import pytest

import jshard
from jshard.data.chats.template import load_template
from jshard.data.tokens.tokenizer import load_tokenizer
from jshard.models import create, export, generate, load
from jshard.models.generation.prompts import read_prompts
from tests.models.checkpoints import TEMPLATE, write_chat_tokenizer, write_checkpoint

CHAT = [{"role": "user", "content": "hi"}]


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def end_tokens(folder):
    return [read(folder, name)["eos_token_id"] for name in ("config", "generation_config")]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return write_checkpoint(tmp_path / "source", eos_token_id=[0, 3], bos_token_id=3, top_k=7)


def test_what_training_put_after_a_text_joins_the_stop_list(source, tmp_path):
    out = export(load(source), tmp_path / "out", stop=[2])
    assert end_tokens(out) == [[2, 0, 3]] * 2
    assert read(out, "generation_config")["top_k"] == 7
    assert "eos_token" not in read(out, "tokenizer_config")  # It is a word, and stays one.
    with pytest.raises(jshard.ShardingError, match="cannot stop at the token 100"):
        export(load(source), tmp_path / "other", stop=[100])


def test_a_bare_tokenizer_brings_its_neighbours_and_replaces_tokens_that_differ(source, tmp_path):
    folder = write_chat_tokenizer(tmp_path / "tokenizer")
    (folder / "additional_chat_templates").mkdir()
    names = ["chat_template.jinja", "additional_chat_templates/rag.jinja"]
    for name in names:
        (folder / name).write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"eos_token_id": 28, "temperature": 0.5}')
    out = export(load(source), tmp_path / "out", tokenizer=folder / "tokenizer.json")
    assert [(out / name).read_text() for name in names] == [TEMPLATE] * 2
    assert end_tokens(out) == [[0, 28, 27]] * 2  # 0 is "a" in both, and 3 is no longer "ab".
    assert read(out, "generation_config")["temperature"] == 0.5
    assert read(out, "config")["bos_token_id"] == 26


def test_a_given_template_replaces_the_old_and_its_end_of_turn_stops(source, tmp_path):
    write_chat_tokenizer(source, chat_template="old")
    (tmp_path / "new.jinja").write_text(TEMPLATE)
    out = export(load(source), tmp_path / "out", chat_template=tmp_path / "new.jinja")
    assert load_template(load_tokenizer(out)).sources == {"default": TEMPLATE}
    assert read(out, "tokenizer_config")["chat_template"] == TEMPLATE
    assert read(out, "tokenizer_config")["eos_token"] == "<turn>"
    assert end_tokens(out) == [[28, 0, 3, 27]] * 2


@pytest.mark.hub
@pytest.mark.parametrize("preset", ["gpt2-tiny", "llama-tiny", "qwen3-8b"])
def test_transformers_knows_the_tokens_of_a_new_model(tmp_path, preset):
    import transformers

    sizes = {"layers": 1, "width": 16, "mlp_width": 8, "vocabulary": 256}
    model = jax.jit(lambda: create(preset, **sizes))()
    chats = write_chat_tokenizer(tmp_path / "tokenizer", chat_template=TEMPLATE)
    for tokenizer, end in (("bytes", 255), (chats, 27)):
        out = export(model, tmp_path / str(end), tokenizer=tokenizer)
        theirs = transformers.AutoTokenizer.from_pretrained(out)
        assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == end
        assert theirs.eos_token_id == end
        assert theirs("a cab").input_ids == load_tokenizer(tokenizer).encode("a cab")


def test_a_prompt_has_one_start_token(tmp_path):
    tokenizer = load_tokenizer(write_chat_tokenizer(tmp_path, chat_template=TEMPLATE))
    config, template = jshard.models.PRESETS["llama-tiny"], load_template(tokenizer)
    assert read_prompts(["b", "<s>b"], tokenizer, None, config, 1)[0] == [[26, 1]] * 2
    assert read_prompts([CHAT], tokenizer, template, config, 1)[0] == [[26, 20, 7, 8, 28, 0]]


def test_a_chat_is_answered_up_to_the_end_of_turn(source):
    write_chat_tokenizer(write_checkpoint(source), chat_template=TEMPLATE)
    model, prompt = load(source), [26, 20, 7, 8, 28, 0]
    model.lm_head.kernel[...] = model.lm_head.kernel[...].at[:, 26:].set(0)
    [tokens] = generate(model, [prompt], max_tokens=6)
    # The end of turn now takes the place of the last token to appear.
    last = [*dict.fromkeys(tokens)][-1]
    kernel = model.lm_head.kernel[...]
    model.lm_head.kernel[...] = kernel.at[:, 28].set(kernel[:, last]).at[:, last].set(0)
    expected = load_tokenizer(source).decode(tokens[: tokens.index(last)])
    assert generate(model, CHAT, tokenizer=source, max_tokens=6) == expected != ""
    assert generate(model, [CHAT], tokenizer=source, max_tokens=6) == [expected]
