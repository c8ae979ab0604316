"""Every family against transformers, on small random checkpoints that it wrote."""

import json

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.models
from jshard.models import registry
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.recipe import make_recipe, preset_or_checkpoint
from jshard.models.hub import read_config
from tests.helpers import code_blocks, sharded_run
from tests.models.hub.references import (
    CASES,
    LLAMA,
    TOKENS,
    YARN,
    assert_agrees,
    assert_survives_a_round_trip,
    new_in_transformers,
    read_by_transformers,
    run,
    stored,
    written_by_transformers,
)

pytestmark = pytest.mark.hub

PROMPTS = [TOKENS[0, :8].tolist(), TOKENS[1, :2].tolist()]


def greedy(reference, prompt):
    """Without its cache, since Phi-3 passes its original context and must read the text again."""
    import torch

    text = torch.tensor([prompt])
    for _ in range(9):
        text = torch.cat([text, reference(text).logits[:, -1:].argmax(-1)], dim=1)
    return text[0, len(prompt) :].tolist()


def are_drawn_alike(ours, theirs):
    if theirs.min() == theirs.max():
        return (ours == theirs).all()
    if theirs.numel() < 50:
        return ours.std() > 0
    deviation = theirs.std()
    return 0.7 < ours.std() / deviation < 1.3 and abs(ours.mean() - theirs.mean()) < deviation / 2


def test_every_family_has_a_case():
    assert sorted({case.partition(",")[0] for case in CASES}) == registry.known_families()


@pytest.mark.parametrize("case", CASES)
def test_logits_gradients_text_and_the_bits_of_an_export(tmp_path, case):
    reference = written_by_transformers(tmp_path / "hub", case)
    reference.save_pretrained(tmp_path / "theirs", save_original_format=False)
    has_experts = bool(read_config(tmp_path / "hub").routed_layers)
    assert_agrees(tmp_path, reference, jshard.make_mesh(devices=jax.devices()[:1]))
    mesh = jshard.make_mesh(data=-1, expert=1 + has_experts, model=2)
    model = assert_agrees(tmp_path, reference, mesh, scan=True)

    prompts = PROMPTS[:1] if case == "phi3" else PROMPTS  # Its positions follow the longest.
    expected = [greedy(reference, prompt) for prompt in prompts]
    assert jshard.models.generate(model, prompts, max_tokens=9, stop=()) == expected

    assert_survives_a_round_trip(tmp_path, model, reference)
    assert stored(tmp_path / "ours") == stored(tmp_path / "theirs")
    again = jshard.models.export(jshard.models.load(tmp_path / "hub"), tmp_path / "hub again")
    assert stored(again) == stored(tmp_path / "hub")


@pytest.mark.parametrize("case", CASES)
def test_from_scratch_draws_each_array_as_transformers_does(tmp_path, case):
    reference = new_in_transformers(case, CASES[case] | {"initializer_range": 0.3})
    reference.config.save_pretrained(tmp_path / "config")
    flags = JobFlags(str(tmp_path / "config"), from_scratch=True)
    model = jax.jit(make_recipe(flags, "float32", preset_or_checkpoint(flags)).create)()
    found = read_by_transformers(jshard.models.export(model, tmp_path / "ours")).state_dict()
    drawn = reference.state_dict().items()
    assert [name for name, x in drawn if not are_drawn_alike(found[name], x)] == []


def test_the_family_that_the_docs_add(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_policies", dict(registry._policies))
    exec(code_blocks("docs/new-family.md")[0], {})
    settings = {**LLAMA, "head_dim": 12, "pad_token_id": 3}
    reference = written_by_transformers(tmp_path / "theirs", "ernie4_5", settings)
    model = assert_agrees(tmp_path, reference, jshard.make_mesh(data=4, model=2))
    assert_survives_a_round_trip(tmp_path, model, reference)


@pytest.mark.parametrize("family", registry.known_families())
def test_a_config_that_says_little_means_what_it_does_to_transformers(tmp_path, family):
    """And so does one in the hub's older spelling."""
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 64, "rope_theta": 7.0}
    linear = {**sizes, "rope_scaling": {"type": "linear", "factor": 2.0}}
    older = {
        **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], linear),
        "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "olmo3": {"rope_scaling": {**YARN, "factor": 8.0}},
        "glm4_moe": {"head_dim": 128},
        "deepseek_v3": {
            "rope_scaling": {**YARN, "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
        "phi3": {
            "max_position_embeddings": 131_072,
            "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [3] * 48},
        },
    }
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": family, **older.get(family, {})})
    )
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "in full")
    assert read_config(tmp_path) == read_config(tmp_path / "in full")


def test_lora_is_merged_into_what_transformers_loads(tmp_path):
    written_by_transformers(tmp_path / "base", "qwen3")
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


@pytest.mark.parametrize("case", ["qwen3", "llama", "deepseek_v3, with no latent of queries"])
def test_an_extended_context_reaches_the_export(tmp_path, case):
    written_by_transformers(tmp_path, case, {**CASES[case], "max_position_embeddings": 40})
    model, logits = jshard.models.load(tmp_path), jax.jit(lambda model: model(TOKENS))
    extended = jshard.models.extend_context(model, 160)
    exported = read_by_transformers(jshard.models.export(extended, tmp_path / "out"))
    assert exported.config.max_position_embeddings == 160
    np.testing.assert_allclose(logits(extended), run(exported).logits.detach(), atol=1e-4, rtol=0)
    assert np.abs(logits(extended) - logits(model)).max() > 0.01
    with pytest.raises(jshard.ShardingError, match="40 tokens already"):
        jshard.models.extend_context(model, 40)


def test_the_routers_losses_and_loads_leave_out_padding(tmp_path):
    import torch
    from transformers.models.switch_transformers import modeling_switch_transformers as switch

    settings = {**CASES["mixtral"], "num_hidden_layers": 2}
    reference = written_by_transformers(tmp_path, "mixtral", settings)
    tokens, mask = TOKENS[:, :9], np.arange(9) < np.array([[9], [4], [7], [2]])
    batch = {
        "input_ids": tokens,
        "attention_mask": mask * 1,
        "labels": np.where(mask, tokens, -100),
    }
    expected = reference(**jax.tree.map(torch.tensor, batch))
    logits = torch.stack(expected.router_logits)[:, mask.ravel()].detach()
    z = switch.router_z_loss_func(logits).item()
    model = jshard.models.load(tmp_path, scan=True)
    loss = jax.jit(jshard.models.loss)(model, batch, z_loss=0.1)
    assert float(loss) == pytest.approx(expected.loss.item() + 0.1 * z, abs=1e-5)
    assert float(loss.metrics["balancing_loss"]) == pytest.approx(expected.aux_loss.item())
    loads = [np.bincount(layer.topk(2).indices.ravel(), minlength=4) for layer in logits]
    np.testing.assert_array_equal(loss.metrics["expert_load"].value, loads)
