"""The central test: a sharded run equals a plain one on one device."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jshard
import jshard.manual
import jshard.models
from tests.helpers import assert_close, plain_run, sharded_run, share, token_batches

SGD = optax.sgd(0.1)
FAMILIES = ["llama-tiny", pytest.param("gpt2-tiny", marks=pytest.mark.slow)]
MESHES = {
    "8x1": {"data": 8},
    "4x2": {"data": 4, "model": 2},
    "1x8": {"model": 8},
    "2x2x2": {"replica": 2, "data": 2, "model": 2},
}
# The vocabulary needs padding, and Llama's two KV heads do not divide over model=8.
VOCABULARY = 250
BATCHES = token_batches(VOCABULARY)


@functools.cache
def model(preset, scan=False):
    changes = {"vocabulary": VOCABULARY, "context": 32}
    return jax.jit(lambda: jshard.models.create(preset, scan=scan, **changes))()


@functools.cache
def expected(preset, scan):
    return plain_run(jshard.models.loss, model(preset, scan), SGD, BATCHES)


def check(preset, mesh, scan=False, loss=jshard.models.loss, **options):
    params = model(preset, scan)
    plan = jshard.make_plan(
        params, jshard.make_mesh(**mesh), jshard.models.rules(params), **options
    )
    losses, state = sharded_run(loss, params, SGD, BATCHES, plan)
    expected_losses, expected_params = expected(preset, scan)
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5, rtol=0)
    assert_close(state.params, expected_params, atol=1e-5)
    return state


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "mesh", ["8x1", "2x2x2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("4x2", "1x8"))]
)
@pytest.mark.parametrize("preset", FAMILIES)
def test_each_stage_on_each_mesh(preset, mesh, zero, capfd):
    sizes = MESHES[mesh]
    state = check(preset, sizes, zero=zero)
    parts = sizes.get("model", 1) * (sizes.get("data", 1) if zero else 1)
    assert share(state.params.layers[0].mlp.up.kernel[...]) == parts
    assert share(state.params.embed.embedding[...]) == parts
    np.testing.assert_array_equal(np.asarray(state.params.embed.embedding[...])[VOCABULARY:], 0)
    assert "involuntary full remat" not in capfd.readouterr().err.lower()


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("8x1", {"zero": 3}),
        ("4x2", {"zero": 2, "remat": "none"}),
        ("2x2x2", {"zero": 1, "microbatches": 2, "remat": "attention"}),
        ("4x2", {"zero": 3, "microbatches": 4, "remat": "full"}),
        ("2x2x2", {"zero": 0, "microbatches": 2}),
    ],
)
@pytest.mark.parametrize("preset", FAMILIES)
def test_scanned_layers(preset, mesh, options):
    check(preset, MESHES[mesh], scan=True, **options)


@pytest.mark.parametrize(
    ("preset", "mesh", "options"),
    [
        ("llama-tiny", "1x8", {"zero": 0}),
        ("llama-tiny", "4x2", {"zero": 3, "scan": True}),
        ("gpt2-tiny", "2x2x2", {"zero": 1, "microbatches": 2}),
        ("gpt2-tiny", "4x2", {"zero": 2, "overrides": {"@residual": P("data", None, None)}}),
    ],
)
@pytest.mark.each_jax
def test_tensor_parallelism_by_hand(preset, mesh, options):
    check(preset, MESHES[mesh], loss=jshard.manual.by_hand(jshard.models.loss), **options)


@pytest.mark.parametrize("remat", ["minimal", "matmuls", "full"])
def test_unrolled_layers_with_remat(remat):
    check("llama-tiny", MESHES["4x2"], remat=remat)


@pytest.mark.filterwarnings("ignore:.*(GSPMD|[Ss]hardy).*:DeprecationWarning")
@pytest.mark.parametrize(("preset", "scan"), [("llama-tiny", False), ("gpt2-tiny", True)])
def test_under_gspmd(preset, scan):
    expected(preset, scan)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        check(preset, MESHES["2x2x2"], scan=scan)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


def test_two_kv_heads_on_four_devices_are_replicated():
    state = check("llama-tiny", {"data": 2, "model": 4}, zero=0)
    attention = state.params.layers[0].attn
    assert (share(attention.q.kernel[...]), share(attention.k.kernel[...])) == (4, 1)


def test_overrides_change_the_layout_and_not_the_result():
    overrides = {"lm_head/kernel": P(None, None), "@residual": P("data", None, "model")}
    state = check("llama-tiny", MESHES["4x2"], overrides=overrides)
    assert share(state.params.lm_head.kernel[...]) == 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_float32(dtype):
    params, mesh = model("llama-tiny"), jshard.make_mesh(data=4, model=2)
    plan = jshard.make_plan(params, mesh, jshard.models.rules(params), compute_dtype=dtype)
    losses, state = sharded_run(jshard.models.loss, params, SGD, BATCHES, plan)
    expected_losses, expected_params = expected("llama-tiny", False)
    np.testing.assert_allclose(losses, expected_losses, atol=5e-3, rtol=0)
    assert_close(state.params, expected_params, atol=5e-4)


def test_dropout_gives_the_same_masks_on_any_mesh():
    params = jshard.models.create("gpt2-tiny", layers=1, context=32, dropout=0.5, scan=True)
    runs = []
    for mesh, rng in [({}, None), ({}, jax.random.key(0)), (MESHES["4x2"], jax.random.key(0))]:
        plan = jshard.make_plan(params, jshard.make_mesh(**mesh), jshard.models.rules(params))
        runs.append(sharded_run(jshard.models.loss, params, SGD, BATCHES, plan, rng=rng)[0])
    np.testing.assert_allclose(runs[1], runs[2], atol=1e-5, rtol=0)
    assert abs(runs[0][0] - runs[1][0]) > 1e-3


def test_frozen_float32_weights_beside_trained_bfloat16_ones():
    params, trainable = model("llama-tiny", True), ["embed/*", "**/q/kernel", "**/attn_norm/*"]
    plan = jshard.make_plan(
        params, jshard.make_mesh(data=8), trainable=trainable, compute_dtype="bfloat16"
    )
    losses, state = sharded_run(jshard.models.loss, params, SGD, BATCHES[:1], plan)
    assert losses[0] == pytest.approx(expected("llama-tiny", True)[0][0], abs=5e-3)
    assert_close(state.params.layers.mlp, params.layers.mlp, atol=0)
