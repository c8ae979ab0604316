import jax
import optax
import pytest

import jshard
from jshard.checkpoints import Checkpoints, fingerprint, load
from tests.helpers import assert_close, random, stack


def model(scan=False, changed=None):
    layers = [{"w": random(16, 16, seed=i), "a": random(16, 2, seed=i)} for i in range(2)]
    if changed is not None:
        layers[changed]["w"][3, 3] += 1
    return stack({"layers": layers}) if scan else {"layers": layers}


def state_of(params, devices=2):
    mesh = jshard.make_mesh(data=devices, devices=jax.devices()[:devices])
    return jshard.init_state(params, optax.sgd(1), jshard.make_plan(params, mesh))


def save(folder, scan, changed=None):
    paths = ["layers/w"] if scan else ["layers/0/w", "layers/1/w"]
    with Checkpoints(folder) as checkpoints:
        frozen = fingerprint(state_of(model(scan)), paths)
        checkpoints.save(state_of(model(scan, changed)), frozen=frozen)
    return (folder / "step-00000000/_METADATA").read_text()


@pytest.mark.parametrize(("saved", "read"), [(False, False), (False, True), (True, False)])
def test_frozen_weights_come_from_the_base_in_any_layout(tmp_path, saved, read):
    names = save(tmp_path, saved)
    assert ("/a" in names, "/w" in names) == (True, False)
    like = state_of(model(read), devices=4)
    assert_close(load(tmp_path, like, frozen=lambda: model(read)).state, like, atol=0)
    with pytest.raises(jshard.ShardingError, match=r"different base model: params/layers/(1/)?w"):
        load(tmp_path, like, frozen=lambda: model(read, changed=1))
    assert_close(load(tmp_path, like).state, like, atol=0)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like
    )
    with pytest.raises(jshard.ShardingError, match="holds only what was trained"):
        load(tmp_path, shapes)


@pytest.mark.parametrize("scan", [False, True])
def test_a_frozen_weight_that_has_changed_is_stored(tmp_path, scan):
    save(tmp_path, False, changed=0)
    like = state_of(model(scan, changed=0))
    assert_close(load(tmp_path, like, frozen=lambda: model(scan)).state, like, atol=0)
