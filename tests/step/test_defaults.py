"""With no option set, the step computes what the model means."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
import jshard.models
from jshard.models.families.llama.model import SwiGLU
from tests.generated.cases import Case
from tests.helpers import random

TX = optax.sgd(1.0)
X = random(16, 8, seed=9)


def one_step(loss, params, batch, mesh, **options):
    plan = jshard.make_plan(params, jshard.make_mesh(**mesh), **options)
    step = jax.jit(jshard.make_train_step(loss, TX, plan))
    state, metrics = step(jshard.init_state(params, TX, plan), jshard.shard_batch(batch, plan))
    return state.params, metrics


def assert_as_on_one_device(loss, params, mesh, plain=None, **options):
    value, gradients = jax.jit(jax.value_and_grad(plain or loss))(params, X)
    new, metrics = one_step(loss, params, X, mesh, **options)
    np.testing.assert_allclose(metrics["loss"], value, rtol=1e-5)
    for old, now, gradient in zip(*map(jax.tree.leaves, (params, new, gradients)), strict=True):
        np.testing.assert_allclose(old - np.asarray(now), gradient, atol=2e-5)


@pytest.mark.parametrize("seed", [50013, 50332, 50352, 61136])
def test_layouts_that_xla_gets_wrong_never_reach_it(seed):
    Case(seed).check()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["bare", "in a call"])
def test_a_models_own_constraint_on_data_alone_is_right_beside_replicas(wrap):
    sizes = {"replica": 2, "data": 2, "model": 2}

    def loss(params, x, constrain=lambda x, _: x):
        def layer(x):
            hidden = constrain(jnp.tanh(x @ params["up"]), P("data", "model"))
            return constrain(hidden @ params["down"], P(("replica", "data"), "model"))

        return jnp.mean(wrap(layer)(x) * x)

    def constrain(x, spec):
        return jax.lax.with_sharding_constraint(x, NamedSharding(jshard.make_mesh(**sizes), spec))

    params, rules = {"up": random(8, 8), "down": random(8, 8, seed=1)}, {"down": P("model", None)}
    assert_as_on_one_device(lambda *a: loss(*a, constrain), params, sizes, loss, rules=rules)


@pytest.mark.parametrize("other", ["context", "expert"])
def test_a_constraint_with_its_axes_out_of_order_is_right(other):
    sizes = {"data": 2, other: 2, "model": 2}

    def loss(w, x, constrain=lambda x, *_: x):
        y = constrain(jnp.tanh(x), "data", other) @ constrain(jnp.tanh(w), other)
        return jnp.mean(jnp.sin(constrain(y, ("model", "data"), other)) * x)

    def constrain(x, *spec):
        mesh = jshard.make_mesh(**sizes)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    assert_as_on_one_device(lambda *a: loss(*a, constrain), random(8, 8), sizes, loss, zero=0)


@jax.custom_vjp
def kernel(x, gain):
    return jnp.tanh(x) * gain


kernel.defvjp(lambda *xs: (kernel(*xs), xs), lambda xs, g: jax.vjp(kernel.fun, *xs)[1](g))


def looping(x, gain):
    return jax.lax.fori_loop(0, 2, lambda _, y: jnp.tanh(y) * gain, x / 2)


@pytest.mark.parametrize(
    ("f", "remat", "is_checked"),
    [(kernel, None, False), (kernel.fun, "none", False), (looping, None, True)],
)
def test_a_shard_map_in_a_pipeline(f, remat, is_checked):
    sizes = {"stage": 2, "data": 4}
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data"), "check_vma": is_checked}

    def loss(params, x, f=jax.shard_map(f, mesh=jshard.make_mesh(**sizes), **specs)):  # noqa: B008
        y = jshard.run_layers(lambda p, x: f(x @ p["w"], p["gain"]), params["layers"], x)
        return jnp.mean(y * x)

    layers = [{"w": random(8, 8, seed=i, scale=0.4), "gain": random(8, seed=i)} for i in range(2)]
    options = {"microbatches": 4, "remat": remat}
    assert_as_on_one_device(loss, {"layers": layers}, sizes, lambda *a: loss(*a, f), **options)


class Sowing(nnx.Module):
    def __init__(self, w):
        self.inner = nnx.Dict(leaf=Inner(w))

    def __call__(self, x):
        return self.inner["leaf"](x)


class Inner(nnx.Module):
    def __init__(self, w):
        self.w = nnx.Param(w)

    def __call__(self, x):
        y = jnp.tanh(x @ self.w[...])
        self.sow(nnx.Intermediate, "penalty", jnp.mean(y**2))
        return y


@pytest.mark.parametrize(
    ("is_stack", "mesh", "options"),
    [
        (False, {"data": 8}, {"remat": "full"}),
        (True, {"data": 8}, {"stacked": "layers/**"}),
        (False, {"data": 4, "model": 2}, {}),
        (False, {"stage": 2, "data": 2}, {"microbatches": 4}),
        (True, {"stage": 2, "data": 2}, {"microbatches": 4, "stacked": "layers/**"}),
    ],
)
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
def test_what_a_layer_sows_reaches_the_loss(is_captured, is_stack, mesh, options):
    ws = random(4, 8, 8, scale=0.5)
    params = nnx.Dict(layers=Sowing(ws) if is_stack else nnx.List(map(Sowing, ws)))

    def run(params, x):
        return jshard.run_layers(lambda layer, x: layer(x), params.layers, x, independent_rows=True)

    def loss(params, x):
        if is_captured:
            y, sown = nnx.capture(run, nnx.Intermediate)(params, x)
        else:
            y, sown = run(params, x), nnx.pop(params, nnx.Intermediate)
        return jnp.mean(y * x) + jnp.ravel(jnp.array(jax.tree.leaves(sown))) @ jnp.arange(1.0, 5)

    def plain(params, x):
        y, total = x, 0
        for i, w in enumerate(jnp.array(jax.tree.leaves(params)).reshape(4, 8, 8), 1):
            y = jnp.tanh(y @ w)
            total += i * jnp.mean(y**2)
        return jnp.mean(y * x) + total

    mesh = {**mesh, "devices": jax.devices()[: np.prod([*mesh.values()])]}
    assert_as_on_one_device(loss, params, mesh, plain, **options)


@pytest.mark.parametrize("mesh", [{"data": 2}, {"stage": 2, "data": 1}])
def test_a_timestep_keeps_its_value_and_a_largest_value_is_the_largest(mesh):
    def loss(params, batch):
        y = jshard.run_layers(lambda p, x: x @ p["w"], params["layers"], batch["x"])
        assert y.dtype == jnp.bfloat16
        largest = {"t": batch["t"].max(), "below": -batch["t"].min().astype(int)}
        return jshard.Output(y.mean(), jax.tree.map(jshard.Max, largest))

    params = {"layers": [{"w": random(8, 8)}, {"w": random(8, 8)}]}
    batch = {"x": X, "t": np.roll(np.arange(982, 998, dtype=np.float32), 6)}
    mesh, options = mesh | {"devices": jax.devices()[:2]}, {"compute_dtype": "bfloat16"}
    _, metrics = one_step(loss, params, batch, mesh, microbatches=8, **options)
    assert (metrics["t"], metrics["below"]) == (997, -982)


def test_a_stock_embedding_and_a_frozen_copy_compute_in_the_compute_dtype():
    def model():
        return nnx.Sequential(nnx.Embed(8, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 8, rngs=nnx.Rngs(1)))

    def loss(models, ids):
        policy, reference = models["policy"](ids), models["reference"](ids)
        assert policy.dtype == jnp.bfloat16
        return jshard.Output(policy.mean(), {"gap": jnp.abs(policy - reference).max()})

    models = {"policy": model(), "reference": model()}
    options = {"compute_dtype": "bfloat16", "trainable": "policy/**"}
    new, metrics = one_step(loss, models, np.arange(8), {"data": 8}, **options)
    assert metrics["gap"] == 0
    jax.tree.map(np.testing.assert_array_equal, new["reference"], models["reference"])


def test_a_moving_average_is_not_rounded_as_a_frozen_copy_is():
    def loss(params, x):
        average = {"w": params["average"]["w"] * 0.9999}
        return jshard.Output((x @ params["model"]["w"]).mean(), updates={"average": average})

    params = {name: {"w": random(8, 8)} for name in ("model", "average")}
    new, _ = one_step(loss, params, X, {"data": 8}, compute_dtype="bfloat16", trainable="model/**")
    np.testing.assert_allclose(new["average"]["w"], params["average"]["w"] * 0.9999, rtol=1e-6)


def test_a_class_among_jshards_models_may_mix_tokens():
    class Mixing(SwiGLU):
        __module__ = "jshard.models.mixing"

        def __call__(self, x):
            return super().__call__(jnp.cumsum(x, 1))

    model, tokens = jshard.models.create("llama-tiny", layers=1), np.arange(16)[None]
    model.layers[0].mlp.__class__ = Mixing
    mesh = jshard.make_mesh(model=2, devices=jax.devices()[:2])
    plan = jshard.make_plan(model, mesh, jshard.models.rules("llama-tiny"))
    sharded = jax.jit(jshard.apply(lambda m, x: m(x), plan))(model, tokens)
    np.testing.assert_allclose(sharded, jax.jit(lambda m: m(tokens))(model), atol=1e-5)


def test_padding_and_filler_rows_are_not_routed():
    model = jshard.models.create("mixtral-tiny", layers=1)
    batch = {"tokens": np.arange(8)[None] + 3, "segments": np.repeat([[0, 1]], 4, 1)}
    batch["mask"] = np.array([[0, 0, 1, 0, 0, 1, 1, 1]], bool)
    padded = {name: np.pad(x, ((0, 1), (0, 8))) for name, x in batch.items()}
    loss = jax.jit(lambda batch: jshard.models.loss(model, batch, balancing=1.0, headroom=1e308))
    alone, among = loss(batch), loss(padded)
    assert alone.metrics["expert_load"].value.sum() == 8 * model.config.top_k
    np.testing.assert_allclose(among.value, alone.value, rtol=1e-6)
