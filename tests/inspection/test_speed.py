"""What makes the step fast, as far as the GPU compiler's output shows it. Nothing here is timed."""

import re

import optax
import pytest

import jshard
from jshard.inspection.compiled.hlo import Module
from tests.inspection.gpus import GIB, job, report
from tests.inspection.test_overlap import attention_calls

pytestmark = pytest.mark.cuda

ONE_GPU = {"data": 1}


def launched(hlo):
    """The instructions outside fusions, whose results are really in memory."""
    module = Module(hlo)
    loops = [x for x in module.entry.instructions if x.opcode == "while"]
    computations = [module.entry, *(body for x in loops for body in module.called(x))]
    return [x for computation in computations for x in computation.instructions]


@pytest.mark.oldest_jax
def test_llama_1b_fits_42_gib_with_no_whole_logits_and_three_head_matmuls():
    found = report(ONE_GPU, model="llama3.2-1b", batch=4)
    assert found.peak_bytes <= 42 * GIB
    instructions = launched(found.hlo)
    assert max(a.size for x in instructions for a in x.arrays) == 4 * 4096 * 128_256 // 4
    matmuls = [x for x in instructions if x.target.startswith("__cublas")]
    assert len(matmuls) == 3 * (7 * 16 + 1)
    assert not [x for x in instructions if "concatenate" in x.name and x.bytes > 2**22]


@pytest.mark.oldest_jax
def test_gpt2_keeps_its_activations_layout_and_adds_its_biases_inside_cublas():
    found = report(ONE_GPU, model="gpt2", layers=1, batch=32, seq=1024)
    activations = [a for x in launched(found.hlo) if x.opcode == "fusion" for a in x.arrays]
    kinds = {(a.dtype, a.shape[-1]) for a in activations if a.size == 32 * 1024 * 768}
    assert kinds == {("bf16", 768)}
    assert len(re.findall(r'"epilogue":"BIAS', found.hlo)) == 6


@pytest.mark.parametrize(("zero", "scan"), [(0, False), (3, True)])
@pytest.mark.oldest_jax
def test_every_matmul_of_a_layer_is_an_fp8_kernel(zero, scan):
    found = report(layers=1 + scan, seq=512, zero=zero, scan=scan, fp8=True)
    targets = [x.target for x in launched(found.hlo) if x.target.startswith("__cublas")]
    assert sum(target.endswith("$f8") for target in targets) == len(targets) - 3 == 3 * 7


@pytest.mark.each_jax
def test_packed_documents_keep_flash_attention():
    subject, tx = job({"data": 2, "model": 4}, layers=1, batch=2, seq=512), optax.sgd(0.1)
    batch = {**subject.batch_shapes, "segments": subject.batch_shapes["tokens"]}
    state = jshard.abstract_state(subject.create, tx, subject.plan)
    found = jshard.inspect(subject.jitted_step(tx), state, batch)
    assert attention_calls(found.hlo) == {"": 1, "Backward": 1}


def test_lora_on_llama3_70b_fits_eight_h100s():
    found = report(model="llama3-70b", lora_rank=16, scan=True, remat="full")
    assert found.fits
    assert found.findings == ()
    assert found.exposed_ms < 0.01 * found.step_ms
    assert found.memory["weights"] < 17 * GIB  # an eighth of the base, in bfloat16
    assert found.memory["optimizer_state"] + found.received_bytes("reduce-scatter") < 0.6 * GIB
