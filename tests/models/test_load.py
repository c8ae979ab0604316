import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import jshard
import jshard.models
from jshard.models.tokenizer import load_encoder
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
        (TENSORS, {"model_type": "bert"}, "'bert', and jshard supports only 'llama' or 'gpt2'"),
        (TENSORS, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (TENSORS, {"rope_scaling": {"type": "yarn"}}, "rope_type is 'yarn'"),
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
    with pytest.raises(jshard.ShardingError, match=r"Cannot read .*model\.safetensors"):
        jshard.models.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(jshard.ShardingError, match="never loaded"):
        jshard.models.load(tmp_path)
    with pytest.raises(jshard.ShardingError, match="neither a folder nor"):
        jshard.models.load(str(tmp_path / "absent"))


def test_a_tokenizers_saved_limit_does_not_cut_the_text(tmp_path):
    encode = load_encoder(str(write_checkpoint(tmp_path)))
    assert encode("ab c a b abc").tolist() == [3, 2, 0, 1, 3, 2]
