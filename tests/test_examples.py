"""The programs in examples/ learn, and do what they are there to show."""

import math
import runpy

import jax
import optax
import pytest

from tests.helpers import COMPILATIONS, ROOT, assert_close, share

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::jshard.ShardingWarning")]


def run(name):
    before = COMPILATIONS["jit(train_step)"]
    found = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert COMPILATIONS["jit(train_step)"] == before + 1
    assert found["losses"][-1] < found["losses"][0] / 2
    assert not found["plan"].notes
    return found


def test_dpo_starts_from_no_preference_and_leaves_the_reference_alone():
    found = run("dpo")
    assert found["losses"][0] == pytest.approx(math.log(2), abs=1e-6)
    assert_close(found["state"].params["reference"], jax.jit(found["init"])()["reference"], 1e-7)


def test_distillation_keeps_its_teacher_sharded():
    assert share(run("distillation")["teacher"].lm_head.kernel.get_raw_value()) == 8


def test_the_reward_model_has_its_trunks_rules_and_counts_every_token():
    found = run("reward_model")
    assert share(found["state"].params.trunk.layers[0].mlp.up.kernel.get_raw_value()) == 8
    assert found["metrics"]["tokens"] == found["batch"]["lengths"].sum()


def test_the_average_is_sharded_and_follows_the_weights():
    found = run("ema")
    before = jax.device_get(found["average"])
    state, _ = found["step"](found["state"], found["held_out"])
    expected = optax.incremental_update(jax.device_get(state.params), before, 1 - found["DECAY"])
    assert_close(state.opt_state[-1], expected, 1e-6)
    assert {share(x) for x in jax.tree.leaves(state.opt_state[-1])} == {8}


def test_the_vision_transformer_is_split_by_head():
    kernel = run("vision_transformer")["state"].params["params"]["Block_1"]["qkv"]["kernel"]
    assert kernel.sharding.shard_shape(kernel.shape) == (8, 3, 2, 8)
