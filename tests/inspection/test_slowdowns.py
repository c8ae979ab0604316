"""A step that is slow, or whose time cannot be told, never has "nothing found"."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import pallas
from jax.experimental.pallas import triton
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu

import jshard
import jshard.nn
from jshard.hardware import runtime
from tests.inspection.gpus import array, h100s
from tests.inspection.test_findings import codes, pin

# Triton's is the one backend whose kernels can declare a cost on both versions of jax.
IS_DEPRECATED = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
pytestmark = [pytest.mark.cuda, pytest.mark.each_jax, IS_DEPRECATED]

H100 = jshard.HARDWARE["h100"]


def doubled(x, name="doubled", flops=None):
    def kernel(source, target):
        target[...] = source[...] * 2

    rows = pallas.BlockSpec((64, 256), lambda i: (i, 0))
    cost = flops and pallas.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=1)
    options = {"name": name, "cost_estimate": cost, "compiler_params": triton.CompilerParams()}
    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(x) // 64,)
    call = pallas.pallas_call(kernel, like, grid=grid, in_specs=[rows], out_specs=rows, **options)
    return call(x)


def on_one_gpu(function):
    """Pallas takes the kind of GPU from the mesh of a `shard_map`."""
    mesh = h100s(data=1)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    return jshard.inspect(mapped, array(mesh, (1024, 256)))


def test_each_kernel_is_priced_by_the_cost_that_it_declares():
    found = on_one_gpu(lambda x: doubled(doubled(x, "a", 10**12), "b", 3 * 10**12))
    assert found.compute_ms["pallas"] == pytest.approx(4e12 / H100.matmul_flops * 1e3, rel=0.01)
    assert found.findings == found.not_understood == ()


def test_a_kernel_that_declares_none_leaves_the_time_unknown():
    found = on_one_gpu(lambda x: doubled(doubled(x, "a", 10**12)))
    assert [finding.code for finding in found.findings] == ["unknown-time"]
    assert found.sustained_step_ms is None
    assert "time is unknown" in str(found)


def mosaic_matmul(x):
    tiles = hopper_matmul_mgpu.TuningConfig(128, 64, 64, max_concurrent_steps=2)
    return hopper_matmul_mgpu.matmul(x, x[:256], None, tiles)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:jax")
@pytest.mark.parametrize("kernel", [functools.partial(doubled, flops=10**11), mosaic_matmul])
def test_a_kernel_under_shard_map_compiles_in_a_zero_step(kernel):
    mesh, both_ways = h100s(data=2), jax.custom_vjp(lambda x: kernel(x))
    both_ways.defvjp(lambda x: (kernel(x), None), lambda _, y: (kernel(y),))
    split = jax.P("data")
    on_shards = jax.shard_map(
        both_ways, mesh=mesh, in_specs=split, out_specs=split, check_vma=False
    )

    def loss(params, x):
        return jnp.square(on_shards(x @ params[0]) @ params[1]).astype("float32").mean()

    params, tx = [jax.ShapeDtypeStruct((256, 256), "float32")] * 2, optax.sgd(0.1)
    plan = jshard.make_plan(params, mesh, compute_dtype="bfloat16", zero=3)
    batch = jshard.shard_batch(jax.ShapeDtypeStruct((2048, 256), "float32"), plan)
    step, state = jshard.make_train_step(loss, tx, plan), jshard.abstract_state(params, tx, plan)
    found = jshard.inspect(step, state, batch)
    assert ("unknown" if kernel is mosaic_matmul else "pallas") in found.compute_ms
    assert {c.origin for c in found.collectives if c.kind == "all-gather"} == {"0", "1"}


def test_a_long_wait_names_its_collective():
    mesh = h100s(data=8)
    w = array(mesh, (16384, 16384), "data")
    [finding] = jshard.inspect(lambda w, x: x @ pin(w, mesh), w, array(mesh, (64, 16384))).findings
    assert (finding.code, "all-gather at" in finding.places[0]) == ("long-wait", True)
    assert codes(lambda w, x: x @ pin(w, mesh), w, array(mesh, (2**17, 16384), "data")) == set()


def attention_report(attend, head_dim, card="h100", dtype=jnp.bfloat16):
    mesh = jshard.make_mesh(devices=jshard.absent_devices(card, 1))
    weights = {"w": array(mesh, (1,))}
    plan = jshard.make_plan(weights, mesh, recognize=False)
    planned = jshard.apply(lambda _, q: attend(q, q, q), plan)
    gradient = jax.grad(lambda q: planned(weights | {"w": q[0, 0, 0, :1]}, q).sum())
    return jshard.inspect(gradient, array(mesh, (1, 2048, 4, head_dim), dtype=dtype))


OURS = functools.partial(jshard.nn.attention, causal=True)


@pytest.mark.parametrize(
    ("attend", "head_dim", "card", "is_fused"),
    [
        (OURS, 256, "h100", True),
        (OURS, 256, "a100", False),
        (functools.partial(jax.nn.dot_product_attention, is_causal=True), 64, "h100", False),
    ],
)
def test_attention_off_the_fused_kernel(attend, head_dim, card, is_fused):
    found = attention_report(attend, head_dim, card)
    assert {x.code for x in found.findings} - {"fp32-matmul"} == (
        set() if is_fused else {"unfused-attention"}
    )
    assert ("attention" in found.compute_ms, found.host_synchronizations) == (is_fused, 0)


def test_a_ragged_dot_that_runs_as_a_dense_matmul():
    mesh = h100s(data=1)
    arguments = (
        array(mesh, (4096, 256)),
        array(mesh, (16, 256, 256)),
        array(mesh, (16,), dtype="i4"),
    )
    assert codes(jax.lax.ragged_dot, *arguments) == {"dense-ragged-dot"}


def test_a_users_own_step_that_this_jax_gets_wrong():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    layer = jax.checkpoint(lambda x, w: (jnp.sin(x @ w), None), policy=policy)
    mesh = h100s(data=1)
    gradient = jax.grad(lambda stack, x: jax.lax.scan(layer, x, stack)[0].sum())
    found = codes(gradient, array(mesh, (4, 256, 256)), array(mesh, (256, 256)))
    assert found == ({"wrong-slice"} if runtime.MISPLACES_HOST_SLICES else set())


def test_many_communicators_are_held_against_the_memory_that_jax_leaves():
    mesh = h100s(replica=2, data=2, model=2)

    def notes(*groupings):
        def sums(x):
            for axes in groupings:
                x = jnp.sin(x) + jax.lax.psum(x, axes)
            return x

        split = jax.P(mesh.axis_names)
        step = jax.shard_map(sums, mesh=mesh, in_specs=split, out_specs=split)
        return " ".join(jshard.inspect(step, array(mesh, (64,), mesh.axis_names)).notes)

    assert "NCCL" not in notes("data", "model")
    assert "4 NCCL communicators" in notes("data", "model", "replica", ("data", "model"))
