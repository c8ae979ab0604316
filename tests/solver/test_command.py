"""`--auto`, through the command's own functions and then as a user runs it."""

import functools
import json
import re

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.models
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job
from jshard.solver.search.layouts import tensor_meshes
from tests.helpers import assert_matches_plain_run, dense_layer, mlp, python, regression_batches
from tests.solver.cases import mesh

GIB = 2**30


def auto(devices, **flags):
    flags = {"model": "llama3-8b", "layers": 4, "seq": 8192, "auto": True, "shortlist": 0, **flags}
    return make_job(JobFlags(**flags), mesh(replica=1, data=devices, model=1))


def test_meshes_keep_tensor_parallelism_in_a_host_unless_the_batch_is_too_small():
    def shapes(rows):
        return [m.shape["model"] for m in tensor_meshes(32, 8, rows)]

    assert shapes(8) == [1, 2, 4, 8]
    assert shapes(2) == [1, 2, 4, 8, 16, 32]


def test_it_chooses_what_is_not_given_and_ranks_the_rest():
    job = auto(2, batch=8, memory="24GiB", remat="none")
    chosen, *others = job.candidates
    assert (job.plan.remat, job.plan.microbatches) == ("none", chosen.microbatches)
    assert chosen.microbatches > 1
    assert job.plan.prediction.peak_bytes == chosen.peak_bytes <= 24 * GIB
    assert {c.mesh for c in job.candidates} == {"data=2", "model=2", "context=2"}
    assert all(c.step_ms > chosen.step_ms * 0.98 for c in others if c.fits)


def test_flags_that_are_given_are_kept_even_at_their_defaults():
    job = auto(8, batch=16, mesh="data=-1", zero=3, microbatches=1, memory="12GiB", scan=True)
    assert {(c.mesh, c.zero, c.microbatches) for c in job.candidates} == {("data=8", 3, 1)}
    assert job.plan.remat.startswith(("attention", "full"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"memory": "1GiB", "remat": "full", "scan": True}, "least memory that would do"),
        ({"memory": "lots"}, "Cannot read --memory"),
        ({"settings": ["lm_hed/kernel=None,model"]}, "nearest paths are lm_head/kernel"),
        ({"memory": "1GiB", "auto": False}, "Add --auto"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(jshard.ShardingError, match=message):
        auto(1, batch=1, **flags)


def test_a_saved_plan_brings_its_layout_and_replaces_the_models_table(tmp_path):
    (tmp_path / "plan.toml").write_text(
        'version = 2\n[layout]\nmesh = "data=2,model=4"\nzero = 1\nmicrobatches = 2\nbatch = 12\n'
        '[rules]\n"lm_head/kernel" = "model,None"'
    )
    flags = JobFlags(layers=1, rules=tmp_path / "plan.toml", zero=3)
    job = make_job(flags, jshard.make_mesh(data=8))
    plan = job.plan
    assert job.batch == 12
    assert (plan.mesh.axis_sizes, plan.zero, plan.microbatches) == ((1, 2, 4), 3, 2)
    assert list(plan.mesh.devices.flat) == jax.devices()
    assert {p.source for p in plan.placements} == {"no rule", "override lm_head/kernel"}


def command(*args):
    result = python("-m", "jshard", *args)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_measure_then_plan_then_train_from_the_saved_file(tmp_path):
    profile, rules = tmp_path / "cpu.json", tmp_path / "plan.toml"
    measured = command("measure", "--cpu-devices", 2, "--out", profile)
    assert (measured["device_kind"], measured["gpus_per_host"]) == ("cpu", 2)
    job = ("--layers", 1, "--batch", 1, "--seq", 16, "--cpu-devices", 2, "--json")
    solving = ("--auto", "--auto-hardware", profile, "--remat", "none")
    plan = command("plan", *job, *solving, "--save", rules)
    assert (plan["mesh"]["model"], plan["prediction"]["hardware"]) == (2, "measured")
    assert command("train", *job, "--steps", 1, "--rules", rules)["loss"] == pytest.approx(
        np.log(256), abs=0.2
    )


@pytest.mark.slow
def test_the_example_prices_its_pins():
    result = python("examples/pin_projections.py")
    assert re.search(r"Pinning costs \+[1-9]\d?\.\d% of a step", result.stdout), result.stderr
    assert re.search(r"batch split over +data +data\+model", result.stdout)


def test_solve_chooses_the_layout_that_auto_does():
    job = auto(4, batch=8, memory="24GiB", remat="none")
    options = {"memory": 24 * GIB, "remat": "none", "compute_dtype": "bfloat16", "shortlist": 0}
    shapes = {"tokens": jax.ShapeDtypeStruct((8, 8192), "int32")}
    plan = jshard.solve(jshard.models.loss, job.create, shapes, devices=4, **options)
    assert (plan.mesh.shape, plan.microbatches) == (job.plan.mesh.shape, job.plan.microbatches)
    assert plan.prediction.step_ms == pytest.approx(job.plan.prediction.step_ms, rel=0.01)


@pytest.mark.parametrize("devices", [8, "a list"])
def test_solve_chooses_a_mesh_for_a_model_with_no_loop_over_layers(devices):
    def loss(params, batch):
        x = functools.reduce(lambda x, layer: dense_layer(layer, x), params["layers"], batch["x"])
        return ((x - batch["y"]) ** 2).mean()

    batches, devices = regression_batches(1), devices if devices == 8 else jax.devices()[:4]
    plan = jshard.solve(loss, mlp(), batches[0], devices=devices, shortlist=0, recognize=False)
    assert (plan.mesh.size, plan.remat) == (8 if devices == 8 else 4, None)
    assert_matches_plain_run(loss, mlp(), optax.sgd(0.1), batches, plan)
    with pytest.raises(jshard.ShardingError, match="but not both"):
        jshard.solve(loss, mlp(), batches[0], plan.mesh, devices=devices)
