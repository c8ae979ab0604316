import functools
import importlib.metadata
import os
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

import jshard
from jshard.hardware import compile_only, runtime
from jshard.hardware.capabilities import (
    check_card,
    default_dtype,
    has_flash_attention,
    has_packed_attention,
)
from jshard.hardware.compile_only import absent_gpu_options
from jshard.hardware.memory import claim_memory_share, planned_memory, usable_memory
from jshard.hardware.profiles import hardware_for, hardware_of
from jshard.inspection.compiled import compiling
from jshard.models.finetuning import solving
from jshard.models.finetuning.devices import target_hardware, target_mesh
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.models.finetuning.job import make_job
from jshard.nn.self_attention import causal_attention
from jshard.sharding.scope import following
from jshard.solver import solve as solve_module
from tests.hardware.fakes import GIB, attached
from tests.inspection.gpus import array, h100s
from tests.solver import cases

H100 = jshard.HARDWARE["h100"]
SMALL = {"model": "llama3.2-1b", "layers": 1, "batch": 2, "seq": 256}


@pytest.fixture(autouse=True)
def no_share_given(monkeypatch):
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.setenv(name, "")


def named_job(name, **flags):
    mesh = AbstractMesh((1, 2, 1), ("replica", "data", "model"))
    return make_job(JobFlags(**flags), mesh, hardware=jshard.HARDWARE[name])


def compiled_job(name, count=2, **flags):
    mesh = jshard.make_mesh(data=-1, devices=jshard.absent_devices(name, count))
    return make_job(JobFlags(**{**SMALL, **flags}), mesh)


# The data sheets' TFLOP/s for FP8, 32 bits and 64 bits. A card with no FP8 has its 16-bit rate.
@pytest.mark.parametrize(
    ("name", "sheet"),
    [
        ("t4", (65, 8.1, 0.254)),
        ("l4", (242, 60, 0.473)),
        ("l40s", (733, 183, 1.43)),
        ("a100-40gb", (312, 156, 19.5)),
        ("gh200", (1979, 494, 67)),
    ],
)
def test_rates_by_width_keep_the_data_sheets_ratios(name, sheet):
    card = jshard.HARDWARE[name]
    peaks = [card.matmul_rate(bits) / card.matmul_flops * card.peak_flops for bits in (8, 32, 64)]
    peaks[0] *= 2 / 1.75 if card.has_fp8 else 1  # FP8 reaches less of its peak.
    assert peaks == pytest.approx([x * 1e12 for x in sheet], rel=0.02)
    assert card.matmul_rate(16) == card.matmul_flops


@pytest.mark.parametrize(
    ("kind", "capability", "name", "dtype", "is_flash"),
    [
        ("Tesla T4", "7.5", "t4", "float16", False),
        ("Tesla V100-SXM2-16GB", "7.0", None, "float16", False),
        ("A100-SXM4-40GB", "8.0", "a100-40gb", "bfloat16", True),
        ("GRID A100X-40C", "8.0", None, "bfloat16", True),
        ("NVIDIA GH200 120GB", "9.0", "gh200", "bfloat16", True),
        ("NVIDIA GeForce RTX 5090", "12.0", None, "bfloat16", True),
        ("AMD Instinct MI300X", "gfx942", None, "bfloat16", False),
    ],
)
def test_defaults_follow_an_attached_card(kind, capability, name, dtype, is_flash):
    [device] = attached(kind, capability)
    assert hardware_of(device) == jshard.HARDWARE.get(name)
    assert (default_dtype(device), has_flash_attention(device)) == (dtype, is_flash)


def test_a_named_card_sets_the_dtype_and_refuses_or_reports_what_it_lacks():
    assert named_job("t4").plan.compute_dtype == jnp.float16
    assert named_job("l4").plan.compute_dtype == jnp.bfloat16
    with pytest.raises(jshard.ShardingError, match=r"no bfloat16\. Use --dtype float16"):
        named_job("t4", dtype="bfloat16")
    assert "has no FP8" in str(named_job("a10g", fp8=True).plan)
    assert "has no FP8" not in str(named_job("l4", fp8=True).plan)
    with pytest.warns(jshard.ShardingWarning, match="has no FP8"):
        check_card(attached("NVIDIA A10G", "8.6")[0], "bfloat16", fp8=True)


def test_a_card_with_no_profile_keeps_its_own_memory_and_capability():
    devices = attached("Tesla V100-SXM2-16GB", "7.0", count=4, limit=12 * GIB)
    with pytest.warns(jshard.ShardingWarning, match="no profile of the Tesla V100"):
        found = hardware_for(devices)
    assert (found.memory_bytes, found.gpus_per_host, found.has_bfloat16) == (16 * GIB, 4, False)


