"""Each public call gives the same under whatever mesh the caller has made current."""

import contextlib
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jshard
from jshard import models
from tests.helpers import assert_close
from tests.models.checkpoints import write_checkpoint

TOKENS = np.arange(32).reshape(4, 8)


def mesh_of(devices, axis_type, **sizes):
    devices = np.array(jax.devices()[devices]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(axis_type,) * len(sizes))


CURRENT = {
    "explicit twin": lambda: mesh_of(slice(4), AxisType.Explicit, replica=1, data=2, model=2),
    "other devices": lambda: mesh_of(slice(5, 8), AxisType.Auto, x=3),
    "other explicit devices": lambda: mesh_of(slice(6, 8), AxisType.Explicit, x=2),
}


def small():
    return models.create("gpt2-tiny", layers=1, width=16)


@functools.cache
def results(current):
    mesh = jshard.make_mesh(data=2, model=2, devices=jax.devices()[:4])
    scope = jax.set_mesh(CURRENT[current]()) if current else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as temporary, scope:
        folder, made = write_checkpoint(Path(temporary)), small()
        loaded = models.load(folder, mesh=mesh, scan=True)
        adapted = models.add_lora(models.grow_vocabulary(loaded, 130), train=["embed/*"], rank=2)
        adapter = models.export(adapted, folder / "adapter", adapter=True)
        again = models.load_adapter(loaded, adapter, dtype="bfloat16")
        return {
            "new": models.unshard(models.shard(models.add_lora(made, rank=2), mesh).model),
            "new in a trace": models.unshard(jax.jit(lambda: models.add_lora(small(), rank=2))()),
            "new logits": np.asarray(made(jnp.asarray(TOKENS))),
            "new text": models.generate(made, [[1, 2]], max_tokens=3),
            "merged": models.unshard(models.load(models.export(again, folder / "merged"))),
            "logits": np.asarray(loaded(jnp.asarray(TOKENS) + 1)),
            "loss": float(models.loss(loaded, {"tokens": TOKENS})),
            "text": models.generate(again, [[1, 2]], max_tokens=3),
        }


@pytest.mark.slow
@pytest.mark.parametrize("current", CURRENT)
def test_every_call(current):
    assert_close(results(current), results(None), atol=1e-5)


@pytest.mark.slow
def test_a_batch_may_be_split_over_explicit_axes(tmp_path):
    mesh = CURRENT["explicit twin"]()
    model = models.load(write_checkpoint(tmp_path), mesh=mesh)
    differentiated = jax.jit(jax.value_and_grad(lambda *x: models.loss(*x).value))
    logits = jax.jit(lambda model, tokens: model(tokens))
    expected = differentiated(model, {"tokens": TOKENS}), logits(model, TOKENS)
    with jax.set_mesh(mesh):
        tokens = jax.device_put(TOKENS, jax.P("data"))
        assert_close((differentiated(model, {"tokens": tokens}), logits(model, tokens)), expected)
        assert_close(model(tokens), expected[1])
