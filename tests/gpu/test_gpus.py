"""What only attached GPUs can show. `--rehearse` tries these tests on the CPU."""

import functools

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.models
import jshard.nn
import jshard.trainer
from jshard.hardware.capabilities import default_dtype, lacks_fp8
from jshard.scripts.check import common, running
from jshard.scripts.check.checks import CHECKS
from jshard.scripts.check.kinds import attention, prediction, step
from jshard.scripts.check.kinds.llama import Llama
from tests.helpers import assert_close, regression_batches

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def host(gpus):
    return running.make_setup(gpus)


@pytest.mark.parametrize("name", CHECKS)
def test_the_preflight_passes(host, name):
    outcome = CHECKS[name].run(host)
    assert outcome.ok, outcome


@pytest.mark.parametrize(
    "settings",
    [
        {"zero": 0},
        {"zero": 2, "microbatches": 2},
        {"scan": True, "remat": "attention"},
        {"scan": True, "offload": "activations"},
    ],
    ids=str,
)
def test_other_layouts_equal_one_device(host, settings):
    outcome = step.compare(step.sharded_llama(host, **settings), host)
    assert outcome.ok, outcome


@pytest.mark.parametrize(("length", "head_dim"), [(1024, 128), (193, 64)])
def test_attention_is_right_at_other_sizes(host, monkeypatch, length, head_dim):
    monkeypatch.setattr(attention, "_LENGTH", length)
    monkeypatch.setattr(attention, "_HEAD_DIM", head_dim)
    outcome = attention.check(host)
    assert outcome.ok, outcome


def test_a_mask_over_half_a_tile_of_keys_gives_no_nan(host):
    """Every score is far below zero, which is when cuDNN before 9.26 failed."""
    q = jax.random.normal(jax.random.key(0), (1, 192, 2, 64), host.half_dtype) / 8 + 4
    documents = np.arange(192)[None] // 100

    def total(q):
        return jshard.nn.attention(q, -q, q, documents=documents).astype("float32").sum()

    assert np.isfinite(jax.jit(jax.grad(total))(q).astype("float32")).all()


def test_replicas_of_attention_that_is_not_split_stay_equal(host):
    mesh = jshard.make_mesh(model=-1, devices=host.devices[:2])
    llama = Llama(mesh, optax.adam(1e-3), {**step.SIZES, "heads": 3, "kv_heads": 1})
    state = llama.initial_state()
    for seed in range(3):
        state, _ = llama.step(state, jshard.shard_batch(llama.batch(2, 256, seed), llama.plan))
    assert step.drifted(state) is None


def test_the_runtimes_plan_is_read_and_nothing_in_it_is_unknown(host):
    report = prediction.run_trial(host).report
    assert report.not_understood == ()
    assert (report.kernel_launches is None) == host.is_cpu
    assert not report.host_synchronizations


def test_a_llama_learns_as_well_in_fp8(host):
    def losses(fp8):
        llama = Llama(host.data_mesh, optax.adam(3e-4), step.SIZES, fp8=fp8)
        state, batch = llama.initial_state(), jshard.shard_batch(llama.batch(2, 64), llama.plan)
        for _ in range(30):
            state, metrics = llama.step(state, batch)
            yield float(metrics["loss"])

    if lacks_fp8(host.device):
        with pytest.warns(jshard.ShardingWarning, match="has no FP8"):
            next(losses(True))
        return
    plain, fp8 = list(losses(False)), list(losses(True))
    assert plain[0] - fp8[-1] == pytest.approx(plain[0] - plain[-1], rel=0.1)
    assert plain[-1] < plain[0] - 0.5


def test_a_resumed_run_ends_as_an_unbroken_one(host, tmp_path):
    create = functools.partial(common.two_matrices, 32)
    plan = jshard.make_plan(create, host.data_mesh)
    batches = regression_batches(6, 8 * len(host.devices))

    def train(steps, **options):
        arguments = common.two_matrices_loss, create, optax.adam(1e-2)
        return jshard.trainer.train(*arguments, plan, batches.__getitem__, steps=steps, **options)

    train(3, out=tmp_path, save_every=1)
    assert_close(train(6, out=tmp_path, save_every=1).params, train(6).params, atol=1e-4)


def test_each_generated_token_is_among_the_likeliest(host):
    model = jshard.models.create("llama-tiny", **step.SIZES)
    mesh = jshard.make_mesh(model=-1, devices=host.devices[:2])
    rules, dtype = jshard.models.rules(model), default_dtype(host.device)
    plan, prompt = jshard.make_plan(model, mesh, rules, compute_dtype=dtype), list(range(20, 45))
    [new] = jshard.models.generate(model, [prompt], plan, max_tokens=20, temperature=0)
    logits = np.asarray(jax.jit(lambda model, x: model(x))(model, np.array([prompt + list(new)])))
    choices = logits[0, len(prompt) - 1 : -1]
    assert len(new) == 20
    assert (choices[range(20), new] >= choices.max(-1) - 0.1 * choices.std()).all()


def test_measured_rates_are_possible_and_near_the_profile(host):
    found = jshard.measure_hardware(host.devices)
    assert 0 < found.attention_flops < found.peak_flops
    for name in ("matmul_flops", "memory_bandwidth") if host.hardware else ():
        assert 0.5 < getattr(found, name) / getattr(host.hardware, name) < 1.5, name
