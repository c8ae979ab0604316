"""Adapters in both directions, against PEFT on small random checkpoints."""

import json

import jax
import numpy as np
import optax
import pytest

import jshard
from jshard.models import add_lora, export, grow_vocabulary, load, load_adapter, loss, rules
from tests.data.samples import write_tokenizer
from tests.helpers import sharded_run
from tests.models.hub.test_adapters import with_random_adapters
from tests.models.hub.test_families import (
    CASES,
    LLAMA,
    read_by_transformers,
    written_by_transformers,
)
from tests.released.surface import run

pytestmark = pytest.mark.hub

TOKENS = np.random.default_rng(0).integers(0, 100, (4, 12))
BASES = {
    **CASES,
    "tied": ("llama", {**LLAMA, "tie_word_embeddings": True}),
    "gpt2, tied": ("gpt2", {**CASES["gpt2"][1], "tie_word_embeddings": True}),
}


def logits(model):
    import torch

    if isinstance(model, torch.nn.Module):
        return model.eval()(torch.tensor(TOKENS)).logits.detach().numpy()
    return jax.jit(lambda model: model(TOKENS))(model)


def read_by_peft(base, folder, vocabulary=100):
    import peft

    model = read_by_transformers(base)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder)


def assert_same(one, other):
    np.testing.assert_allclose(one, other, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "scan", "targets"),
    [
        ("qwen3", True, "layers/**/kernel"),
        ("mistral", False, ["layers/1/attn/o/kernel", "**/up/*", "embed/*", "lm_head/*"]),
        ("tied", False, ["embed/*", "**/k/kernel"]),
        ("gpt2", True, ["**/q/kernel", "**/v/kernel", "**/down/kernel", "lm_head/*"]),
        ("gpt2, tied", False, ["**/kernel", "**/embedding"]),
    ],
)
def test_peft_loads_what_jshard_wrote(tmp_path, case, scan, targets):
    before = logits(written_by_transformers(tmp_path / "base", *BASES[case]))
    model = load(tmp_path / "base", scan=scan, mesh=jshard.make_mesh(data=2, model=4))
    model = with_random_adapters(add_lora(model, targets, rank=3, alpha=5))
    out, expected = export(model, tmp_path / "adapter", adapter=True), logits(model)
    assert np.abs(expected - before).max() > 0.05
    assert_same(logits(read_by_peft(tmp_path / "base", out)), expected)
    assert_same(logits(load_adapter(load(tmp_path / "base"), out)), expected)


@pytest.mark.parametrize(
    ("case", "scan", "settings"),
    [
        ("llama", False, {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        (
            "qwen3",
            True,
            {
                "target_modules": ["q_proj", "down_proj", "v_proj"],
                "exclude_modules": ["1.self_attn.v_proj"],
                "rank_pattern": {r"0\.self_attn.q_proj": 2},
                "alpha_pattern": {"^model.layers.1.mlp.down_proj": 3},
            },
        ),
        ("mistral", True, {"layers_to_transform": [1], "layers_pattern": "layers"}),
        ("qwen2", False, {"target_modules": r".*\.0\..*[ko]_proj|lm_head"}),
        ("tied", False, {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
        ("tied", False, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied", True, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
        ("tied", False, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("tied", False, {"modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": 130}),
        ("llama", False, {"vocabulary": 103}),
        ("gpt2, tied", True, {"target_modules": ["c_attn", "c_proj", "wte", "wpe"]}),
    ],
)
def test_jshard_loads_what_peft_wrote(tmp_path, case, scan, settings):
    import peft
    import torch

    base, settings = tmp_path / "base", dict(settings)
    written_by_transformers(base, *BASES[case])
    reference, vocabulary = read_by_transformers(base), settings.pop("vocabulary", 100)
    reference.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **settings)
    reference = peft.get_peft_model(reference, config)
    for parameter in (x for x in reference.parameters() if x.requires_grad):
        torch.nn.init.normal_(parameter, std=0.2)
    reference.save_pretrained(tmp_path / "adapter")

    model = load_adapter(load(base, scan=scan), tmp_path / "adapter")
    assert_same(logits(model), logits(reference))
    assert_same(logits(read_by_transformers(export(model, tmp_path / "merged"))), logits(reference))
    again = export(model, tmp_path / "again", adapter=True)
    assert_same(logits(read_by_peft(base, again, vocabulary)), logits(reference))
    assert json.loads((again / "adapter_config.json").read_text())["r"] == 4


def test_a_grown_model_trains_its_table_beside_lora_and_peft_loads_both(tmp_path):
    written_by_transformers(tmp_path / "base", *BASES["tied"])
    mesh = jshard.make_mesh(data=2, model=4)
    model = add_lora(grow_vocabulary(load(tmp_path / "base", mesh=mesh), 131), train="embed/*")
    plan = jshard.make_plan(model, mesh, rules(model))
    _, state = sharded_run(loss, model, optax.adam(0.02), [{"tokens": TOKENS + 31}] * 2, plan)
    out = export(state.params, tmp_path / "adapter", adapter=True)
    assert_same(logits(read_by_peft(tmp_path / "base", out, 131)), logits(state.params))
    assert_same(logits(load_adapter(load(tmp_path / "base"), out)), logits(state.params))


def test_peft_loads_an_adapter_for_tokens_that_only_tokenizer_json_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written_by_transformers(tmp_path / "base", *BASES["tied"])
    tokenizer = write_tokenizer("grown")
    (tmp_path / "grown/tokenizer_config.json").unlink()
    flags = "--model base --grow-vocabulary --lora-rank 2 --batch 8 --seq 16 --steps 2 --lr 0.1"
    run(f"jshard train {flags} --tokenizer {tokenizer}/tokenizer.json --end-of-text 0 --out run")
    run("jshard export run --adapter --out adapter")
    run("jshard export run --out merged")
    merged = load("merged")
    adapted = read_by_peft(tmp_path / "base", "adapter", merged.config.vocabulary)
    assert_same(logits(adapted), logits(merged))
