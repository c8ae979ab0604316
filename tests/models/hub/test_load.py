import json
import tracemalloc
from unittest import mock

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import jshard
import jshard.models
from jshard.data.tokens.tokenizer import load_tokenizer
from jshard.models.hub.loading import read_slice
from jshard.models.hub.stored import find_tensors
from tests.helpers import assert_close, share
from tests.models.checkpoints import TENSORS, write_checkpoint

Q = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize("scan", [False, True])
def test_weights_land_in_their_shards(tmp_path, scan):
    mesh = jshard.make_mesh(data=4, model=2)
    model = jshard.models.load(write_checkpoint(tmp_path), mesh=mesh, scan=scan)
    q = (model.layers if scan else model.layers[1]).attn.q.kernel[...]
    head = model.lm_head.kernel[...]
    assert share(q) == share(head) == 8
    np.testing.assert_array_equal(np.asarray(q).reshape(-1, 32, 32)[-1], TENSORS[Q].T)
    np.testing.assert_array_equal(head, np.pad(TENSORS["lm_head.weight"].T, ((0, 0), (0, 28))))


def test_a_function_that_loads_can_be_planned_and_initialized(tmp_path):
    def init():
        return jshard.models.load(tmp_path, scan=True)

    write_checkpoint(tmp_path)
    plan = jshard.make_plan(init, jshard.make_mesh(data=8))
    assert_close(jshard.init_state(init, optax.sgd(0.1), plan).params, init(), atol=0)


def test_an_indexed_bfloat16_checkpoint_with_a_byte_order_mark(tmp_path):
    expected = jshard.models.load(write_checkpoint(tmp_path), dtype="bfloat16")
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(TENSORS)}
    for part in set(files.values()):
        tensors = {n: x.astype(jnp.bfloat16) for n, x in TENSORS.items() if files[n] == part}
        save_file(tensors, tmp_path / part)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    found = jshard.models.load(str(tmp_path), dtype=jnp.bfloat16)
    assert found.norm.scale[...].dtype == jnp.bfloat16
    assert_close(found, expected, atol=0)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({k: x for k, x in TENSORS.items() if k != Q}, {}, f"{Q} is missing"),
        ({**TENSORS, "score.weight": TENSORS[Q]}, {}, "score.weight is not a weight"),
        ({**TENSORS, Q: TENSORS[Q][:8]}, {}, rf"{Q} has shape \(8, 32\), not \(32, 32\)"),
        ({**TENSORS, Q: TENSORS[Q].astype(np.int8)}, {}, f"{Q} is I8"),
        (
            TENSORS,
            {"model_type": "bert"},
            "'bert', and jshard knows deep.* To add a family",
        ),
        (TENSORS, {"is_causal": False}, "is_causal is False"),
        (TENSORS, {"tie_word_embeddings": True}, "lm_head.weight differs from"),
        (TENSORS, {"attention_bias": True}, "k_proj.bias is missing"),
        (
            TENSORS,
            {"model_type": "mistral", "layer_types": []},
            "layer_types must give each of 2",
        ),
        (TENSORS, {"model_type": "qwen3", "layer_types": ["linear"] * 2}, "layer_types must"),
        (TENSORS, {"rope_scaling": "linear"}, "in config.json"),
        (TENSORS, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (TENSORS, {"rope_scaling": {"type": "dynamic"}}, "rope_type is 'dynamic'"),
        (TENSORS, {"rope_parameters": {"rope_type": "llama3"}}, "lacks 'factor'"),
        (TENSORS, {"num_hidden_layers": 10**9}, "over the limit"),
        (TENSORS, {"hidden_size": "32"}, "in config.json"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, tensors, config, message):
    with pytest.raises(jshard.ShardingError, match=message):
        jshard.models.load(write_checkpoint(tmp_path, tensors, **config))


def test_damaged_pickled_and_absent_files_are_named(tmp_path):
    weights = write_checkpoint(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(jshard.ShardingError, match=r"safetensors: .* truncates model\.norm\.w"):
        jshard.models.load(tmp_path)
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(jshard.ShardingError, match="Git LFS"):
        jshard.models.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(jshard.ShardingError, match="never loaded"):
        jshard.models.load(tmp_path)
    with pytest.raises(jshard.ShardingError, match="neither a folder nor"):
        jshard.models.load(str(tmp_path / "absent"))


def test_a_tokenizers_saved_limit_does_not_cut_the_text(tmp_path):
    encode = load_tokenizer(write_checkpoint(tmp_path)).encode
    assert encode("ab c a b abc") == [3, 2, 0, 1, 3, 2]


def test_a_tied_weight_may_be_stored_under_the_heads_name(tmp_path):
    tensors = {name: x for name, x in TENSORS.items() if "embed_tokens" not in name}
    model = jshard.models.load(write_checkpoint(tmp_path, tensors, tie_word_embeddings=True))
    np.testing.assert_array_equal(model.embed.embedding[:100], TENSORS["lm_head.weight"])


def test_only_a_shards_own_elements_are_copied(tmp_path):
    write_checkpoint(tmp_path, {Q: np.arange(2**20, dtype=np.float32).reshape(1024, 1024)})
    stored = find_tensors(tmp_path, jshard.models.PRESETS["llama-tiny"]).weights[Q]
    tensor, index = jshard.models.Tensor(Q, stored.shape, np.transpose), np.s_[:512, 2:3, :]
    tracemalloc.start()
    shard = read_slice(stored, tensor, (1024, 16, 64), np.float32, index)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(shard[:, 0], np.arange(128, 192) * 1024 + np.arange(512)[:, None])
    assert peak < 1.5 * shard.nbytes


def test_a_gated_model_says_what_to_do(monkeypatch):
    def refuse(*_):
        raise huggingface_hub.errors.GatedRepoError("401", response=mock.MagicMock())

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(jshard.ShardingError, match=r"accept its licence .* `hf auth login`"):
        jshard.models.load("owner/gated")