@pytest.mark.parametrize("process_each", [False, True])
@pytest.mark.parametrize("named", [None, "h100"])
def test_auto_reads_the_attached_memory_and_hosts(monkeypatch, process_each, named):
    devices = attached("NVIDIA L4", "8.9", count=8, hosts=2, process_each=process_each)
    monkeypatch.setattr(solving, "devices_of", lambda mesh: devices)
    job = named_job("l4")
    flags, batch = JobFlags(auto_hardware=named), {"tokens": jnp.zeros((2, 8), jnp.int32)}
    request = solving.request_for(flags, job.loss, job.create, batch, job.plan.mesh, None, {}, {})
    assert (request.hardware.name, request.hardware.gpus_per_host) == (named or "l4", 4)
    assert 18 * GIB < request.memory < 20 * GIB


def test_one_share_serves_the_run_and_the_plan(monkeypatch):
    claim_memory_share()
    share = float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"])
    assert usable_memory(H100) == int(H100.memory_bytes * share) > 0.9 * H100.memory_bytes
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    assert planned_memory(usable_memory(H100)) < usable_memory(H100) == H100.memory_bytes // 2
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "90%")
    with pytest.raises(jshard.ShardingError, match="90% is not a share"):
        claim_memory_share()


def solved(hardware, **settings):
    batch, mesh = cases.shape(16384, 4096), cases.mesh(data=1)
    arguments = cases.mlp_loss, cases.mlp_shapes(4096, 16384), batch, mesh
    return jshard.solve(*arguments, hardware=hardware, compute_dtype="bfloat16", **settings)


def test_solve_plans_within_the_share_that_the_run_will_have(monkeypatch):
    assert solved("h100").prediction.memory_limit == pytest.approx(0.85 * H100.memory_bytes)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    assert 0.45 < solved("h100").prediction.memory_limit / H100.memory_bytes < 0.5
    monkeypatch.setattr(solve_module, "devices_of", lambda mesh: attached("NVIDIA L4", "8.9"))
    assert 18 * GIB < solved("h100").prediction.memory_limit < 20 * GIB


@pytest.mark.parametrize(("name", "has_fp8"), [("a100", False), ("h100", True)])
def test_the_solver_gains_from_fp8_only_on_a_card_that_has_it(name, has_fp8):
    plain, fp8 = (solved(name, fp8=x).prediction.step_ms for x in (False, ["up", "down"]))
    assert fp8 < 0.8 * plain if has_fp8 else fp8 >= plain


def test_hosts_of_any_size_and_no_cluster_past_the_limit():
    cluster = ClusterFlags(hardware="l40s", gpus_per_host=6)
    assert target_hardware(cluster).gpus_per_host == target_mesh(JobFlags(), cluster).size == 6
    assert target_hardware(ClusterFlags(gpus_per_host=4)).name == "h100"
    for flags, devices in ((JobFlags(), 4 * 10**9), (JobFlags(mesh="data=4000000000"), None)):
        with pytest.raises(jshard.ShardingError, match="over the limit"):
            target_mesh(flags, ClusterFlags("h100", devices))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["t4", "l4", "a10g", "l40s", "rtx4090", "a100-40gb", "gh200"])
def test_a_step_compiles_for_each_card_with_what_it_has(name):
    card = jshard.HARDWARE[name]
    report = compiled_job(name, fp8=True, model="llama-tiny").inspect()
    assert report.fits
    assert ("attention" in report.compute_ms) == card.has_bfloat16 == ("bf16[" in report.hlo)
    assert ("__cublas$lt$matmul$f8" in report.hlo) == card.has_fp8
    assert any("has no FP8" in note for note in report.notes) != card.has_fp8


@pytest.mark.cuda
def test_compile_only_hosts_are_read_from_the_devices():
    def gather_ms(per_host):
        devices = jshard.absent_devices("h100", 8, gpus_per_host=per_host)
        mesh = jshard.make_mesh(data=8, devices=devices)
        whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))
        return jshard.inspect(whole, array(mesh, (2**28,), "data")).exposed_ms

    ratio = H100.host_bandwidth / (2 * H100.network_bandwidth)
    assert gather_ms(2) / gather_ms(8) == pytest.approx(ratio, rel=0.05)


