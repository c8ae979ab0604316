"""A checkpoint with a vision tower trains its text model, and its export keeps the rest."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jshard
from jshard.models import add_lora, export, finetune, load, load_adapter
from tests.models.hub.references import (
    CASES,
    assert_logits_agree,
    randomized,
    read_by_transformers,
    stored,
    written_by_transformers,
)
from tests.models.hub.test_adapters import with_random_adapters

pytestmark = pytest.mark.hub

WHOLE = "AutoModelForImageTextToText"
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
PARTS = {
    "gemma3": ("gemma3_text", {**VISION, "image_size": 32}),
    "gemma4": (
        "gemma4_text, with experts",
        {**VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "mistral3": ("ministral3", {**VISION, "model_type": "pixtral", "image_size": 32}),
    "qwen3_5": ("qwen3_5_text", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION),
}


def written_whole(folder, model_type, vocabulary=100):
    import torch
    import transformers

    torch.manual_seed(0)
    case, vision = copy.deepcopy(PARTS[model_type])
    text = {
        **copy.deepcopy(CASES[case]),
        "model_type": case.partition(",")[0],
        "vocab_size": vocabulary,
    }
    images = {"image_token_index": 1000} if model_type == "mistral3" else {}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, **images
    )
    model = getattr(transformers, WHOLE).from_config(config, attn_implementation="eager")
    randomized(model).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return model


@pytest.mark.parametrize("model_type", PARTS)
def test_its_text_model_loads_and_all_of_it_is_exported(tmp_path, model_type):
    reference = written_whole(tmp_path / "theirs", model_type)
    model = load(tmp_path / "theirs")
    out = export(model, tmp_path / "ours")
    assert stored(out) == stored(tmp_path / "theirs")
    assert (out / "preprocessor_config.json").exists()
    for each in (reference, read_by_transformers(out, WHOLE)):
        assert_logits_agree(model, each)


def test_a_run_changes_only_the_text_model(tmp_path):
    written_whole(tmp_path / "base", "gemma3", 256)
    options = {
        "tokenizer": "bytes",
        "steps": 1,
        "batch": 8,
        "seq": 8,
        "held_out": 0,
        "plot": False,
    }
    finetune(model=str(tmp_path / "base"), out=tmp_path / "run", **options)
    before, after = (
        stored(tmp_path / "base"),
        stored(export(load(tmp_path / "run"), tmp_path / "out")),
    )
    assert before.keys() == after.keys()
    assert {name for name in before if before[name] != after[name]} == {
        x for x in before if "language_model" in x
    }
    read_by_transformers(tmp_path / "out", WHOLE)


def test_adapters_have_the_whole_models_names(tmp_path):
    import peft

    base = tmp_path / "base"
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
    )
    reference = peft.get_peft_model(written_whole(base, "gemma3"), config)
    reference.save_pretrained(tmp_path / "theirs")
    with pytest.warns(jshard.ShardingWarning, match="vision_tower.* outside the text model"):
        assert_logits_agree(load_adapter(load(base), tmp_path / "theirs"), reference)
    model = with_random_adapters(add_lora(load(base), "q_proj", rank=2))
    out = export(model, tmp_path / "ours", adapter=True)
    assert_logits_agree(
        model, peft.PeftModel.from_pretrained(read_by_transformers(base, WHOLE), out)
    )


def test_layers_that_predict_further_tokens_are_carried_and_buffers_stay_wide(tmp_path):
    import torch
    import transformers

    written_by_transformers(tmp_path / "f32", "glm4_moe")
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "f32", dtype=torch.bfloat16)
    half.save_pretrained(base := tmp_path / "base")
    tensors = load_file(base / "model.safetensors") | {
        "model.layers.2.eh_proj.weight": np.ones((2, 2), "f2")
    }
    save_file(tensors, base / "model.safetensors")
    out = export(load(base), tmp_path / "out")
    assert stored(out) == stored(base)
    router = load(base, dtype="bfloat16").layers[1].mlp.router
    np.testing.assert_array_equal(
        router.balancing_bias[...], tensors["model.layers.1.mlp.gate.e_score_correction_bias"]
    )
    assert (
        json.loads(
            (export(load(base, dtype="bfloat16"), tmp_path / "half") / "config.json").read_text()
        )["dtype"]
        == "bfloat16"
    )
