"""What the GPU compiler makes of jshard's steps. Nothing here is timed."""

import collections
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jshard
import jshard.models
from jshard.hardware.runtime import WRITES_MATMULS_INTO_SLICES
from jshard.inspection.compiled.hlo import Module
from tests.inspection.gpus import GIB, exposed_share, faults, h100s, job, report

pytestmark = pytest.mark.cuda

ONE_GATHER = 6_738_415_616 * 2 * 7 / 8  # Llama-2-7B in bfloat16, as one of eight GPUs receives it


def attention_calls(hlo):
    """cuDNN's, or from jax 0.12, which cannot compile them with no GPU, their stand-ins."""
    if jax.__version_info__ < (0, 12):
        return collections.Counter(
            re.findall(r'call_target="__cudnn\$fmha\w*Softmax(Backward)?"', hlo)
        )
    calls = re.findall(r"custom-call\(.*attention_stand_in_(forward|backward)", hlo)
    return collections.Counter({"forward": "", "backward": "Backward"}[call] for call in calls)


@pytest.mark.each_jax
def test_llama2_7b_under_a_plain_jit():
    subject, tx = job(scan=True), optax.adamw(1e-4)
    step = jax.jit(jshard.make_train_step(jshard.models.loss, tx, subject.plan), donate_argnums=0)
    state = jshard.abstract_state(subject.create, tx, subject.plan)
    found = jshard.inspect(step, state, subject.batch_shapes)
    assert attention_calls(found.hlo).keys() == {"", "Backward"}
    assert re.search(r'bf16\[4096,11008\]\S* all-gather-start\(.*"is_sync":false', found.hlo)
    assert re.search(r"bf16\[512,11008\]\S* reduce-scatter(-start)?\(", found.hlo)
    assert "all-to-all" not in found.hlo
    assert {c.dtype for c in found.collectives if c.kind != "all-reduce"} == {"bf16"}
    assert exposed_share(found) <= 0.01


@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize("zero", [1, 3])
def test_llama2_7b_on_eight_h100s(zero, scan):
    found = report(zero=zero, scan=scan)
    assert exposed_share(found) <= 0.01
    assert found.peak_bytes <= (36 if scan and zero == 3 else 75) * GIB
    gathers = found.received_bytes("all-gather") / ONE_GATHER
    assert 1.9 < gathers <= 2 if zero == 3 else gathers == pytest.approx(1, abs=0.003)
    assert found.received_bytes("reduce-scatter") == pytest.approx(ONE_GATHER, rel=1e-4)
    assert found.received_bytes("all-reduce") < 100
    assert found.findings == found.not_understood == ()
    assert found.memory["optimizer_state"] == pytest.approx(2 * found.memory["weights"], rel=1e-6)
    # The 65 norms travel together, once each way.
    small = [c for c in found.collectives if c.bytes < 2**20 and c.kind != "all-reduce"]
    assert sum(c.count for c in small) <= 2


@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scanned"])
def test_with_one_microbatch_stage_2_is_stage_1s_program(scan):
    def lowered(zero):
        subject, tx = job(layers=3, zero=zero, scan=scan), optax.adamw(1e-4)
        state = jshard.abstract_state(subject.create, tx, subject.plan)
        return subject.jitted_step(tx).lower(state, subject.batch_shapes).as_text()

    assert lowered(1) == lowered(2) != lowered(3)


def test_a_scan_adds_only_the_copies_of_what_it_saves():
    scanned, unrolled = (report(layers=8, scan=scan, remat="matmuls") for scan in (True, False))
    saved = 8 * 2 * 4096 * (5 * 4096 + 2 * 11008) * 2
    copies = 2 * saved / jshard.HARDWARE["h100"].memory_bandwidth * 1e3
    assert scanned.step_ms - unrolled.step_ms < 1.25 * copies
    if WRITES_MATMULS_INTO_SLICES:
        assert scanned.step_ms < 1.02 * unrolled.step_ms
        computations = scanned.hlo.split("\n\n")
        into_stacks = [x for x in computations if x.startswith("%dynamic-slice-fusion")]
        updates = r"bf16\[8,2,4096,([\d,]+)\]\S* dynamic-update-slice\("
        widths = collections.Counter(re.findall(updates, "".join(into_stacks)))
        assert widths == {"11008": 2, "32,128": 2, "4096": 1}  # all but v, which cuDNN reads
    assert not re.search(r"bf16\[8,2,4096,[\d,]+\]\S* broadcast\(", scanned.hlo)
    assert re.search(r'bf16\[8,2,4096,11008\]\S* custom-call\(.*"AllocateBuffer"', scanned.hlo)


