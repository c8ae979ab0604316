"""Layers that differ, as Gemma's do, give the same results scanned as unrolled."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jshard
import jshard.manual
from jshard import models
from jshard.models.families.gemma.model import GemmaConfig
from jshard.models.families.phi import PhiConfig
from tests.helpers import assert_close, plain_run, sharded_run, token_batches

SIZES = {"vocabulary": 64, "width": 32, "heads": 4, "kv_heads": 2, "head_dim": 8, "context": 64}
SGD = optax.sgd(0.5)


def gemma(layers, scan):
    full = tuple(range(2, layers, 3))
    config = GemmaConfig(**SIZES, mlp_width=64, layers=layers, window=4, full_layers=full)
    return jax.jit(lambda: models.create(config, scan=scan))()


def stacked(model):
    return jax.tree.map(lambda *xs: np.stack(xs), *model.layers)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"data": 8}, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({"data": 4, "model": 2}, {"zero": 1, "microbatches": 2}),
                ({"data": 4, "stage": 2}, {"microbatches": 4}),
            ]
        ),
    ],
)
def test_a_scanned_gemma_trains_as_an_unrolled_one(mesh, options):
    model, batches = gemma(7, scan=True), token_batches(64, count=2)
    plan = jshard.make_plan(model, jshard.make_mesh(**mesh), models.rules(model), **options)
    losses, state = sharded_run(models.loss, model, SGD, batches, plan)
    expected, unrolled = plain_run(models.loss, gemma(7, scan=False), SGD, batches)
    assert_close((losses, state.params.layers), (expected, stacked(unrolled)), atol=5e-5)


def test_a_repeating_pattern_is_traced_once_however_deep():
    def matmuls(layers):
        model = jax.eval_shape(lambda: gemma(layers, scan=True))
        return str(jax.make_jaxpr(models.loss)(model, token_batches(64)[0])).count("dot_general")

    assert matmuls(7) == matmuls(31)


@pytest.mark.cuda
def test_each_layer_of_a_period_is_gathered_and_reduced_in_the_loop():
    sizes = {**SIZES, "width": 1024, "heads": 8, "head_dim": 128, "mlp_width": 4096}
    config = GemmaConfig(**sizes, layers=6, window=128, full_layers=(1, 3, 5))
    mesh = jshard.make_mesh(data=8, devices=jshard.absent_devices("h100", 8))
    model = jax.eval_shape(lambda: models.create(config, scan=True))
    plan = jshard.make_plan(model, mesh, models.rules(model), compute_dtype="bfloat16")
    batch = jshard.shard_batch({"tokens": np.zeros((8, 512), int)}, plan)
    step, state = (
        jshard.make_train_step(models.loss, SGD, plan),
        jshard.abstract_state(model, SGD, plan),
    )
    report = jshard.inspect(step, state, batch, plan=plan)
    one_layer = 2 * 1024 * 4096
    assert max(x.bytes for x in report.collectives if x.count > 1) >= one_layer
    assert max(x.bytes for x in report.collectives) < 3 * one_layer


@pytest.mark.parametrize("kinds", ["aaaaa", "ababa", "aabab", "abcde"])
def test_each_layer_of_a_stack_gets_its_kind_and_keeps_what_it_writes(kinds):
    def block(layer, x, kind):
        layer.seen[...] = x
        return x * layer.w[...] + ord(kind)

    layers = nnx.Dict(w=nnx.Param(jnp.arange(5.0)), seen=nnx.BatchStat(jnp.zeros(5)))
    expected = [1.0]
    for w, kind in enumerate(kinds):
        expected.append(expected[-1] * w + ord(kind))
    last = jshard.run_layers(block, layers, jnp.float32(1), kinds=kinds)
    assert [*layers.seen[...], last] == expected


def test_phis_residual_dropout_applies_only_with_a_key():
    config = PhiConfig(**SIZES, mlp_width=64, layers=1, residual_dropout=0.5)
    (batch, *_), loss = token_batches(64), jax.jit(models.loss)
    plain, dropping = (models.create(config, residual_dropout=x) for x in (0.0, 0.5))
    assert float(loss(dropping, batch)) == float(loss(plain, batch))
    assert float(loss(dropping, batch, jax.random.key(0))) != float(loss(plain, batch))


def test_lora_runs_on_the_manual_path():
    model = models.add_lora(models.create("llama-tiny", layers=1, qkv_bias=True), rank=2)
    model, batches = jax.tree.map(lambda x: x + 0.01, model), token_batches(64, count=2)
    plan = jshard.make_plan(model, jshard.make_mesh(data=2, model=4), models.rules(model))

    by_hand = jshard.manual.by_hand(models.loss)
    with mock.patch.object(jshard.manual, "row_parallel", wraps=jshard.manual.row_parallel) as row:
        jax.eval_shape(jshard.apply(by_hand, plan), model, batches[0])
    assert row.call_count == 4  # Two projections, in two half-batches.
    (losses, state), (expected, other) = (
        sharded_run(loss, model, SGD, batches, plan) for loss in (by_hand, models.loss)
    )
    assert_close((losses, state.params), (expected, other.params))
