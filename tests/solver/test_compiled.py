"""Solved plans in the GPU compiler's output."""

import collections
import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen

import jshard
import jshard.models
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import make_job
from tests.helpers import python
from tests.inspection.gpus import faults, h100s
from tests.solver.cases import block_loss, block_shapes, shape

pytestmark = pytest.mark.cuda
BY_SEQUENCE = jax.P("data", "model", None)


def traffic(collectives, least=2**20):
    """The bytes of each kind over each axis, where they come to `least`."""
    totals = collections.Counter()
    for c in collectives:
        totals[c.kind, c.axes] += c.bytes * c.count
    return {key: total for key, total in totals.items() if total >= least}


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


@pytest.mark.parametrize("by_sequence", [(), ("o:out", "w2:out")])
def test_an_unmodified_model_holds_what_was_predicted(by_sequence):
    prediction, report = solved_block(*by_sequence)
    assert prediction.peak_bytes == pytest.approx(report.peak_bytes, rel=0.1)


class Residual(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(3):
            x += linen.Dense(1024)(linen.gelu(linen.Dense(4096)(x)))
        return jnp.mean(x**2)


def chain_loss(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


def residual_shapes():
    return Residual().init(jax.random.key(0), jnp.zeros((1, 1024)))


def short_tied_llama():
    return jshard.models.create("llama3.2-1b", layers=1)


@pytest.mark.parametrize(
    ("loss_fn", "params", "batch"),
    [
        (Residual().apply, residual_shapes, shape(2**18, 1024)),
        (chain_loss, [shape(8192, 8192)] * 4, shape(2**16, 8192)),
        (jshard.models.loss, short_tied_llama, {"tokens": shape(16, 4096, dtype=jnp.int32)}),
    ],
    ids=["a GELU's tanh", "a cast batch and whole gradients", "a large embedding"],
)
def test_in_bfloat16_memory_counts(loss_fn, params, batch):
    tx = optax.adamw(1e-3)
    plan = jshard.solve(loss_fn, params, batch, h100s(data=8), tx, compute_dtype="bfloat16")
    report = compiled(loss_fn, params, batch, plan, tx)
    assert plan.prediction.peak_bytes == pytest.approx(report.peak_bytes, rel=0.05)


def test_a_saved_array_that_changes_layout_is_sent_a_layer_at_a_time():
    given = {"zero": 3, "microbatches": 1, "remat": "attention", "layers": 6, "scan": True}
    whole = [
        "layers/*/attn/o/kernel=None,None,None",
        "layers/*/attn/o/kernel:in=data,model,None,None",
        "layers/*/attn/o/kernel:in_grad=data,model,None,None",
    ]
    # A shard of this length cannot be halved. Each half would sum o's gradient by itself.
    given |= {"batch": 1, "seq": 4 * 1025, "shortlist": 0}
    flags = JobFlags("llama3-8b", mesh="model=4", settings=whole, auto=True, **given)
    job = make_job(flags, h100s(model=4))
    assert not job.plan.offload
    report, prediction = job.inspect(), job.plan.prediction
    assert ("all-to-all", ("model",)) in traffic(prediction.collectives)
    assert traffic(report.collectives) == pytest.approx(traffic(prediction.collectives), rel=0.05)
    assert [finding.code for finding in report.findings] == ["replicated-state"]  # of o, as asked
    assert prediction.peak_bytes == pytest.approx(report.peak_bytes, rel=0.1)


def test_llama_replays_as_fast_as_its_table_and_holds_what_was_predicted():
    sizes, given = {"data": 8, "model": 8}, {"zero": 3, "microbatches": 1, "remat": "matmuls"}
    flags = JobFlags("llama3-8b", mesh="data=8,model=8", batch=16, seq=8192, scan=True, **given)
    solved = make_job(dataclasses.replace(flags, auto=True), h100s(**sizes))
    table, report = make_job(flags, h100s(**sizes)).inspect(), solved.inspect()
    prediction = solved.plan.prediction
    assert report.step_ms <= table.step_ms * 1.01
    assert not faults(report)
    # XLA sums the norms' gradients in float32, each half apart: 2 MiB among tens of GiB.
    sent, predicted = (traffic(x.collectives, least=2**22) for x in (report, prediction))
    assert sent == pytest.approx(predicted, rel=0.05)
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