@pytest.mark.parametrize("mesh", [{"data": 1}, {"model": 8}], ids=str)
def test_a_stack_that_is_not_gathered_is_cast_one_layer_at_a_time(mesh):
    sizes = [report(mesh, layers=n, zero=0, scan=True, batch=2, seq=128) for n in (3, 9)]
    growth = (sizes[1].memory["temporaries"] - sizes[0].memory["temporaries"]) / 6
    layer = (4 * 4096 + 3 * 11008) * 4096 * 2 / mesh.get("model", 1)
    assert growth < 1.25 * layer  # its gradient, and no cast copy


def test_overlap_off_exposes_the_collectives_and_moves_the_same_bytes():
    found = report(scan=True, overlap=False)
    assert found.exposed_ms == pytest.approx(sum(c.ms for c in found.collectives), rel=0.01)
    assert found.received_bytes("reduce-scatter") == pytest.approx(ONE_GATHER, rel=1e-4)


@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scanned"])
def test_stage_3_holds_no_more_gathered_weights_as_the_model_deepens(scan):
    def growth(zero):
        sizes = [report(layers=n, zero=zero, scan=scan, batch=8, seq=128) for n in (2, 8)]
        return (sizes[1].memory["temporaries"] - sizes[0].memory["temporaries"]) / 6

    layer = (4 * 4096 + 3 * 11008) * 4096 * 2
    assert growth(3) < layer / 4  # A layer's share of the gradient is an eighth.
    assert growth(2) > layer * 3 / 4


@pytest.mark.parametrize(("zero", "scan"), [(0, False), (1, False), (1, True), (2, True)])
def test_microbatches_add_gradient_traffic_only_from_stage_2(zero, scan):
    one, four = (
        report(layers=2, zero=zero, scan=scan, batch=32, seq=512, microbatches=n) for n in (1, 4)
    )
    kind = "reduce-scatter" if zero else "all-reduce"
    ratio = four.received_bytes(kind) / one.received_bytes(kind)
    assert ratio == pytest.approx(4 if zero == 2 else 1, rel=1e-3)
    assert four.received_bytes("all-gather") == one.received_bytes("all-gather")
    assert {c.kind for c in four.collectives} == {c.kind for c in one.collectives}
    assert not [c for c in four.collectives if "s32" in c.dtype]
    assert faults(four) == (set() if zero else {"replicated-state"})


def test_the_reduction_dtype_is_the_users_choice():
    found = report(layers=1, seq=512, reduce_dtype="float32")
    assert {c.dtype for c in found.collectives if c.kind == "reduce-scatter"} == {"f32"}
    assert {c.dtype for c in found.collectives if c.kind == "all-gather"} == {"bf16"}


@pytest.mark.parametrize(
    ("remat", "forward"), [("full", 2), ("matmuls", 2), ("attention", 1), ("minimal", 1)]
)
@pytest.mark.each_jax
def test_remat_attention_runs_the_kernel_once(remat, forward):
    calls = attention_calls(report(layers=1, seq=512, remat=remat).hlo)
    assert calls == {"": forward, "Backward": 1}


