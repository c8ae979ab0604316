"""Convolutions in the layouts that XLA partitions wrongly when it is left alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jshard
from tests.helpers import assert_close, random

LAYOUT = ("NHWC", "HWIO", "NHWC")
SGD = optax.sgd(1.0)


def mesh_of(data, model=1):
    return jshard.make_mesh(data=data, model=model, devices=jax.devices()[: data * model])


def convolve(x, kernel, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=LAYOUT, **options
    )


def assert_same_gradients(layer, kernel, images, mesh, spec=None, through="step", tx=SGD):
    """`layer(x, kernel)` on images laid out as `spec`. The gain's gradient tests the image's."""
    params = {"kernel": random(*kernel, scale=0.3), "gain": random(images[-1])}
    x = random(*images)

    def loss(params, x, spec=None):
        x = x * params["gain"]
        x = x if spec is None else lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        return jnp.mean(jnp.sin(layer(x, params["kernel"])))

    plan = jshard.make_plan(params, mesh, {}, zero=0)
    state, batch = jshard.init_state(params, tx, plan), jshard.shard_batch(x, plan)
    sharded = functools.partial(loss, spec=spec)
    if through == "apply":
        actual = jax.jit(jax.grad(jshard.apply(sharded, plan)))(state.params, batch)
    else:
        state, _ = jax.jit(jshard.make_train_step(sharded, tx, plan))(state, batch)
        actual = jax.tree.map(np.subtract, params, jax.device_get(state.params))
    assert_close(actual, jax.jit(jax.grad(loss))(params, x), 2e-6)


def max_pool(x, kernel):
    window, strides = (1, 3, 3, 1), (1, 2, 2, 1)
    return lax.reduce_window(convolve(x, kernel), -jnp.inf, lax.max, window, strides, "SAME")


KINDS = {
    "plain": convolve,
    "strided": functools.partial(convolve, strides=(2, 2)),
    "dilated": functools.partial(convolve, rhs_dilation=(2, 2)),
    "transposed": functools.partial(convolve, padding=[(2, 1)] * 2, lhs_dilation=(2, 2)),
    "grouped": lambda x, kernel: convolve(x, kernel[:, :, :2], feature_group_count=2),
    "pooled": max_pool,
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_split_by_pixel(kind):
    assert_same_gradients(KINDS[kind], (3, 3, 4, 4), (4, 8, 8, 4), mesh_of(2, 2), P(None, "model"))


@pytest.mark.parametrize(("pick", "through"), [(lax.max, "step"), (lax.min, "apply")])
def test_pooling_whose_windows_overlap_two_shards(pick, through):
    def layer(x, gain):
        start = -np.inf if pick is lax.max else np.inf
        return gain * lax.reduce_window(x, start, pick, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")

    assert_same_gradients(layer, (4,), (4, 8, 8, 4), mesh_of(2, 2), P("data", "model"), through)


def test_an_image_split_by_pixel_and_by_channel():
    spec = P(None, "model", None, "data")
    assert_same_gradients(convolve, (3, 3, 4, 4), (4, 8, 8, 4), mesh_of(2, 2), spec, "apply")


def by_example(x, kernel):
    kernels = kernel * (1 + x.mean((1, 2, 3))).reshape(-1, 1, 1, 1, 1)
    return jax.vmap(convolve)(x[:, None], kernels)


@pytest.mark.parametrize(
    ("kernel", "mesh"),
    [
        ((1, 1, 4, 4), (4, 1)),
        ((1, 1, 1, 4), (4, 1)),
        ((1, 1, 1, 1), (4, 2)),
        ((3, 3, 2, 4), (2, 2)),
    ],
)
def test_a_kernel_for_each_example(kernel, mesh):
    assert_same_gradients(by_example, kernel, (4, 4, 4, kernel[2]), mesh_of(*mesh))


def test_grouped_channels_split_over_the_model_axis():
    layer, spec = functools.partial(convolve, feature_group_count=2), P("data", None, None, "model")
    assert_same_gradients(layer, (1, 1, 4, 8), (4, 4, 4, 8), mesh_of(2, 2), spec)


with_jvp = jax.custom_jvp(by_example)
with_jvp.defjvp(functools.partial(jax.jvp, by_example))
with_vjp = jax.custom_vjp(by_example)
with_vjp.defvjp(functools.partial(jax.vjp, by_example), lambda pull, y: pull(y))


def in_branch(x, kernel):
    return lax.cond(x.max() > 0, by_example, lambda x, _: x[:, None], x, kernel)


def in_scan(x, kernel):
    return lax.scan(lambda x, _: (by_example(x, kernel)[:, 0], None), x, None, 2)[0]


@pytest.mark.parametrize("through", ["step", "apply"])
@pytest.mark.parametrize(
    "layer",
    [in_branch, in_scan, jax.checkpoint(by_example), with_jvp, with_vjp],
    ids=["cond", "scan", "remat", "custom_jvp", "custom_vjp"],
)
def test_a_convolution_inside_another_operation(layer, through):
    assert_same_gradients(layer, (1, 1, 4, 4), (4, 4, 4, 4), mesh_of(4), through=through)


def test_a_convolution_in_a_branch_on_explicit_axes():
    def layer(x, kernel):
        run = functools.partial(convolve, kernel=kernel, feature_group_count=2)
        return lax.cond(x.max() > 0, run, lambda x: x, x)

    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    assert_same_gradients(layer, (1, 1, 2, 4), (4, 4, 4, 4), mesh)


def test_a_depthwise_convolution_leaves_the_batch_split():
    params = {"kernel": random(3, 3, 1, 4)}
    plan = jshard.make_plan(params, mesh_of(4), {}, zero=0)
    run = jshard.apply(lambda p, x: convolve(x, p["kernel"], feature_group_count=4), plan)
    compiled = jax.jit(run).lower(params, jshard.shard_batch(random(4, 4, 4, 4), plan)).compile()
    assert compiled.output_shardings.shard_shape((4, 4, 4, 4)) == (1, 4, 4, 4)
    assert "all-" not in compiled.as_text()
