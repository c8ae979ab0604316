"""Every family against transformers, on small random checkpoints that it wrote."""

import json

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jshard
import jshard.models
from jshard.models import registry
from jshard.models.hub import read_config
from tests.helpers import code_blocks, sharded_run

pytestmark = pytest.mark.hub

TOKENS = np.random.default_rng(0).integers(0, 100, (4, 48))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPT2 = {
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "n_inner": 48,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
CASES = {
    "llama": ("llama", {**LLAMA, "rope_parameters": LLAMA3_ROPE, "head_dim": 16}),
    "llama, tied, with biases": (
        "llama",
        {
            **LLAMA,
            "tie_word_embeddings": True,
            "rms_norm_eps": 0.1,
            "attention_bias": True,
            "mlp_bias": True,
            "pad_token_id": int(TOKENS[0, 0]),
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
        },
    ),
    "gpt2": ("gpt2", {**GPT2, "activation_function": "gelu", "tie_word_embeddings": False}),
    "mistral": ("mistral", {**LLAMA, "sliding_window": 7, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {**LLAMA, **WINDOW, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**LLAMA, "head_dim": 16, "attention_bias": True}),
}


def written_by_transformers(folder, family, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=100, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def read_by_transformers(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def run(reference):
    import torch

    return reference(torch.tensor(TOKENS), labels=torch.tensor(TOKENS))


def assert_agrees(folder, reference, mesh):
    """Logits, the loss and the gradients, which are compared as export writes them."""
    expected = run(reference)
    reference.zero_grad()
    expected.loss.backward()

    def evaluate(model):
        return jshard.models.loss(model, {"tokens": TOKENS}).value, model(TOKENS)

    model, plan = jshard.models.shard(jshard.models.load(folder / "theirs"), mesh)
    both = jax.jit(jax.value_and_grad(jshard.apply(evaluate, plan), has_aux=True))
    (loss, logits), gradients = both(model)
    np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-4, rtol=0)
    assert float(loss) == pytest.approx(expected.loss.item(), abs=1e-4)
    out = jshard.models.export(gradients, folder / f"gradients on {mesh.size}")
    found = load_file(out / "model.safetensors")
    assert found.keys() == dict(reference.named_parameters()).keys()
    for name, parameter in reference.named_parameters():
        np.testing.assert_allclose(found[name], parameter.grad, atol=1e-4, rtol=0, err_msg=name)
    return model


def assert_survives_a_round_trip(folder, model, reference):
    exported = read_by_transformers(jshard.models.export(model, folder / "ours", file_bytes=30_000))
    np.testing.assert_array_equal(run(exported).logits.detach(), run(reference).logits.detach())


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_on_one_device_and_on_4x2(tmp_path, case):
    reference = written_by_transformers(tmp_path / "theirs", *CASES[case])
    assert_agrees(tmp_path, reference, jshard.make_mesh())
    model = assert_agrees(tmp_path, reference, jshard.make_mesh(data=4, model=2))
    assert_survives_a_round_trip(tmp_path, model, reference)


def test_the_family_that_the_docs_add(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_policies", dict(registry._policies))
    exec(code_blocks("docs/new-family.md")[0], {})
    settings = {**LLAMA, "head_dim": 12, "pad_token_id": 3}
    reference = written_by_transformers(tmp_path / "theirs", "ernie4_5", settings)
    model = assert_agrees(tmp_path, reference, jshard.make_mesh(data=4, model=2))
    assert_survives_a_round_trip(tmp_path, model, reference)


def test_a_sliding_window_in_generation(tmp_path):
    import torch

    reference = written_by_transformers(tmp_path, *CASES["qwen2"])
    prompt = torch.tensor(TOKENS[:1, :8])
    expected = reference.generate(prompt, do_sample=False, max_new_tokens=20)[:, 8:].tolist()
    assert (
        jshard.models.generate(jshard.models.load(tmp_path), TOKENS[:1, :8], max_tokens=20)
        == expected
    )
    scanned = jshard.models.load(tmp_path, scan=True)
    assert jshard.models.generate(scanned, TOKENS[:1, :8], max_tokens=20) == expected


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_config_that_says_little_means_what_it_does_to_transformers(tmp_path, family):
    import transformers

    sizes = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 2}
    older = {"model_type": family, **sizes, "num_attention_heads": 64}
    older |= {"rope_theta": 7.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(older))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "in full")
    assert read_config(tmp_path) == read_config(tmp_path / "in full")


def test_lora_is_merged_into_what_transformers_loads(tmp_path):
    written_by_transformers(tmp_path / "base", *CASES["qwen3"])
    base = jshard.models.load(tmp_path / "base", scan=True)
    adapted = jshard.models.add_lora(base, ["**/kernel", "embed/*"], rank=2)
    model, plan = jshard.models.shard(adapted, jshard.make_mesh(data=4, model=2))
    batches = [{"tokens": TOKENS}] * 3
    losses, state = sharded_run(jshard.models.loss, model, optax.adam(0.02), batches, plan)
    loss = float(jax.jit(jshard.models.loss)(state.params, batches[0]))
    merged = read_by_transformers(jshard.models.export(state.params, tmp_path / "merged"))
    assert run(merged).loss.item() == pytest.approx(loss, abs=1e-4)
    assert loss < losses[0] - 0.05


def test_a_preset_is_exported_with_a_tokenizer_of_bytes(tmp_path):
    import transformers

    model = jshard.models.create("gpt2-tiny", layers=1, width=16, vocabulary=300, dropout=0.1)
    jshard.models.export(model, tmp_path, tokenizer="bytes")
    logits = run(read_by_transformers(tmp_path)).logits.detach()
    np.testing.assert_allclose(jax.jit(lambda model: model(TOKENS))(model), logits, atol=1e-4)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "a ñ\n日本 ."
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "rope",
    [
        {"factor": 4.0},
        {"factor": 4.0, "beta_fast": 2, "beta_slow": 0.25, "truncate": False},
        {"factor": 4.0, "attention_factor": 0.8},
        {"factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3},
    ],
)
def test_yarn(tmp_path, rope):
    settings = {**LLAMA, "head_dim": 32, "max_position_embeddings": 64}
    reference = written_by_transformers(
        tmp_path / "theirs", "llama", {**settings, "rope_parameters": YARN | rope}
    )
    model = jshard.models.load(tmp_path / "theirs")
    logits = jax.jit(lambda model: model(TOKENS))(model)
    np.testing.assert_allclose(logits, run(reference).logits.detach(), atol=1e-4, rtol=0)
    assert_survives_a_round_trip(tmp_path, model, reference)


@pytest.mark.parametrize("case", ["qwen3", "llama"])
def test_an_extended_context_reaches_the_export(tmp_path, case):
    family, settings = CASES[case]
    written_by_transformers(tmp_path, family, {**settings, "max_position_embeddings": 40})
    model, logits = jshard.models.load(tmp_path), jax.jit(lambda model: model(TOKENS))
    extended = jshard.models.extend_context(model, 160)
    exported = read_by_transformers(jshard.models.export(extended, tmp_path / "out"))
    assert exported.config.max_position_embeddings == 160
    np.testing.assert_allclose(logits(extended), run(exported).logits.detach(), atol=1e-4, rtol=0)
    assert np.abs(logits(extended) - logits(model)).max() > 0.01
    with pytest.raises(jshard.ShardingError, match="40 tokens already"):
        jshard.models.extend_context(model, 40)