def test_attention_is_sharded_by_batch_and_heads_with_no_gather():
    found = report({"data": 2, "model": 4}, model="llama3-8b", layers=1, batch=2, seq=2048, zero=0)
    module = Module(found.hlo)
    [forward, _] = [x for x in module.entry.instructions if re.search("fmha|threefry", x.target)]
    shapes = [x.arrays[0].shape for x in forward.operands]
    assert shapes == [(1, 2048, 8, 128), (1, 2048, 2, 128), (1, 2048, 2, 128)]
    # Only the residual stream is gathered: no q, k or v, no logits and no embedding.
    gathers = [c for c in found.collectives if c.kind == "all-gather"]
    sizes = [c.bytes // c.arrays for c in gathers for _ in range(c.count * c.arrays)]
    stream = 2048 * 4096 * 2
    others = [size for size in sizes if size not in (stream, stream // 2)]  # whole, or by halves
    assert others == [stream // 4] * 4  # the head's chunks
    assert not [
        c
        for c in found.collectives
        if c.kind == "all-reduce" and c.axes == ("model",) and c.bytes > 2**20
    ]


def unmodified_report(loss_fn, params, rows, **options):
    tx = optax.adam(1e-3)
    plan = jshard.make_plan(params, h100s(data=8), compute_dtype="bfloat16", **options)
    batch = jshard.shard_batch(jax.ShapeDtypeStruct((rows, 4096), jnp.float32), plan)
    step = jshard.make_train_step(loss_fn, tx, plan)
    return jshard.inspect(step, jshard.abstract_state(params, tx, plan), batch)


def mlp_block(x, w):
    return x + jax.nn.gelu(x @ w["up"]) @ w["down"], None


def mlp_shapes(*layers):
    shapes = {"up": (4096, 8192), "down": (8192, 4096)}
    return {k: jax.ShapeDtypeStruct((*layers, *shape), jnp.float32) for k, shape in shapes.items()}


def unrolled_loss(layers, x):
    for w in layers:
        x, _ = mlp_block(x, w)
    return jnp.mean(x.astype(jnp.float32) ** 2)


@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scanned"])
def test_an_unmodified_model_is_overlapped_by_make_train_step_alone(scan):
    def scanned_loss(stack, x):
        return unrolled_loss([], jax.lax.scan(mlp_block, x, stack)[0])

    params = mlp_shapes(16) if scan else [mlp_shapes()] * 16
    found = unmodified_report(scanned_loss if scan else unrolled_loss, params, rows=8 * 8192)
    assert exposed_share(found) <= 0.01
    assert found.findings == ()


def test_a_loss_that_couples_its_rows_still_reduces_once_a_step():
    def loss_fn(layers, x):
        for w in layers:
            x, _ = mlp_block((x - x.mean(0)) / x.std(0), w)
        return unrolled_loss([], x)

    found = unmodified_report(loss_fn, [mlp_shapes()] * 2, rows=4096, zero=1, microbatches=4)
    assert found.received_bytes("reduce-scatter") == 4 * 4096 * 8192 * 2 * 7 / 8


@pytest.mark.parametrize(
    ("mesh", "flags", "most"),
    [
        ({"data": 8}, {"model": "gpt2-xl", "batch": 64, "seq": 1024}, 0.01),
        ({"replica": 4, "data": 8}, {"batch": 64}, 0.03),
    ],
    ids=["gpt2-xl", "hybrid"],
)
def test_other_layouts(mesh, flags, most):
    found = report(mesh, scan=True, **flags)
    assert exposed_share(found) <= most
    assert found.findings == found.not_understood == ()


@pytest.mark.parametrize("model", ["llama3-8b", "llama3-70b"])
def test_overlap_shortens_a_tensor_parallel_step(model):
    on, off = (
        report({"data": 8, "model": 8}, model=model, seq=8192, scan=True, overlap=overlap)
        for overlap in (True, False)
    )
    assert on.step_ms < 0.85 * off.step_ms
    assert (faults(on), on.not_understood) == (set(), ())
    assert on.fits


def test_a100s_need_the_compiler_options():
    mesh = jshard.make_mesh(data=8, devices=jshard.absent_devices("a100", 8))
    params, tx = [mlp_shapes()] * 8, optax.sgd(0.1)
    plan = jshard.make_plan(params, mesh, compute_dtype="bfloat16")
    batch = jshard.shard_batch(jax.ShapeDtypeStruct((8 * 8192, 4096), jnp.float32), plan)
    step, state = (
        jshard.make_train_step(unrolled_loss, tx, plan),
        jshard.abstract_state(params, tx, plan),
    )
    plain, tuned = (
        jshard.inspect(jax.jit(step, compiler_options=options), state, batch).exposed_ms
        for options in (None, jshard.compiler_options(plan))
    )
    assert tuned < plain / 3


@pytest.mark.parametrize("zero", [0, 1])
def test_the_one_reduction_of_a_step_hides_behind_its_last_microbatch(zero):
    layers = [mlp_shapes()] * 8  # Nothing follows the first layer's gradients, at any depth.
    found = unmodified_report(unrolled_loss, layers, rows=3 * 8 * 8192, zero=zero, microbatches=3)
    sums = [c for c in found.collectives if c.kind != "all-gather"]
    assert sum(c.exposed_ms for c in sums) < 0.25 * sum(c.ms for c in sums)
