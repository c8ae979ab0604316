"""What a config.json means, against transformers' own classes."""

import json

import numpy as np
import pytest

import jshard
import jshard.models
from jshard.models.families.llama.model import rope_frequencies
from jshard.models.hub.config import read_config, settings_for

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR, ORIGINAL = {"type": "linear", "factor": 2.0}, "original_max_position_embeddings"
SIZES = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
    "tied": "tie_word_embeddings",
}


def written(folder, settings):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **settings}))
    return folder


def assert_means_the_same(config, folder):
    import transformers

    theirs = transformers.AutoConfig.from_pretrained(folder)
    assert {x: getattr(config, x) for x in SIZES} == {
        x: getattr(theirs, y) for x, y in SIZES.items()
    }
    if config.model_type == "gpt2":
        return
    ours = config.mlp_width, config.kv_heads, config.norm_eps
    assert ours == (theirs.intermediate_size, theirs.num_key_value_heads, theirs.rms_norm_eps)
    name = theirs.__class__.__name__.replace("Config", "RotaryEmbedding")
    rope = getattr(
        getattr(getattr(transformers.models, config.model_type), f"modeling_{config.model_type}"),
        name,
    )
    np.testing.assert_allclose(rope_frequencies(config), rope(theirs).inv_freq, rtol=1e-5)
    if kinds := getattr(theirs, "layer_types", None):
        windows = [theirs.sliding_window if "sliding" in kind else None for kind in kinds]
        assert [config.window_of(i) for i in range(config.layers)] == windows


@pytest.mark.hub
@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3", "gpt2")),
        {"model_type": "gpt2", "n_embd": 24, "hidden_size": 48, "max_position_embeddings": 7},
        {"num_key_value_heads": None, "head_dim": None, "rope_scaling": None},
        {"rope_theta": 9.0, "rope_parameters": {"rope_theta": 50.0}},
        {"rope_theta": 9.0, "rope_parameters": LINEAR},
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 50.0}},
        {"rope_scaling": {}, "rope_parameters": {**LINEAR, "rope_theta": 50.0}},
        {"rope_scaling": {**LINEAR, "rope_type": "default"}},
        {"rope_type": "linear", "type": "linear", "factor": 4.0},
        {"rope_scaling": LLAMA3, "max_position_embeddings": 512},
        {"rope_scaling": {**LLAMA3, ORIGINAL: 64}, ORIGINAL: 256},
        {"partial_rotary_factor": 0.5, "rope_scaling": {**LINEAR, "partial_rotary_factor": 1.0}},
        {"model_type": "qwen2", "use_sliding_window": True},
        {"model_type": "qwen3", "sliding_window": 5, "max_window_layers": 0},
        {
            "model_type": "qwen3",
            "num_hidden_layers": 2,
            "use_sliding_window": True,
            "layer_types": ["sliding_attention", "attention"],
        },
    ],
)
def test_as_read_and_as_written_back(tmp_path, settings):
    config = read_config(written(tmp_path, settings))
    assert_means_the_same(config, tmp_path)
    assert_means_the_same(config, written(tmp_path, settings_for(config, settings)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "by layer type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_what_jshard_would_read_otherwise_is_refused(tmp_path, settings, message):
    with pytest.raises(jshard.ShardingError, match=message):
        read_config(written(tmp_path, settings))


def test_dropout_is_written_as_it_was_trained_or_inherited(tmp_path):
    config = jshard.models.PRESETS["gpt2"]
    assert settings_for(config, {})["resid_pdrop"] == 0
    given = {"model_type": "gpt2", "resid_pdrop": 0.3}
    (tmp_path / "config.json").write_text(json.dumps(given))
    written = settings_for(read_config(tmp_path), given)
    assert (written["resid_pdrop"], written["attn_pdrop"]) == (0.3, 0.1)
