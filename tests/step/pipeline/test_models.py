"""jshard's models, trained in a pipeline, equal a plain run on one device."""

import functools
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.manual
import jshard.models
from jshard.step.pipeline import storage
from tests.helpers import assert_close, plain_run, restored, sharded_run, share

SGD = optax.sgd(0.5)
FOUR, CUBE = {"stage": 4, "data": 2}, {"stage": 2, "data": 2, "model": 2}
INTERLEAVED = {"virtual_stages": 2}


@functools.cache
def model(preset, layers, scan, **changes):
    return jax.jit(lambda: jshard.models.create(preset, layers=layers, scan=scan, **changes))()


def batches(rows, packed=False):
    """The masks make each microbatch count for a different number of tokens."""
    rng, shape = np.random.default_rng(0), (rows, 16)
    return [
        {"tokens": rng.integers(0, 250, shape), "mask": rng.random(shape) < rng.random((rows, 1))}
        | ({"segments": (rng.random(shape) < 0.1).cumsum(1)} if packed else {})
        for _ in range(2)
    ]


def plan_for(params, mesh, **options):
    mesh = jshard.make_mesh(**mesh)
    return jshard.make_plan(params, mesh, jshard.models.rules(params), **options)


def check(params, mesh, given, loss=jshard.models.loss, **options):
    losses, state = sharded_run(loss, params, SGD, given, plan_for(params, mesh, **options))
    assert_close((losses, state.params), plain_run(jshard.models.loss, params, SGD, given))
    return state


def check_against_no_stages(params, mesh, given, atol=1e-5, loss=jshard.models.loss, **options):
    """For what depends on the microbatches, or is not plain JAX's to compute."""
    flat = {name: size for name, size in mesh.items() if name != "stage"}
    flat["devices"] = jax.devices()[: 8 // mesh["stage"]]
    rng = {"rng": options.pop("rng")} if "rng" in options else {}
    (losses, state), (expected, other) = (
        sharded_run(loss, params, SGD, given, plan_for(params, each, **options), **rng)
        for each in (mesh, flat)
    )
    assert_close((losses, state.params), (expected, other.params), atol)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("preset", "layers", "scan", "mesh", "microbatches", "options"),
    [
        ("llama-tiny", 3, False, CUBE, 3, {}),
        ("gpt2-tiny", 9, True, FOUR, 5, INTERLEAVED),
        slow("llama-tiny", 6, True, FOUR, 12, {"zero": 3, "remat": "full"}),
        slow("llama-tiny", 8, False, FOUR, 4, {"zero": 2, **INTERLEAVED}),
        slow("llama-tiny", 5, True, CUBE, 4, {"zero": 3, "remat": "attention", **INTERLEAVED}),
        slow("gpt2-tiny", 5, False, FOUR, 6, {"zero": 0, "remat": "none"}),
        slow("gpt2-tiny", 3, True, CUBE, 2, {"overlap": False}),
        slow("gpt2-tiny", 7, False, CUBE, 5, {"virtual_stages": 3}),
    ],
)
def test_uneven_stages_and_a_tied_head(preset, layers, scan, mesh, microbatches, options):
    params, rows = model(preset, layers, scan, tied=True), 2 * microbatches * (1 + scan)
    check(params, mesh, batches(rows), microbatches=microbatches, **options)


@pytest.mark.slow
def test_a_stage_stores_its_own_layers_and_a_checkpoint_restores_on_other_meshes(tmp_path):
    params = model("llama-tiny", 4, True)
    state = check(params, FOUR, batches(8, packed=True), microbatches=4)
    kernel = state.params.layers.mlp.up.kernel[...]
    assert (len(kernel.addressable_shards[0].data), share(kernel)) == (1, 8)
    for name, mesh, options in (("flat", {"data": 8}, {}), ("interleaved", CUBE, INTERLEAVED)):
        other = jshard.abstract_state(
            params, SGD, plan_for(params, mesh, microbatches=2, **options)
        )
        assert_close(restored(tmp_path / name, state, other), state, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_with_a_context_axis(packed):
    mesh = {"stage": 2, "context": 2, "model": 2}
    check(model("llama-tiny", 3, True), mesh, batches(4, packed=packed), microbatches=4)


@pytest.mark.slow
def test_with_manual_tensor_parallelism():
    by_hand = jshard.manual.by_hand(jshard.models.loss)
    check(model("llama-tiny", 2, True), CUBE, batches(8), by_hand, microbatches=2)


@pytest.mark.slow
def test_layers_of_two_kinds():
    params = model("llama-tiny", 5, False, window=4, full_layers=(1, 4))
    check(params, {"stage": 2, "data": 4}, batches(8), microbatches=2)


@pytest.mark.slow
def test_with_experts():
    params, mesh = model("mixtral-tiny", 3, True), {"stage": 2, "expert": 2, "model": 2}
    check_against_no_stages(params, mesh, batches(8), microbatches=2)


@pytest.mark.slow
def test_with_lora():
    params = jshard.models.add_lora(model("llama-tiny", 3, False), rank=4)
    check_against_no_stages(params, CUBE, batches(8), microbatches=2)


@pytest.mark.slow
def test_with_dropout():
    params = model("gpt2-tiny", 4, True, dropout=0.2)
    check_against_no_stages(params, FOUR, batches(10), microbatches=5, rng=jax.random.key(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "sizes", "zero"),
    [(2, {"stage": 2, "data": 4}, 3), (5, {"stage": 2, "data": 2, "model": 2}, 1)],
    ids=["gathered at each use", "quantized once"],
)
def test_with_fp8(layers, sizes, zero, monkeypatch):
    """One step, since a last bit's difference can round the next one's weights another way."""
    params = model("llama-tiny", layers, True)
    options = {"microbatches": 2, "fp8": True, "zero": zero}
    monkeypatch.setattr(storage, "quantize", ahead := mock.Mock(wraps=storage.quantize))
    check_against_no_stages(params, sizes, batches(8)[:1], 2e-4, **options)
    assert ahead.call_count == (7 if zero < 3 else 0)  # a layer's matrices


@pytest.mark.slow
def test_a_function_of_one_batch_runs_on_every_device():
    params, [batch, _] = model("llama-tiny", 4, True), batches(8)
    plan = plan_for(params, FOUR, microbatches=4)
    stored = jshard.init_state(params, SGD, plan).params
    found = jax.jit(jshard.apply(jshard.models.loss, plan))(stored, jshard.shard_batch(batch, plan))
    assert float(found) == pytest.approx(float(jshard.models.loss(params, batch)), abs=1e-5)