@pytest.mark.cuda
def test_a_step_past_the_usable_share_is_out_of_memory():
    mesh = h100s(data=1)
    for share, codes in ((0.7, []), (0.9, ["memory-share"]), (0.95, ["out-of-memory"])):
        x = array(mesh, (int(H100.memory_bytes * share) // 2**21, 2**20))
        found = jshard.inspect(lambda x: -x, x)
        assert [finding.code for finding in found.findings] == codes


@pytest.mark.cuda
@pytest.mark.oldest_jax
def test_the_workspace_of_a_mask_that_a_model_gives_cudnn_is_counted():
    mesh = h100s(data=1)

    def gradient(q, mask):
        attend = functools.partial(jax.nn.dot_product_attention, mask=mask, implementation="cudnn")
        return jax.grad(lambda q: attend(q, q, q).sum())(q)

    q, mask = array(mesh, (2, 4096, 8, 64)), array(mesh, (2, 1, 4096, 4096), dtype=bool)
    assert jshard.inspect(gradient, q, mask).memory["attention_workspace"] == 8 * 2 * 4096**2 * 2


@pytest.mark.cuda
@pytest.mark.each_jax
def test_packed_documents_of_odd_length_compile():
    mesh = h100s(data=1)
    plan = jshard.make_plan({"w": jnp.ones(1)}, mesh)

    def gradient(q, documents):
        with following(plan):
            return jax.grad(lambda q: causal_attention(q, q, q, documents=documents).sum())(q)

    q, documents = array(mesh, (1, 65, 2, 64)), array(mesh, (1, 65), dtype=jnp.int32)
    assert "attention" in jshard.inspect(gradient, q, documents).compute_ms


def test_a_plugin_that_did_not_start_is_refused_with_the_fix(monkeypatch):
    monkeypatch.setattr(compile_only, "cuda_plugins", lambda: [13])
    failing = mock.Mock(side_effect=NotImplementedError("topology not implemented for cuda"))
    monkeypatch.setattr(compile_only.topologies, "get_topology_desc", failing)
    with pytest.raises(jshard.ShardingError, match="JAX_PLATFORMS=cpu"):
        jshard.absent_devices("h100", 8)


@pytest.mark.each_jax
@pytest.mark.cuda
def test_kernels_for_absent_gpus_are_kept_and_change_no_report():
    mesh = h100s(data=1)  # jax 0.10.2 builds an all-reduce's own kernel every time.
    x = array(mesh, (2**10, 2**11 + 7))
    options = absent_gpu_options(list(mesh.devices.flat))
    file = Path(options["xla_gpu_kernel_cache_file"])
    before = file.stat().st_size if file.exists() else 0
    reports, sizes = [], []
    for _ in range(2):
        reports.append(jshard.inspect(lambda x: x * x.sum(0), x))
        sizes.append(file.stat().st_size)
    assert before < sizes[0] == sizes[1]
    assert (reports[0].step_ms, reports[0].memory) == (reports[1].step_ms, reports[1].memory)
    assert absent_gpu_options(jshard.absent_devices("t4", 1)) != options
    assert absent_gpu_options(jax.devices()) == {}


@pytest.mark.each_jax
@pytest.mark.cuda
def test_the_options_for_absent_gpus_change_no_report(monkeypatch):
    x = array(h100s(data=2), (2**10, 2**11), "data")
    step = jax.grad(lambda x: jax.nn.logsumexp(x.T @ (x / x.sum(1, keepdims=True))))
    quick = jshard.inspect(step, x)
    monkeypatch.setattr(compiling, "absent_gpu_options", lambda _: {})
    whole = jshard.inspect(step, x)
    assert (quick.compute_ms, quick.memory) == (whole.compute_ms, whole.memory)


@pytest.mark.parametrize(("version", "packs"), [((9, 24), False), ((9, 25), True), ((10, 0), True)])
def test_an_old_cudnn_gets_no_packed_documents(version, packs, monkeypatch):
    monkeypatch.setattr(runtime, "cudnn_version", lambda: version)
    assert has_packed_attention(H100) == packs


@pytest.mark.cuda
@pytest.mark.each_jax
def test_the_version_of_cudnn_is_the_installed_ones():
    major, minor, *_ = importlib.metadata.version("nvidia-cudnn-cu13").split(".")
    assert runtime.cudnn_version() == (int(major), int(minor)) >= (9, 26)


@pytest.mark.parametrize(("given", "found"), [({}, "0"), ({"NCCL_NVLS_ENABLE": "1"}, "1")])
def test_nvlink_sharp_is_off_unless_it_is_asked_for(given, found, monkeypatch):
    monkeypatch.setattr(os, "environ", given)
    claim_memory_share()
    assert given["NCCL_NVLS_ENABLE"] == found
