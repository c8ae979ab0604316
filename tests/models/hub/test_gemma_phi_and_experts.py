"""Mixtral, Qwen3-MoE, Gemma 3 and Phi-3 against transformers, on checkpoints that it wrote."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jshard
import jshard.models
from jshard.models.hub import read_config
from tests.models.hub.test_families import (
    LLAMA,
    TOKENS,
    assert_agrees,
    read_by_transformers,
    run,
    written_by_transformers,
)

pytestmark = pytest.mark.hub

ROUTER = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 9.0]}
SETTINGS = {
    "mixtral": {**LLAMA, **ROUTER, "num_hidden_layers": 1, "num_local_experts": 4},
    "qwen3_moe": {
        **LLAMA,
        **ROUTER,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "moe_intermediate_size": 16,
    },
    "gemma3_text": {
        **LLAMA,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": GEMMA_ROPE,
    },
    "phi3": {
        **LLAMA,
        "pad_token_id": 3,
        "eos_token_id": 3,
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 12,
        "rope_parameters": {**LONG_ROPE, "partial_rotary_factor": 0.5},
    },
}


def stored(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: x.tobytes() for path in files for name, x in load_file(path).items()}


@pytest.mark.parametrize("family", SETTINGS)
def test_logits_gradients_and_the_bits_of_an_export(tmp_path, family):
    reference = written_by_transformers(tmp_path / "hub", family, SETTINGS[family])
    reference.save_pretrained(tmp_path / "theirs", save_original_format=False)
    has_experts = "num_experts_per_tok" in SETTINGS[family]
    assert (stored(tmp_path / "hub") != stored(tmp_path / "theirs")) == has_experts
    mesh = jshard.make_mesh(data=-1, expert=1 + has_experts, model=2)
    assert_agrees(tmp_path, reference, jshard.make_mesh())
    assert_agrees(tmp_path, reference, mesh)
    for layout in ("hub", "theirs"):
        model = jshard.models.load(tmp_path / layout, mesh=mesh, scan=family in ("mixtral", "phi3"))
        out = jshard.models.export(model, tmp_path / f"{layout} again")
        assert stored(out) == stored(tmp_path / layout)
        logits = run(read_by_transformers(out)).logits.detach()
        np.testing.assert_array_equal(logits, run(reference).logits.detach())


@pytest.mark.parametrize("family", ["mixtral", "gemma3_text", "phi3"])
def test_generation_follows_the_logits(tmp_path, family):
    """Phi-3 passes its original context on the way, and so must read the text again."""
    import torch

    reference = written_by_transformers(tmp_path, family, SETTINGS[family])
    text = torch.tensor(TOKENS[:1, :8])
    for _ in range(9):
        text = torch.cat([text, reference(text).logits[:, -1:].argmax(-1)], dim=1)
    mesh = jshard.make_mesh(expert=4, model=2) if family == "mixtral" else None
    model = jshard.models.load(tmp_path, mesh=mesh)
    assert jshard.models.generate(model, TOKENS[:1, :8], max_tokens=9) == text[:, 8:].tolist()


def test_the_routers_losses_and_loads_leave_out_padding(tmp_path):
    import torch
    from transformers.models.switch_transformers import modeling_switch_transformers as switch

    settings = {**SETTINGS["mixtral"], "num_hidden_layers": 2}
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


@pytest.mark.parametrize("family", SETTINGS)
def test_a_config_in_the_hubs_older_spelling_means_what_it_does_to_transformers(tmp_path, family):
    import transformers

    older = {
        "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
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
