"""Latent attention, sinks and the delta rule, with their experts, train on every axis."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import jshard
from jshard import models
from jshard.models.layers.delta_net import DeltaShape
from tests.helpers import assert_close, restored, sharded_run, token_batches

SGD = optax.sgd(0.3, momentum=0.5)
SIZES = {
    "vocabulary": 128,
    "width": 16,
    "heads": 4,
    "mlp_width": 32,
    "experts": 8,
    "top_k": 2,
    "expert_width": 8,
}
CHANGES = {
    "deepseek-v3": {
        **{"layers": 3, "dense_layers": (0,), "groups": 4, "top_groups": 2, "shared_width": 8},
        **{
            "kv_heads": 4,
            "head_dim": 12,
            "rotated_dim": 4,
            "value_dim": 4,
            "q_rank": 8,
            "kv_rank": 8,
        },
    },
    "gpt-oss-20b": {"layers": 2, "kv_heads": 2, "head_dim": 8, "window": 5, "balancing": 0.0},
    "qwen3-next-80b-a3b": {
        **{"layers": 2, "full_layers": (1,), "kv_heads": 1, "head_dim": 8, "shared_width": 8},
        **{"delta": DeltaShape(2, 4, 4, 8, 4), "balancing": 0.0},
        # A document's first token gives its value times q.k, which a norm turns into the sign of
        # q.k. With 1e-6, a last bit's change in the weights moves one device's result by 5e-3.
        "norm_eps": 0.01,
    },
}
# The second document of each row begins inside a device's stretch, and spans the next.
BATCHES = [
    {**batch, "segments": np.arange(16) > np.arange(8)[:, None]}
    for batch in token_batches(64, 2, rows=8)
]


def config_of(preset):
    return dataclasses.replace(models.PRESETS[preset], **SIZES | CHANGES[preset])


@functools.cache
def tiny(preset):
    """With weights large enough for each to matter."""
    model, rng = jax.eval_shape(lambda: models.create(config_of(preset))), np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(0.3 * rng.normal(size=x.shape)), model)


def train(model, mesh, **options):
    plan = jshard.make_plan(model, mesh, models.rules(model), **options)
    assert not [note for note in plan.notes if "matches no" in note]
    return *sharded_run(models.loss, model, SGD, BATCHES, plan), plan


@functools.cache
def on_one_device(preset):
    return train(tiny(preset), jshard.make_mesh(devices=jax.devices()[:1]))


@pytest.mark.slow
@pytest.mark.parametrize("preset", CHANGES)
def test_training_equals_one_device_on_every_axis_scanned_and_not(preset, tmp_path):
    expected, alone, _ = on_one_device(preset)
    layouts = [
        ({"stage": 2, "expert": 2, "model": 2}, {"microbatches": 2}),
        ({"replica": 2, "data": 2, "context": 2}, {"remat": "full"}),
    ]
    for i, (sizes, options) in enumerate(layouts):
        scan = (i == 0) == (preset != "gpt-oss-20b")
        losses, state, _ = train(tiny(preset).restacked(scan), jshard.make_mesh(**sizes), **options)
        state = restored(tmp_path / str(i), state, alone)  # This unstacks it.
        assert_close((losses, state.params), (expected, alone.params))


def test_a_step_moves_the_balancing_bias_against_the_load_unless_the_router_is_frozen():
    model = jax.jit(lambda: models.create(config_of("deepseek-v3"), layers=1, dense_layers=()))()
    params, mesh = {"trunk": model}, jshard.make_mesh(devices=jax.devices()[:1])

    def bias_after_a_step(**options):
        plan = jshard.make_plan(params, mesh, **options)
        step = jshard.make_train_step(
            lambda p, x: models.loss(p["trunk"], x, bias_rate=0.5), SGD, plan
        )

        def only_the_bias(state):
            state, metrics = step(state, BATCHES[0])
            return state.params["trunk"].layers[0].mlp.router.balancing_bias[...], metrics[
                "expert_load"
            ]

        return jax.jit(only_the_bias)(jshard.init_state(params, SGD, plan))

    bias, [load] = bias_after_a_step()
    np.testing.assert_array_equal(bias, 0.5 * np.sign(8 * 16 * 2 / 8 - load))
    assert bias.any()
    assert not bias_after_a_step(trainable="**/attn/**")[0].any()


def test_a_packed_document_is_read_as_it_would_be_alone():
    model, (tokens, *_) = tiny("qwen3-next-80b-a3b"), BATCHES[0]["tokens"]
    total = jax.jit(lambda batch: models.loss(model, batch).total)
    is_second = np.arange(16)[None] >= 5
    packed = {"tokens": tokens[None], "segments": is_second, "mask": is_second}
    alone = {
        "tokens": np.roll(tokens, -5)[None],
        "segments": is_second[:, ::-1],
        "mask": is_second[:, ::-1],
    }
    assert float(total(packed)) == pytest.approx(float(total(alone)), rel=1e-5)


@pytest.mark.parametrize(
    ("preset", "billions"),
    [("deepseek-v3", 671.0), ("gpt-oss-20b", 20.9), ("qwen3-next-80b-a3b", 79.7)],
)
def test_a_preset_has_the_published_number_of_weights(preset, billions):
    shapes = jax.tree.leaves(jax.eval_shape(lambda: models.create(preset, scan=True)))
    assert round(sum(x.size for x in shapes) / 1e9, 1) == billions
