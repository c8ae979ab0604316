"""Checkpoints in block-wise FP8 and in MXFP4, against transformers' widening of them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jshard
from jshard.models import export, load
from tests.models import checkpoints
from tests.models.hub.references import written_by_transformers

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
Q = "model.layers.0.self_attn.q_proj.weight"


def rewritten(source, folder, tensors, quantization):
    folder.mkdir()
    settings = json.loads((source / "config.json").read_text()) | {
        "quantization_config": quantization
    }
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def as_exported(folder, out):
    mesh = jshard.make_mesh(data=2, expert=2, model=2)
    out = export(load(folder, mesh=mesh, scan=True), out)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    return tensors_in(out)


@pytest.mark.hub
def test_deepseeks_fp8(tmp_path):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    written_by_transformers(tmp_path / "plain", "deepseek_v3")
    tensors, rng = tensors_in(tmp_path / "plain"), np.random.default_rng(0)
    expected = dict(tensors)
    for name in [x for x in tensors if "_proj" in x and x.endswith(".weight")]:
        tensors[name] = values = (100 * tensors[name]).astype(jnp.float8_e4m3fn)
        scales = rng.uniform(0.001, 0.02, np.array(values.shape) // 2).astype(np.float32)
        tensors[f"{name}_scale_inv"] = scales
        arrays = torch.tensor(np.float32(values)), torch.tensor(scales)
        expected[name] = Fp8Dequantize(None)._dequantize_one(*arrays).numpy()
    folder = rewritten(
        tmp_path / "plain", tmp_path / "fp8", tensors, FP8 | {"weight_block_size": [2, 2]}
    )
    np.testing.assert_equal(as_exported(folder, tmp_path / "out"), expected)


@pytest.mark.hub
def test_gpt_osss_mxfp4(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    written_by_transformers(tmp_path / "plain", "gpt_oss")
    tensors, rng = tensors_in(tmp_path / "plain"), np.random.default_rng(0)
    expected = dict(tensors)
    for name in [x for x in tensors if x.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(118, 128, blocks.shape[:-1], np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        wide = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        expected[name] = wide.float().numpy().astype(jnp.bfloat16)
    folder = rewritten(tmp_path / "plain", tmp_path / "mxfp4", tensors, {"quant_method": "mxfp4"})
    found = as_exported(folder, tmp_path / "out")
    assert {name: x.tobytes() for name, x in found.items()} == {
        name: x.tobytes() for name, x in expected.items()
    }


@pytest.mark.parametrize("block", [[20, 12], None])
def test_blocks_that_do_not_fill_the_edge_and_one_scale_for_a_tensor(tmp_path, block):
    values = checkpoints.TENSORS[Q].astype(jnp.float8_e4m3fn)
    scales = np.float32([[1, 2, 3], [4, 5, 6]]) if block else np.array(3, np.float32)
    more = {
        Q: values,
        f"{Q}_scale_inv": scales,
        Q.replace("weight", "activation_scale"): np.ones(1, "f4"),
    }
    checkpoints.write_checkpoint(
        tmp_path, checkpoints.TENSORS | more, quantization_config=FP8 | {"weight_block_size": block}
    )
    expected = np.float32(values) * (np.kron(scales, np.ones(block))[:32, :32] if block else 3)
    np.testing.assert_array_equal(
        load(tmp_path).layers[0].attn.q.kernel[...].reshape(32, 32), expected.T
    )


@pytest.mark.parametrize(
    ("more", "quantization", "message"),
    [
        ({}, FP8, "q_proj.weight is F8_E4M3"),
        (
            {f"{Q}_scale_inv": np.ones((3, 3), "f4")},
            FP8 | {"weight_block_size": [16, 16]},
            "not one scale for each block",
        ),
        ({}, {"quant_method": "awq"}, "quant_method 'awq'"),
    ],
)
def test_what_cannot_be_widened_is_refused(tmp_path, more, quantization, message):
    tensors = checkpoints.TENSORS | {Q: np.zeros((32, 32), jnp.float8_e4m3fn), **more}
    with pytest.raises(jshard.ShardingError, match=message):
        load(checkpoints.write_checkpoint(tmp_path, tensors, quantization_config=quantization))
