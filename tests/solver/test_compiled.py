"""Solved plans in the GPU compiler's output."""

import collections
import dataclasses
import functools
import json

import jax
import optax
import pytest

import jshard
from jshard.scripts.flags import JobFlags
from jshard.scripts.inspect import inspect_job
from jshard.scripts.job import make_job
from tests.helpers import python
from tests.inspection.gpus import h100s
from tests.solver.cases import block_loss, block_shapes, shape

pytestmark = pytest.mark.cuda
BY_SEQUENCE = jax.P("data", "model", None)


def traffic(collectives):
    """The bytes of each kind over each axis, where they come to a mebibyte."""
    totals = collections.Counter()
    for c in collectives:
        totals[c.kind, c.axes] += c.bytes * c.count
    return {key: total for key, total in totals.items() if total >= 2**20}


def compiled(loss_fn, params, batch, plan, tx):
    step = jshard.make_train_step(loss_fn, tx, plan)
    step = jax.jit(step, donate_argnums=0, compiler_options=jshard.compiler_options(plan))
    state = jshard.abstract_state(params, tx, plan)
    return jshard.inspect(step, state, jshard.shard_batch(batch, plan), plan=plan)


@functools.cache
def solved_block(*by_sequence):
    arguments, tx = (block_loss, block_shapes(), shape(8 * 4, 256, 6144)), optax.adamw(1e-3)
    overrides = {":rows": jax.P("data"), **dict.fromkeys(by_sequence, BY_SEQUENCE)}
    plan = jshard.solve(*arguments, h100s(data=4, model=8), tx, overrides=overrides)
    return plan.prediction, compiled(*arguments, plan, tx)


@pytest.mark.parametrize("by_sequence", [(), ("o:out", "w2:out")])
def test_an_unmodified_model_sends_what_was_predicted(by_sequence):
    prediction, report = solved_block(*by_sequence)
    assert traffic(report.collectives) == pytest.approx(traffic(prediction.collectives), rel=0.02)


FALLS_SHORT = pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="A known miss: 12% short. See docs/solver.md.",
    strict=True,
)


@pytest.mark.parametrize("by_sequence", [(), pytest.param(("o:out", "w2:out"), marks=FALLS_SHORT)])
def test_an_unmodified_model_holds_what_was_predicted(by_sequence):
    prediction, report = solved_block(*by_sequence)
    assert prediction.peak_bytes == pytest.approx(report.peak_bytes, rel=0.1)


def test_llama_replays_as_fast_as_its_table_and_holds_what_was_predicted():
    sizes, given = {"data": 8, "model": 8}, {"zero": 3, "microbatches": 1, "remat": "matmuls"}
    flags = JobFlags("llama3-8b", mesh="data=8,model=8", batch=16, seq=8192, scan=True, **given)
    solved = make_job(dataclasses.replace(flags, auto=True), h100s(**sizes))
    table, report = inspect_job(make_job(flags, h100s(**sizes))), inspect_job(solved)
    prediction = solved.plan.prediction
    assert report.step_ms <= table.step_ms * 1.01
    assert not report.findings
    assert traffic(report.collectives) == pytest.approx(traffic(prediction.collectives), rel=0.05)
    assert prediction.peak_bytes == pytest.approx(report.peak_bytes, rel=0.1)
    assert prediction.step_ms == pytest.approx(report.step_ms, rel=0.1)


def test_the_command_confirms_the_winner_by_compiling_it():
    flags = "--model llama2-7b --layers 2 --mesh data=4,model=2 --hardware h100 --batch 16"
    result = python("-m", "jshard", "plan", "--auto", "--confirm", "--json", *flags.split())
    plan = json.loads(result.stdout)
    assert plan["confirmed"]["fits"]
    assert plan["peak_bytes"] == pytest.approx(plan["confirmed"]["peak_bytes"], rel=0.1)
    assert plan["step_ms"] == pytest.approx(plan["confirmed"]["step_ms"], rel=0.1)
    assert "model" in plan["row_axes"]
