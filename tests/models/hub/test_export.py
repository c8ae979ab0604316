import json
import resource

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jshard
import jshard.models
from jshard.data.tokens.tokenizer import load_tokenizer
from jshard.models import export, load
from tests.helpers import assert_close
from tests.models.checkpoints import TENSORS, write_checkpoint


def bits(folder):
    tensors = {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors.items()}


@pytest.mark.parametrize(
    ("stored", "loaded", "zero", "scan"),
    [
        ("float32", "float32", 3, True),
        ("bfloat16", "float32", 0, False),
        ("float16", "float16", 1, False),
    ],
)
def test_import_then_export_returns_the_same_bits(tmp_path, stored, loaded, zero, scan):
    tensors = {name: x.astype(jnp.dtype(stored)) for name, x in TENSORS.items()}
    tensors["lm_head.weight"][0, :3] = -0.0, np.inf, jnp.finfo(stored).smallest_subnormal
    source = write_checkpoint(tmp_path, tensors, eos_token_id=3, rope_parameters={"rope_theta": 9})
    model = load(source, dtype=loaded, scan=scan)
    sharded, plan = jshard.models.shard(model, jshard.make_mesh(data=2, model=4), zero=zero)
    params = jshard.init_state(sharded, optax.sgd(0.1), plan).params
    out = export(params, tmp_path / "out", file_bytes=20_000)
    assert bits(out) == bits(source)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert json.loads((out / "config.json").read_text())["dtype"] == stored
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert load_tokenizer(out).ends == (3,)
    assert jax.tree.structure(load(out, scan=scan)) == jax.tree.structure(model)


def test_training_is_not_rounded_away_unless_that_is_asked_for(tmp_path):
    write_checkpoint(tmp_path, {name: x.astype(jnp.bfloat16) for name, x in TENSORS.items()})
    trained = load(tmp_path)
    trained.norm.scale[...] += 1e-6
    assert_close(load(export(trained, tmp_path / "exact")), trained, atol=0)
    assert json.loads((tmp_path / "exact" / "config.json").read_text())["dtype"] == "float32"
    assert bits(export(trained, tmp_path / "rounded", dtype="bfloat16")) == bits(tmp_path)
    trained.norm.scale[...] += 1e6
    with pytest.raises(jshard.ShardingError, match=r"model\.norm\.weight has values too large"):
        export(trained, tmp_path / "half", dtype="float16")
    assert list((tmp_path / "half").iterdir()) == []


def test_gpt2s_projections_are_fused_and_its_vocabulary_unpadded(tmp_path):
    model = jshard.models.create("gpt2-tiny", layers=1, width=16, vocabulary=257, context=8)
    found = load_file(export(model, tmp_path) / "model.safetensors")
    assert found["transformer.wte.weight"].shape == (257, 16)
    k = found["transformer.h.0.attn.c_attn.weight"][:, 16:32]
    np.testing.assert_array_equal(k, model.layers[0].attn.k.kernel[...].reshape(16, 16))
    assert_close(load(tmp_path), model, atol=0)


def test_a_folder_in_use_is_left_untouched(tmp_path):
    before = bits(write_checkpoint(tmp_path))
    with pytest.raises(jshard.ShardingError, match="is not empty"):
        export(jax.tree.map(np.zeros_like, load(tmp_path)), tmp_path)
    assert bits(tmp_path) == before


def test_a_failed_write_leaves_nothing_that_looks_whole(tmp_path):
    model, limits = load(write_checkpoint(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(jshard.ShardingError, match="Cannot write to"):
            export(model, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((tmp_path / "out").iterdir()) == []


def test_what_a_familys_config_cannot_say_is_refused(tmp_path):
    model = jax.eval_shape(lambda: jshard.models.create("llama-tiny", window=4))
    with pytest.raises(jshard.ShardingError, match="llama checkpoint cannot say window=4"):
        export(model, tmp_path)
