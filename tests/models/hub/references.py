"""Small random checkpoints that transformers writes, with unusual values in their configs."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jshard
import jshard.models

TOKENS = np.random.default_rng(0).integers(0, 100, (4, 48))
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "original_max_position_embeddings": 16}
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ODD = {**LLAMA, "rms_norm_eps": 0.1, "pad_token_id": int(TOKENS[0, 0]), "eos_token_id": None}
ONE = {**ODD, "num_hidden_layers": 1}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 48, "bos_token_id": 0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MIXED = {"sliding_window": 5, "layer_types": [SLIDING, FULL]}
ROUTER = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SHARED = {
    **ROUTER,
    "num_experts": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
SIGMOID = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
    "attention_bias": True,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 10,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
}
DELTA = {
    **ODD,
    "head_dim": 16,
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "linear_conv_kernel_dim": 3,
}
BY_TYPE = {
    FULL: {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    SLIDING: {"rope_type": "default", "rope_theta": 20.0},
}
GEMMA4 = {**ODD, **MIXED, "head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 100}
PROPORTIONAL = {
    "rope_type": "proportional",
    "partial_rotary_factor": 0.4,
    "rope_theta": 50.0,
    "factor": 2.0,
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 9.0]}
# By a model_type, and after a comma, what sets the case apart.
CASES = {
    "llama": {**LLAMA, "rope_parameters": LLAMA3_ROPE, "head_dim": 16},
    "llama, tied, with biases": {
        **ONE,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
    },
    "gpt2": {
        **GPT2,
        "eos_token_id": None,
        "activation_function": "gelu",
        "tie_word_embeddings": False,
    },
    "mistral": {**ONE, "sliding_window": 7, "num_key_value_heads": 1},
    "ministral": {**ODD, **MIXED, "head_dim": 12},
    "ministral3": {
        **ONE,
        "head_dim": 16,
        "max_position_embeddings": 64,
        "rope_parameters": {**YARN, "factor": 4.0, "llama_4_scaling_beta": 0.7},
    },
    "qwen2": {**LLAMA, **WINDOW, "tie_word_embeddings": True},
    "qwen3": {**LLAMA, "head_dim": 16, "attention_bias": True},
    "phi3": {
        **ONE,
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 12,
        "rope_parameters": {**LONG_ROPE, "partial_rotary_factor": 0.5},
    },
    "granite": {
        **ONE,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.07,
        "logits_scaling": 0.6,
        "mlp_bias": True,
    },
    "smollm3": {**ODD, **WINDOW, "no_rope_layers": [1, 0], "attention_bias": True},
    "olmo2": {**ONE, "attention_bias": True, "head_dim": 12},
    "olmo3": {
        **ODD,
        **MIXED,
        "max_position_embeddings": 64,
        "rope_parameters": {**BY_TYPE, FULL: {**YARN, "factor": 4.0}},
    },
    "gemma2": {
        **ODD,
        "head_dim": 16,
        "query_pre_attn_scalar": 5,
        "sliding_window": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {
        **LLAMA,
        **MIXED,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "rope_parameters": BY_TYPE,
    },
    "gemma4_text, with shared keys and inputs for each layer": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
        "final_logit_softcapping": 2.0,
        "rope_parameters": {**BY_TYPE, FULL: PROPORTIONAL},
    },
    "gemma4_text, with experts": {
        **GEMMA4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
    },
    "mixtral": {**ONE, **ROUTER, "num_local_experts": 4},
    "qwen2_moe": {**ODD, **SHARED, **WINDOW, "decoder_sparse_step": 2},
    "qwen3_moe": {
        **LLAMA,
        **ROUTER,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "moe_intermediate_size": 16,
    },
    "glm4_moe": {**ODD, **SIGMOID, "head_dim": 16, "use_qk_norm": True, "norm_topk_prob": False},
    "deepseek_v3": {
        **ODD,
        **SIGMOID,
        **LATENT,
        "q_lora_rank": 12,
        "max_position_embeddings": 64,
        "rope_parameters": {**YARN, "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "deepseek_v3, with no latent of queries": {
        **ONE,
        **SIGMOID,
        **LATENT,
        "q_lora_rank": None,
        "rope_interleave": False,
    },
    "gpt_oss": {
        **ODD,
        **ROUTER,
        "intermediate_size": 32,
        "head_dim": 16,
        "num_local_experts": 4,
        "sliding_window": 5,
        "swiglu_limit": 0.4,
        "swiglu_alpha": 1.1,
    },
    "qwen3_next": {**DELTA, **SHARED, "attention_bias": True, "mlp_only_layers": [1]},
    "qwen3_5_text": {**DELTA, "partial_rotary_factor": 0.5, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {**DELTA, **SHARED, "layer_types": [FULL, LINEAR]},
}


def randomized(model):
    import torch

    for name, x in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            torch.nn.init.normal_(x, mean=0.7, std=0.2)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def new_in_transformers(case, settings=None):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = jax.tree.map(
        lambda x: x, CASES[case] if settings is None else settings
    )  # It edits them.
    config = transformers.AutoConfig.for_model(case.partition(",")[0], vocab_size=100, **settings)
    # Its default attention leaves out Gemma 2's cap.
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def written_by_transformers(folder, case, settings=None):
    model = randomized(new_in_transformers(case, settings))
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def read_by_transformers(folder, kind="AutoModelForCausalLM"):
    import transformers

    model, report = getattr(transformers, kind).from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def run(reference):
    import torch

    return reference(torch.tensor(TOKENS), labels=torch.tensor(TOKENS))


def stored(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {
        name: (x.dtype, x.shape, x.tobytes())
        for path in files
        for name, x in load_file(path).items()
    }


@jax.jit
def logits_of(model):
    return model(TOKENS)


def assert_logits_agree(model, reference):
    np.testing.assert_allclose(logits_of(model), run(reference).logits.detach(), atol=1e-4, rtol=0)


def assert_agrees(folder, reference, mesh, scan=False):
    """Logits, the loss and the gradients, which are compared as export writes them."""
    expected = run(reference)
    reference.zero_grad()
    expected.loss.backward()

    def evaluate(model):
        return jshard.models.loss(model, {"tokens": TOKENS}).value, model(TOKENS)

    model = jshard.models.load(folder / "theirs", mesh=mesh, scan=scan)
    plan = jshard.make_plan(model, mesh, jshard.models.rules(model))
    both = jax.jit(jax.value_and_grad(jshard.apply(evaluate, plan), has_aux=True))
    (loss, logits), gradients = both(model)
    np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-4, rtol=0)
    assert float(loss) == pytest.approx(expected.loss.item(), abs=1e-4)
    out = jshard.models.export(gradients, folder / f"gradients on {mesh.size}")
    found = load_file(out / "model.safetensors")
    assert found.keys() == stored(folder / "theirs").keys()
    for name, parameter in reference.named_parameters():
        np.testing.assert_allclose(found[name], parameter.grad, atol=1e-4, rtol=0, err_msg=name)
    return model


def assert_survives_a_round_trip(folder, model, reference):
    exported = read_by_transformers(jshard.models.export(model, folder / "ours", file_bytes=30_000))
    np.testing.assert_array_equal(run(exported).logits.detach(), run(reference).logits.detach())
