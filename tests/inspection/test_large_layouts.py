"""Large layouts, compiled for H100s: their memory, their waits, and the solver's estimate."""

import dataclasses
import re

import pytest

import jshard
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job
from tests.inspection.gpus import GIB, exposed_share, faults, h100s, job

pytestmark = pytest.mark.cuda

LLAMA = {"model": "llama3-8b", "seq": 8192, "scan": True}


def report(mesh, **flags):
    found = job(mesh, **LLAMA | flags).inspect()
    assert found.not_understood == ()
    return found


def prediction_for(subject):
    plan = subject.plan
    given = {x: int(getattr(plan, x)) for x in ("zero", "microbatches", "virtual_stages")}
    sizes = ",".join(f"{name}={size}" for name, size in plan.mesh.shape.items())
    flags = dataclasses.replace(subject.flags, **given, mesh=sizes, auto=True, shortlist=0)
    return make_job(dataclasses.replace(flags, memory="1TiB"), plan.mesh).plan.prediction


def checked_report(mesh, **flags):
    """The solver must have foreseen it."""
    subject = job(mesh, **LLAMA | flags)
    found, prediction = subject.inspect(), prediction_for(subject)
    assert prediction.step_ms == pytest.approx(found.step_ms, rel=0.08)
    assert prediction.peak_bytes == pytest.approx(found.peak_bytes, rel=0.15)
    assert (faults(found), found.not_understood) == (set(), ())
    return found


@pytest.mark.parametrize(("batch", "most"), [(4, 0.04), (1, 0.1)])
def test_tensor_parallelism_hides_behind_half_batches_or_chunks_of_one_sequence(batch, most):
    assert exposed_share(report({"model": 8}, zero=0, batch=batch)) <= most


def test_zero_and_tensor_parallelism_hide_together():
    found = report({"data": 32, "model": 8}, model="llama3-70b", batch=512, remat="full")
    assert exposed_share(found) <= 0.04
    assert found.step_ms < found.sustained_step_ms * jshard.HARDWARE["h100"].sustained_share


@pytest.mark.each_jax
def test_llama3_8b_trains_on_one_gpu_with_its_optimizer_on_the_host():
    found = checked_report({"data": 1}, batch=1, seq=4096, offload=["optimizer"], remat="matmuls")
    assert found.peak_bytes <= 70 * GIB
    assert found.host_bytes == pytest.approx(2 * found.memory["weights"], rel=1e-3)
    assert found.host_copy_ms / 2 < found.exposed_ms < found.host_copy_ms * 0.7


def test_remat_by_layer_lies_between_its_two_policies():
    full, mixed, light = (
        report({"data": 8}, batch=8, layers=8, remat=remat)
        for remat in ("full", "full:4,matmuls", "matmuls")
    )
    assert light.step_ms < mixed.step_ms < full.step_ms
    assert full.peak_bytes < mixed.peak_bytes < light.peak_bytes
    assert mixed.findings == ()


