"""Models that know nothing of jshard."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import assert_close, regression_batches, sharded_run, share

DECAYING = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))
RULES = {"**/kernel": P(None, "model")}


def mesh():
    return jshard.make_mesh(data=4, model=2)


def squared_error(prediction, batch):
    return jnp.mean((prediction - batch["y"]) ** 2)


def halves(batch):
    return [jax.tree.map(lambda x, i=i: x[i::2], batch) for i in range(2)]


def apply_mean_gradient(params, gradients):
    return jax.tree.map(lambda p, a, b: p - 0.1 * ((a + b) / 2 + 0.5 * p), params, *gradients)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(32, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.second = nnx.Linear(32, 32, rngs=rngs)
        self.offset = jnp.ones(32)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x)))) + self.offset


def nnx_loss(model, batch):
    return squared_error(model(batch["x"]), batch)


@pytest.mark.parametrize(("zero", "as_state"), [(1, False), (3, False), (2, True)])
def test_nnx_with_dropout_and_batch_norm_over_microbatches(zero, as_state):
    model, batches = NnxNet(nnx.Rngs(0)), regression_batches()
    graph, params = nnx.split(model)

    def loss_fn(params, batch):
        return nnx_loss(nnx.merge(graph, params) if as_state else params, batch)

    params = params if as_state else model
    plan = jshard.make_plan(params, mesh(), RULES, zero=zero, microbatches=2)
    _, state = sharded_run(loss_fn, params, DECAYING, batches, plan)

    gradient = nnx.jit(nnx.grad(nnx_loss))
    for batch in batches:
        gradients = [gradient(model, half) for half in halves(batch)]
        nnx.update(model, apply_mean_gradient(nnx.state(model, nnx.Param), gradients))
    assert model.dropout.rngs.count[...] == 6
    assert_close(state.params, model)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False, momentum=0.9)(linen.Dense(32)(x))
        return linen.Dense(32)(linen.Dropout(0.5, deterministic=False)(x))


def linen_loss(variables, batch, key):
    y, updates = LinenNet().apply(
        variables, batch["x"], rngs={"dropout": key}, mutable="batch_stats"
    )
    return jshard.Output(squared_error(y, batch), updates=updates)


@pytest.mark.parametrize("zero", [0, 3])
def test_linen_with_dropout_and_batch_norm_over_microbatches(zero):
    batches, rng = regression_batches(), jax.random.key(7)
    variables = LinenNet().init(jax.random.key(0), batches[0]["x"])
    plan = jshard.make_plan(variables, mesh(), RULES, zero=zero, microbatches=2)
    _, state = sharded_run(linen_loss, variables, DECAYING, batches, plan, rng=rng)

    def plain_loss(params, variables, batch, key):
        output = linen_loss({**variables, "params": params}, batch, key)
        return output.loss, output.updates

    gradient = jax.jit(jax.grad(plain_loss, has_aux=True))
    for step, batch in enumerate(batches):
        gradients = []
        for i, half in enumerate(halves(batch)):
            key = jax.random.fold_in(jax.random.fold_in(rng, step), i)
            found, updates = gradient(variables["params"], variables, half, key)
            variables, gradients = {**variables, **updates}, [*gradients, found]
        variables["params"] = apply_mean_gradient(variables["params"], gradients)
    assert_close(state.params, variables)


class Tied(nnx.Module):
    def __init__(self):
        self.a = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
        self.b = nnx.Linear(32, 32, rngs=nnx.Rngs(1))
        self.b.kernel = self.a.kernel

    def __call__(self, x):
        return self.b(jnp.tanh(self.a(x)))


def test_a_shared_nnx_variable_stays_one_weight():
    batches, model = regression_batches(), Tied()
    plan = jshard.make_plan(Tied, mesh(), RULES)
    _, state = sharded_run(nnx_loss, Tied, optax.sgd(0.1), batches, plan)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for batch in batches:
        optimizer.update(model, nnx.grad(nnx_loss)(model, batch))
    assert_close(state.params, model)
    with pytest.raises(jshard.ShardingError, match="b/kernel is tied to a/kernel"):
        jshard.init_state(Tied, optax.sgd(0.1), jshard.make_plan(jax.eval_shape(Tied), mesh()))


def annotated_linear(rngs):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    return nnx.Linear(32, 32, kernel_init=init, rngs=rngs)


def test_nnx_annotations_are_followed_after_overrides_and_rules():
    def init():
        return nnx.Sequential(*(annotated_linear(nnx.Rngs(i)) for i in range(3)))

    plan = jshard.make_plan(
        init, mesh(), {"layers/1/kernel": P("model", None)}, {"layers/0/*": P()}
    )
    losses, state = sharded_run(nnx_loss, init, optax.sgd(0.1), regression_batches(1) * 2, plan)
    shards = [layer.kernel[...].addressable_shards[0].data.shape for layer in state.params.layers]
    assert shards == [(8, 32), (16, 8), (8, 16)]
    assert losses[1] < losses[0]


def test_a_stack_is_inferred_from_nnx_metadata():
    class Stacked(nnx.Module):
        def __init__(self):
            stack = nnx.vmap(transform_metadata={nnx.PARTITION_NAME: "layers"})
            keys = jax.random.split(jax.random.key(0), 8)
            self.blocks = stack(lambda key: annotated_linear(nnx.Rngs(key)))(keys)
            self.head = nnx.Linear(32, 32, rngs=nnx.Rngs(1))

    plan = jshard.make_plan(Stacked, mesh())
    assert {p.path: p.stored for p in plan.placements if p.stacked} == {
        "blocks/bias": P(None, "data"),
        "blocks/kernel": P(None, "data", "model"),
    }


class LinenBlock(linen.Module):
    mesh: jax.sharding.Mesh

    @linen.compact
    def __call__(self, x, _):
        init = linen.with_partitioning(
            linen.initializers.lecun_normal(), (None, "model"), self.mesh
        )
        return jnp.tanh(linen.Dense(32, kernel_init=init)(x)), None


class LinenStack(linen.Module):
    mesh: jax.sharding.Mesh

    @linen.compact
    def __call__(self, x):
        scanned = linen.scan(
            LinenBlock,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=4,
            metadata_params={linen.PARTITION_NAME: None},
        )
        return scanned(self.mesh)(x, None)[0]


def test_an_override_beats_a_linen_box_in_a_scan():
    model, [batch] = LinenStack(mesh()), regression_batches(1)
    variables = jax.jit(model.init)(jax.random.key(0), batch["x"])

    def loss_fn(variables, batch):
        return squared_error(model.apply(variables, batch["x"]), batch)

    tx = optax.sgd(0.1)
    plan = jshard.make_plan(variables, mesh(), {}, {"params/*/*/Dense_0/kernel": P("model", None)})
    _, state = sharded_run(loss_fn, variables, tx, [batch], plan)
    gradient = jax.jit(jax.grad(loss_fn))(variables, batch)
    assert_close(state.params, jax.tree.map(lambda p, g: p - 0.1 * g, variables, gradient))
    bias, kernel = jax.tree.leaves(state.params)
    assert (share(bias), kernel.addressable_shards[0].data.shape) == (4, (4, 16, 8))
    traced = str(jax.make_jaxpr(jshard.make_train_step(loss_fn, tx, plan))(state, batch))
    assert "spec=P('model',)" in traced
    assert "spec=P(None, 'model')" not in traced


@pytest.mark.parametrize("scanned", [False, True])
def test_run_layers_keeps_what_a_layer_writes(scanned):
    def build(key):
        return NnxNet(nnx.Rngs(key))

    keys, x = jax.random.split(jax.random.key(0), 2), regression_batches(1)[0]["x"]
    layers = jax.vmap(build)(keys) if scanned else [build(key) for key in keys]
    found = jshard.run_layers(lambda layer, x: layer(x), layers, x, remat="full")
    first, second = map(build, keys)
    np.testing.assert_allclose(found, second(first(x)), atol=1e-5)
    last = jax.tree.map(lambda x: x[1], layers) if scanned else layers[1]
    assert_close(last, second)


class Transformed(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.blocks = nnx.vmap(lambda key: NnxNet(nnx.Rngs(key)))(keys)

    @nnx.jit
    def __call__(self, x):
        block = nnx.remat(lambda x, net: net(x))
        return nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)


def test_nnx_transforms_inside_the_loss():
    batches, model, tx = regression_batches(2), Transformed(), optax.sgd(0.1)
    plan = jshard.make_plan(Transformed, mesh(), RULES, stacked="blocks/**")
    _, state = sharded_run(nnx_loss, Transformed, tx, batches, plan)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for batch in batches:
        optimizer.update(model, nnx.grad(nnx_loss)(model, batch))
    assert_close(state.params, model)


def test_a_frozen_stack_that_nnx_hands_back_is_not_gathered_whole():
    plan = jshard.make_plan(Transformed, mesh(), stacked="blocks/**", trainable="**/bias")
    tx, [batch] = optax.sgd(0.1), regression_batches(1)
    step = jax.jit(jshard.make_train_step(nnx_loss, tx, plan))
    state = jshard.init_state(Transformed, tx, plan)
    gathered = re.findall(r"(f32\S+]).* all-gather\(", step.lower(state, batch).compile().as_text())
    assert "f32[32,32]" in gathered
    assert "f32[3,32,32]" not in gathered
    assert_close(
        step(state, batch)[0].params.blocks.first.kernel, Transformed().blocks.first.kernel, 1e-6
    )
