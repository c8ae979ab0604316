"""The checks' programs compile for GPUs, and hold the kernels that the checks look for."""

import re

import jax
import pytest

import jshard
from jshard.scripts.check import running
from jshard.scripts.check.kinds import (
    attention,
    collectives,
    experts,
    fp8,
    long_attention,
    offloading,
    prediction,
)
from tests.audit.machine import Audit

pytestmark = pytest.mark.cuda


def compile_only(name, count=2, **options):
    return running.make_setup(jshard.absent_devices(name, count, **options))


@pytest.mark.parametrize(("name", "is_cudnn"), [("l4", True), ("t4", False)])
@pytest.mark.oldest_jax
def test_attention_is_cudnns_where_the_card_has_it(name, is_cudnn):
    text = attention.comparison(compile_only(name)).lower().compile().as_text()
    calls = text.count(f'custom_call_target="{attention.CUDNN_CALL}')
    assert calls == 2 * len(attention.CASES) * is_cudnn


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.oldest_jax
def test_long_attention_and_experts_take_less_memory_than_the_timed_step(count):
    setup = compile_only("h100", count)
    programs = long_attention.comparisons(setup)
    if count > 1:
        del programs["by tiles"]
    for way, program in programs.items():
        compiled = program.lower().compile()
        if way == "by tiles":  # A tile is half of the sequence, and its documents have offsets.
            calls = re.findall(r"= \((\w+\[[\d,]*\]).*__cudnn\$fmha", compiled.as_text())
            assert set(calls) == {"bf16[1,4,4352,64]"}
            assert re.search(r'"max_seg_per_batch": ?64', compiled.as_text())
        assert attention.CUDNN_CALL in compiled.as_text()
        assert compiled.memory_analysis().temp_size_in_bytes < 2 * 2**30
    text = experts.comparison(setup).lower(1.0).compile().as_text()
    assert ("all-to-all" in text) == (count > 1)


def test_offloading_copies_slices_both_ways():
    setup = compile_only("h100")
    plan, step = offloading.offloading_step(setup)
    state = jshard.abstract_state(offloading.create, offloading._TX, plan)
    x = jshard.shard_batch(jax.ShapeDtypeStruct(offloading.batch_shape(setup), "float32"), plan)
    assert Audit(step.lower(state, x).compile().as_text(), 2).checked["host slice"] >= 4


def test_fp8_is_cublas_s():
    assert fp8.FP8_CALL in fp8.compiled(compile_only("l4"), True)[1].as_text()


def test_each_collective_survives_the_compiler():
    mesh = collectives.hosts_mesh(compile_only("h100", 4, gpus_per_host=2))
    text = collectives.verifier(mesh, "hosts", 2**20).lower().compile().as_text()
    assert all(kind in text for kind in collectives.COLLECTIVES)


def test_the_timed_step_fits_the_smallest_card_and_outlasts_its_dispatch():
    small, quick = compile_only("t4", 1), compile_only("b200", 1)
    reports = [prediction.inspected(x, *prediction.small_step(x)) for x in (small, quick)]
    assert reports[0].peak_bytes < small.hardware.memory_bytes / 2
    assert reports[1].peak_bytes > 2 * 2**30
    assert reports[1].step_ms > 3