def test_fp8_weights_are_gathered_in_fp8():
    found = report({"data": 8}, batch=8, layers=2, seq=512, fp8=True)
    gathers = [c for c in found.collectives if c.kind == "all-gather" and "kernel" in c.origin]
    gathers = [c for c in gathers if c.origin.startswith("layers")]
    assert all("f8e4m3fn" in c.dtype for c in gathers)
    # A byte for each weight. XLA may send the norms' vectors along with one matrix.
    assert {c.bytes // 2**20 for c in gathers} == {n * 4096 // 2**20 for n in (1024, 4096, 14336)}


@pytest.mark.each_jax
def test_a_context_axis_hides_its_traffic():
    found = checked_report({"context": 8}, batch=1, seq=2**17, remat="full")
    assert exposed_share(found) <= 0.03


def test_a_million_tokens_fit_eight_gpus():
    found = report({"context": 8}, batch=1, seq=2**20, remat="full", offload=["activations"])
    assert found.peak_bytes <= 40 * GIB
    assert found.host_bytes >= 32 * 2**17 * 4096 * 2
    assert exposed_share(found) <= 0.01


@pytest.mark.each_jax
@pytest.mark.parametrize("mesh", [{"data": 4}, {"model": 4}], ids=str)
def test_what_attention_saves_can_be_offloaded(mesh):
    work = {"layers": 4, "batch": 4, "seq": 2048, "offload": ["activations"]}
    found = report(mesh, **work, remat="attention")
    assert found.host_bytes >= 2 * 4 * 2048 * 4096 * 2  # each layer's input, and attention's result


def test_packed_documents_take_no_mask():
    work = {"batch": 8, "seq": 2**17, "remat": "full"}
    plain, packed = (report({"data": 8}, **work, mask_documents=flag) for flag in (False, True))
    assert packed.peak_bytes - plain.peak_bytes < 3 * GIB


def test_mixtral_on_64_gpus():
    work = {"model": "mixtral-8x7b", "batch": 128, "seq": 4096, "remat": "full"}
    found = checked_report({"data": 8, "expert": 8}, **work)
    assert (found.step_ms <= 2000, exposed_share(found) <= 0.08) == (True, True)
    # Full remat runs 11 matmuls for each choice of an expert, and attention's four times.
    ideal = 32 * 8192 * 2 * (2 * 11 * 4096 * 14336 + 4 * 4096 * 10240) / 700e12 * 1e3
    assert ideal < found.compute_ms["matmul"] <= 1.35 * ideal


def test_each_gather_of_mixtrals_experts_finds_a_matmul_to_hide_behind():
    found = report({"data": 64}, model="mixtral-8x7b", batch=128, seq=4096, remat="full")
    assert exposed_share(found) <= 0.02


def test_qwen3_30b_a3b_on_eight_gpus():
    work = {"model": "qwen3-30b-a3b", "batch": 32, "seq": 4096, "remat": "full"}
    found = checked_report({"expert": 8}, **work)
    assert exposed_share(found) <= 0.08
    assert found.peak_bytes <= 72 * GIB
    layers = 48 * (8 * 11 * 2048 * 768 + 4 * 2048 * 9216)
    ideal = 16384 * 2 * (layers + 3 * 2048 * 151_936) / 700e12 * 1e3
    assert ideal < found.compute_ms["matmul"] <= 1.35 * ideal


def test_gpt_oss_20b_on_eight_gpus():
    found = report({"expert": 8}, model="gpt-oss-20b", batch=32, seq=4096, remat="full")
    assert (faults(found), found.peak_bytes <= 72 * GIB) == (set(), True)
    assert 4 * 4096 / found.sustained_step_ms * 1e3 >= 13_058  # tokens a second on each GPU


def test_uneven_routing_is_priced_by_its_rounds():
    subject = job({"expert": 8}, model="mixtral-8x7b", layers=1, batch=8)
    even, uneven = (subject.inspect(imbalance) for imbalance in (1, 2))
    assert uneven.compute_ms["matmul"] > 1.4 * even.compute_ms["matmul"]
    assert any("busiest at 2 times" in note for note in uneven.notes)


@pytest.mark.each_jax
def test_a_pipelines_memory_does_not_grow_with_its_microbatches():
    mesh = {"stage": 4, "data": 2}
    few = report(mesh, batch=16, microbatches=8, remat="attention")
    many = checked_report(mesh, batch=128, microbatches=64, remat="attention")
    assert many.peak_bytes < 1.05 * few.peak_bytes
    assert exposed_share(many) < 0.01
    assert few.bubble_ms == pytest.approx(many.bubble_ms, rel=0.01)
    assert re.search(r"stage 3 +\|\.\.\.ABC", str(few))


def test_fp8s_scales_do_not_queue_behind_a_pipelines_sends():
    work = {"layers": 8, "batch": 512, "microbatches": 64, "virtual_stages": 4, "zero": 1}
    found = report({"stage": 2, "data": 8}, **work, fp8=True, remat="minimal")
    assert exposed_share(found) < 0.07  # Queued, they wait for a fifth of the step.


def test_llama3_70b_in_fp8_on_megatrons_layout():
    work = {"model": "llama3-70b", "batch": 32, "seq": 4096, "fp8": True, "remat": "minimal"}
    mesh = {"stage": 4, "data": 2, "model": 4}
    subject = job(mesh, **LLAMA | work, microbatches=16, virtual_stages=5, zero=1)
    found = subject.inspect()
    assert found.not_understood == ()
    assert prediction_for(subject).step_ms == pytest.approx(found.step_ms, rel=0.05)
    assert found.peak_bytes <= 72 * GIB
    assert exposed_share(found) < 0.125
    assert found.compute_ms["other"] < 0.55 * found.compute_ms["matmul"]


@pytest.mark.parametrize(
    ("mesh", "flags"),
    [
        ({"stage": 2, "data": 2, "model": 2}, {"batch": 8, "microbatches": 4, "lora_rank": 8}),
        ({"data": 4, "model": 2}, {"batch": 8, "objective": "dpo"}),
        ({"context": 8}, {"batch": 4, "objective": "dpo"}),
    ],
)
def test_the_partitioner_moves_no_saved_stack_and_no_shared_prompt(mesh, flags):
    found = {finding.code for finding in report(mesh, layers=2, seq=4096, **flags).findings}
    assert not found & {"all-to-all", "sequence-traffic", "full-rematerialization"}


def test_the_solver_foresees_sends_that_hold_up_tensor_parallelism():
    work = {"batch": 64, "seq": 2048, "microbatches": 64, "remat": "full", "shortlist": 0}
    flags = JobFlags(**LLAMA | work, mesh="stage=16,model=2", auto=True)
    mesh = jshard.make_mesh(stage=16, model=2, devices=jshard.absent_devices("l40s", 32))
    subject = make_job(flags, mesh)
    found = subject.inspect()
    assert exposed_share(found) > 0.5
    assert subject.plan.prediction.step_ms == pytest.approx(found.step_ms, rel=0.1)


@pytest.mark.parametrize(("virtual_stages", "most"), [(1, 0.12), (4, 0.06)])
def test_llama3_405b_on_512_gpus(virtual_stages, most):
    work = {"model": "llama3.1-405b", "batch": 512, "microbatches": 64, "remat": "full"}
    mesh = {"stage": 8, "data": 8, "model": 8}
    found = checked_report(mesh, **work, virtual_stages=virtual_stages)
    assert found.peak_bytes <= 72 * GIB
    assert 0 < found.bubble_ms / found.step_ms <= most


def test_auto_compiles_its_best_few_and_takes_the_quickest_replay():
    flags = JobFlags("llama3-8b", layers=2, batch=4, seq=2048, auto=True, shortlist=2)
    chosen, *others = make_job(flags, h100s(data=2)).candidates
    [other] = [c for c in others if c.replayed_ms]
    assert chosen.compiled_bytes == pytest.approx(chosen.peak_bytes, rel=0.25)
    assert chosen.replayed_ms < other.replayed_ms * 1.02
