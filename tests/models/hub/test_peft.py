"""Adapters in both directions, against PEFT on small random checkpoints."""

import itertools
import json
import warnings

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jshard
from jshard.models import add_lora, export, grow_vocabulary, load, load_adapter, loss, rules
from tests.data.samples import write_tokenizer
from tests.helpers import random, sharded_run
from tests.models.hub.references import (
    CASES,
    LLAMA,
    read_by_transformers,
    stored,
    written_by_transformers,
)
from tests.models.hub.test_adapters import with_random_adapters
from tests.released.surface import run

pytestmark = pytest.mark.hub

TOKENS = np.random.default_rng(0).integers(0, 100, (4, 12))
BASES = {
    **{case: (case, None) for case in CASES},
    "mistral": ("mistral", {**CASES["mistral"], "num_hidden_layers": 2}),
    "tied": ("llama", {**LLAMA, "tie_word_embeddings": True}),
    "gpt2, tied": ("gpt2", {**CASES["gpt2"], "tie_word_embeddings": True}),
}
GEMMA4 = "gemma4_text, with shared keys and inputs for each layer"


def logits(model):
    import torch

    if isinstance(model, torch.nn.Module):
        return model.eval()(torch.tensor(TOKENS)).logits.detach().numpy()
    return jax.jit(lambda model: model(TOKENS))(model)


def read_by_peft(base, folder, vocabulary=100):
    import peft

    model = read_by_transformers(base)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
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
        ("deepseek_v3", True, "all-linear"),
        ("gpt_oss", True, ["q_proj", "**/experts/*/kernel", "**/router/kernel"]),
        ("mixtral", False, ["**/experts/up/kernel"]),
        ("qwen3_next", False, ["in_proj_qkvz,q_proj", "**/shared/gate/kernel"]),
        (GEMMA4, True, "layers/**/kernel"),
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
        ("qwen2_moe", True, {"target_modules": "all-linear"}),
        (
            "gpt_oss",
            False,
            {
                "target_modules": ["v_proj", "o_proj"],
                "target_parameters": ["mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"],
            },
        ),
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
    written = json.loads((again / "adapter_config.json").read_text())
    assert (written["r"], written["lora_dropout"]) == (4, settings.get("lora_dropout", 0))


@pytest.mark.parametrize("case", ["deepseek_v3", "gpt_oss", "qwen3_5_text"])
def test_all_linear_means_what_it_does_to_peft(tmp_path, case):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    peft.get_peft_model(written_by_transformers(tmp_path / "base", case), config).save_pretrained(
        tmp_path / "theirs"
    )
    export(add_lora(load(tmp_path / "base"), "all-linear"), tmp_path / "ours", adapter=True)
    assert stored(tmp_path / "ours").keys() == stored(tmp_path / "theirs").keys()


def test_an_adapter_with_a_module_for_each_expert_as_transformers_4_had(tmp_path):
    written_by_transformers(tmp_path / "base", "qwen3_moe")
    shapes = {"gate_proj": (32, 16), "up_proj": (32, 16), "down_proj": (16, 32)}
    tensors = {}
    for i, (layer, expert, name) in enumerate(itertools.product((0, 2), range(6), shapes)):
        module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}"
        tensors[f"{module}.lora_A.weight"] = random(2, shapes[name][0], seed=i, scale=0.3)
        tensors[f"{module}.lora_B.weight"] = random(shapes[name][1], 2, seed=i, scale=0.3)
    merged = load_file(export(load(tmp_path / "base"), tmp_path / "merged") / "model.safetensors")
    for name in (x.removesuffix(".lora_A.weight") for x in tensors if "lora_A" in x):
        update = tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
        merged[f"{name.removeprefix('base_model.model.')}.weight"] += 1.5 * update
    save_file(merged, tmp_path / "merged/model.safetensors", {"format": "pt"})
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 3,
        "target_modules": r".*experts\..*_proj",
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    model = load_adapter(load(tmp_path / "base"), tmp_path)
    assert_same(logits(model), logits(read_by_transformers(tmp_path / "merged")))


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
