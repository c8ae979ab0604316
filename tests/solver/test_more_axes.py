"""The solver on meshes with stages, a context axis or experts, and with offloading."""

import functools

import jax
import optax
import pytest
from jax.sharding import AbstractMesh

import jshard
import jshard.models
from jshard.models.finetuning.devices import target_hardware, target_mesh
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.models.finetuning.job import make_job
from jshard.scripts.solver_tables import published_runs
from jshard.utils.partition_specs import axes_in
from tests.helpers import assert_matches_plain_run, mlp, mlp_loss, regression_batches, token_batches

GIB = 2**30


def auto(devices, hardware="h100", **flags):
    flags = {"model": "llama3-8b", "scan": True, "auto": True, "shortlist": 0, **flags}
    flags, cluster = JobFlags(**flags), ClusterFlags(hardware, devices)
    return make_job(flags, target_mesh(flags, cluster), hardware=target_hardware(cluster))


def predicted(sizes, batch=16, seq=8192, **settings):
    sizes = {"stage": 1, "replica": 1, "data": 1, "context": 1, "model": 1} | sizes
    return jshard.solve(
        jshard.models.loss,
        functools.partial(jshard.models.create, "llama3-8b", scan=True),
        {"tokens": jax.ShapeDtypeStruct((batch, seq), "int32")},
        AbstractMesh(tuple(sizes.values()), tuple(sizes)),
        **{"memory": 2**50, "compute_dtype": "bfloat16", "remat": "full", **settings},
    ).prediction


def test_a_context_axis_divides_the_work_as_data_does_and_adds_its_traffic():
    by_data, by_context = predicted({"data": 8}), predicted({"context": 8})
    assert by_context.compute_ms == pytest.approx(by_data.compute_ms, rel=0.03)
    assert by_context.peak_bytes == pytest.approx(by_data.peak_bytes, rel=0.15)
    assert ("all-to-all", ("context",)) in {(c.kind, c.axes) for c in by_context.collectives}


def test_a_pipelines_bubble_is_its_schedules_share_of_the_layers():
    times = {x.name: x.ms for x in predicted({"stage": 4}, microbatches=16).operations}
    assert times["the pipeline's bubble"] / times["the layers"] == pytest.approx(3 / 16)


def test_a_solved_pipeline_of_a_users_model_trains():
    [batch], mesh = regression_batches(1), jshard.make_mesh(stage=2, data=2, model=2)
    plan = jshard.solve(mlp_loss, mlp(4), batch, mesh, microbatches=4)
    assert {p.source for p in plan.placements} == {"solver"}
    assert_matches_plain_run(mlp_loss, mlp(4), optax.sgd(0.1), [batch], plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [{"expert": 2, "context": 2, "model": 2}, {"data": 4, "model": 2}]
)
def test_a_solved_mixture_trains(sizes):
    model = jax.jit(lambda: jshard.models.create("mixtral-tiny", layers=1))()
    batches = token_batches(250, 1, rows=4)
    plan = jshard.solve(jshard.models.loss, model, batches[0], jshard.make_mesh(**sizes))
    split = {p.path.split("/")[-3] for p in plan.placements if "expert" in axes_in(p.used)}
    assert split == ({"experts"} if "expert" in sizes else set())
    assert_matches_plain_run(jshard.models.loss, model, optax.sgd(0.1), batches, plan)


@pytest.mark.slow
def test_one_gpu_offloads_adams_state_but_not_adafactors():
    assert auto(1, batch=1, seq=4096, memory="70GiB").plan.offload == ("optimizer",)
    with pytest.raises(jshard.ShardingError, match="No plan fits") as refusal:
        auto(1, batch=1, seq=4096, memory="40GiB")
    assert "leave remat" not in str(refusal.value)
    flags, cluster = JobFlags("llama3-8b", batch=1, auto=True, shortlist=0), ClusterFlags("h100", 1)
    assert not make_job(flags, target_mesh(flags, cluster), optimizer="adafactor").plan.offload


@pytest.mark.slow
def test_a_sequence_that_the_heads_cannot_share_out_gets_a_context_axis():
    assert auto(32, batch=1, seq=2**18, remat="full").plan.mesh.shape["context"] >= 4


@pytest.mark.slow
def test_a_slow_network_gets_stages_and_the_flags_repeat_the_choice():
    work = {"model": "llama3-70b", "hardware": "l40s", "batch": 128, "seq": 2048, "remat": "full"}
    job = auto(64, **work)
    chosen = job.candidates[0]
    assert job.plan.axes.stages
    assert chosen.step_ms < 0.8 * min(c.step_ms for c in job.candidates if "stage" not in c.mesh)
    assert f"--mesh {chosen.mesh} --zero {chosen.zero}" in job.repeating_flags
    names = "mesh", "zero", "microbatches", "virtual_stages"
    assert auto(64, **work, **{x: getattr(chosen, x) for x in names}).plan == job.plan


@pytest.mark.slow
def test_a_mix_of_remats_is_priced_between_its_two_policies():
    """Its two loops read the same weights, but are no half-batches that hide each other's sums."""
    remats = "matmuls", "full:1,matmuls", "full"
    steps = [predicted({"data": 2, "model": 4}, batch=2, remat=x).step_ms for x in remats]
    assert steps == sorted(steps)


@pytest.mark.slow
def test_spare_memory_goes_to_layers_that_recompute_less():
    job = auto(8, mesh="data=8", batch=8, seq=8192, microbatches=1, memory="28GiB")
    assert job.plan.remat.startswith("attention:")
    assert 27 * GIB < job.plan.prediction.peak_bytes <= 28 * GIB
    assert job.candidates[0].step_ms < min(c.step_ms for c in job.candidates[1:] if c.fits)


@pytest.mark.slow
def test_the_shipped_constants_are_the_fit_to_the_published_runs():
    runs = [run for run in published_runs.read_runs() if "stage" not in run["mesh"]]
    comparisons = [*map(published_runs.compare, runs)]
    fitted = published_runs.fit(comparisons)
    shipped = [jshard.HARDWARE[name].sustained_share for name in ("h100", "h100-500w-hbm2e")]
    assert [*shipped, jshard.HARDWARE["h100"].contention] == pytest.approx(fitted, abs=0.02)
    left_out = [
        x.error(published_runs.fit([other for other in comparisons if other is not x]))
        for x in comparisons
    ]
    assert sum(map(abs, left_out)) / len(left_out) <= 0.1
