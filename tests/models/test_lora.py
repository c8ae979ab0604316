import functools

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.models
from jshard.models import add_lora, create, export, load, loss, rules
from jshard.models.layers.linear import Adapter, adapters_in
from jshard.utils.trees import leaves_with_paths
from tests.helpers import assert_close, random, sharded_run, share, token_batches
from tests.models.test_training import VOCABULARY, expected, model

BATCHES = token_batches(VOCABULARY)


@functools.cache
def adapted(preset, scan):
    targets = ["**/q/kernel", "**/down/kernel", "embed/*"]
    return jax.jit(lambda base: add_lora(base, targets, rank=4))(model(preset, scan))


def train(params, **sizes):
    plan = jshard.make_plan(params, jshard.make_mesh(**sizes), rules(params))
    return sharded_run(loss, params, optax.sgd(0.1, momentum=0.9), BATCHES[:1] * 3, plan)


@pytest.mark.slow
def test_only_the_adapters_train_and_export_merges_them(tmp_path):
    losses, state = train(adapted("gpt2-tiny", True), data=4, model=2)
    np.testing.assert_allclose(losses, train(adapted("gpt2-tiny", False))[0], atol=1e-5, rtol=0)
    assert losses[0] == pytest.approx(expected("gpt2-tiny", True)[0][0], abs=1e-5)
    base = {path: x for path, x in leaves_with_paths(state.params) if "/lora/" not in path}
    assert_close(base, dict(leaves_with_paths(model("gpt2-tiny", True))), atol=0)
    assert share(base["layers/mlp/up/kernel"]) == share(state.params.layers.attn.q.lora.b[...]) == 8
    assert len(jax.tree.leaves(state.opt_state)) == 6

    merged = load(export(state.params, tmp_path))
    found, trained = (float(jax.jit(loss)(x, BATCHES[0])) for x in (merged, state.params))
    assert found == pytest.approx(trained, abs=1e-5)
    assert trained < losses[0] - 0.01


def test_the_rank_need_not_divide_as_the_residual_streams_width_does():
    params = jax.jit(lambda base: add_lora(base, rank=3))(model("llama-tiny", True))
    params = jax.tree.map(lambda x: x + 0.01, params)  # Or b is zero.
    overrides = {"@residual": jax.P("data", None, "model")}
    plan = jshard.make_plan(params, jshard.make_mesh(data=4, model=2), rules(params), overrides)
    found, wanted = (jax.jit(f)(params, BATCHES[0]) for f in (jshard.apply(loss, plan), loss))
    assert float(found) == pytest.approx(float(wanted), abs=1e-5)


def test_an_adapter_of_the_users_own_is_called_under_tensor_parallelism():
    calls = []

    class Own(Adapter):
        def __call__(self, x):
            calls.append(x.shape)
            return super().__call__(x)

    def init():
        params = add_lora(jshard.models.create("llama-tiny", scan=True), "**/up/kernel", rank=2)
        given = params.layers.mlp.up.lora
        params.layers.mlp.up.lora = Own(given.a[...], given.b[...], given.scale, stacked=True)
        return params

    params = jax.eval_shape(init)
    plan = jshard.make_plan(params, jshard.make_mesh(data=4, model=2), rules(params))
    jax.eval_shape(jshard.apply(loss, plan), params, BATCHES[0])
    assert calls


def test_the_base_is_kept_in_the_compute_dtype():
    def init():
        return add_lora(jshard.models.create("llama3-70b", scan=True), dtype="bfloat16")

    mesh = jax.sharding.AbstractMesh((8,), ("data",))
    table = rules(jax.eval_shape(init))
    plan = jshard.make_plan(init, mesh, table, compute_dtype="bfloat16")
    adapters = 16 * 80 * (2 * 2 * 8192 + 2 * (8192 + 1024) + 3 * (8192 + 28_672))
    assert plan.bytes_per_device["optimizer_state"] == adapters * 8 / 8
    base = plan.bytes_per_device["weights"] - adapters * 4 / 8
    assert base == pytest.approx(70_553_706_496 * 2 / 8, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: add_lora(x, "**/q_proj"), "matches no matrix"),
        (lambda x: add_lora(x, "norm/scale"), "matches no matrix"),
        (lambda x: add_lora(x, rank=0), "rank=0"),
        (lambda x: add_lora(x, alpha=-1), "alpha=-1"),
        (lambda x: add_lora(adapted("gpt2-tiny", True)), "has LoRA already"),
        (lambda x: add_lora({}), "not a dict"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jshard.ShardingError, match=message):
        call(model("gpt2-tiny", True))


@pytest.mark.parametrize("target", ["o_proj", "lm_head"])
def test_dropout_applies_to_an_adapters_input_and_only_with_a_key(target):
    """With `b` at zero there is nothing to drop. Otherwise two keys differ, on any mesh alike."""
    fresh = add_lora(create("llama-tiny", layers=1), target, rank=2, dropout=0.5)
    model = jax.tree.map(lambda x: x + random(*x.shape, scale=0.05), fresh)
    (batch, *_), keys = token_batches(256), [None, *jax.random.split(jax.random.key(0))]
    value = jax.jit(lambda model, key: loss(model, batch, key).value)
    assert float(value(fresh, keys[1])) == pytest.approx(float(value(fresh, None)), abs=1e-6)
    assert len({float(value(model, key)) for key in keys}) == 3
    plan = jshard.make_plan(model, jshard.make_mesh(data=4, model=2), rules(model))
    sharded = jax.jit(jshard.apply(lambda model, key: loss(model, batch, key).value, plan))
    assert float(sharded(model, keys[1])) == pytest.approx(float(value(model, keys[1])), abs=1e-5)


def test_a_pattern_reaches_experts_only_if_it_names_them():
    model = jax.eval_shape(lambda: create("mixtral-tiny", scan=True))

    def adapted(*targets, **options):
        return set(adapters_in(jax.eval_shape(lambda x: add_lora(x, *targets, **options), model)))

    assert (
        adapted()
        == adapted("**/kernel") - {"lm_head/lora"}
        == adapted("q_proj,k_proj,v_proj,o_proj")
    )
    assert (
        adapted("gate_up_proj")
        == adapted(["w1", "w3"])
        == adapted("**/experts/*/kernel") - {"layers/mlp/experts/down/lora"}
    )
    with pytest.raises(jshard.ShardingError, match="cannot have dropout"):
        adapted("all-linear", dropout=0.1)
    with pytest.raises(jshard.ShardingError, match="nearest names are q_proj"):
        adapted("q_prog")


@pytest.mark.parametrize("targets", ["all-linear", pytest.param("v_proj", marks=pytest.mark.slow)])
def test_joined_to_its_projections_it_trains_as_on_one_device(targets):
    fresh = jax.jit(lambda base: add_lora(base, targets, rank=3))(model("llama-tiny", True))
    params = jax.tree.map(lambda x: x + random(*x.shape, scale=0.05), fresh)
    meshes = jshard.make_mesh(data=2, model=4), jshard.make_mesh(devices=jax.devices()[:1])
    plans = [jshard.make_plan(params, mesh, rules(params)) for mesh in meshes]
    given = loss, params, optax.sgd(0.5), token_batches(VOCABULARY, 2, 4)
    assert_close(*(sharded_run(*given, plan) for plan in plans))
