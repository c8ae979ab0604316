"""The checks' programs compile for GPUs, and hold the kernels that the checks look for."""

import pytest

import jshard
from jshard.scripts.check import (
    attention,
    collectives,
    experts,
    fp8,
    long_attention,
    prediction,
    running,
)

pytestmark = pytest.mark.cuda


def compile_only(name, count=2, **options):
    return running.make_setup(jshard.absent_devices(name, count, **options))


@pytest.mark.parametrize(("name", "is_cudnn"), [("l4", True), ("t4", False)])
def test_attention_is_cudnns_where_the_card_has_it(name, is_cudnn):
    text = attention.comparison(compile_only(name)).lower().compile().as_text()
    calls = text.count(f'custom_call_target="{attention.CUDNN_CALL}')
    assert calls == 2 * len(attention.CASES) * is_cudnn


@pytest.mark.parametrize("count", [1, 2])
def test_long_attention_and_experts_take_less_memory_than_the_timed_step(count):
    setup = compile_only("h100", count)
    for program in long_attention.comparisons(setup).values():
        compiled = program.lower().compile()
        assert attention.CUDNN_CALL in compiled.as_text()
        assert compiled.memory_analysis().temp_size_in_bytes < 2 * 2**30
    text = experts.comparison(setup).lower(1.0).compile().as_text()
    assert ("all-to-all" in text) == (count > 1)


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
