"""What narrow weights, joined LoRA, dealt-out Muon and a sparse head compile to."""

import dataclasses
import re

import pytest

from jshard.models.finetuning.job import Job
from tests.inspection.gpus import GIB, exposed_share, job, report

pytestmark = pytest.mark.cuda

LLAMA = {"model": "llama3-8b", "scan": True}
ONE = {"mesh": {"data": 1}, "batch": 1, "remat": "full", **LLAMA}


def test_all_of_an_8b_trains_on_one_gpu_with_a_bfloat16_state():
    found = report(**ONE, state_dtype="bfloat16")
    assert found.peak_bytes < 70 * GIB
    assert found.step_ms < 500


def test_int4_weights_travel_packed_and_are_never_all_widened():
    found = report(model="llama3-8b", layers=3, batch=8, seq=256, lora_rank=8, quantize="int4")
    received = sum(x.received_bytes for x in found.collectives if x.origin.startswith("layers/"))
    weights = 3 * (2 * 4096 * 5120 + 3 * 4096 * 14336)
    assert 0.5 < received / (2 * weights * 7 / 8) < 0.6  # bytes a weight, in each of two passes
    # The head, gathered, takes about 1 GiB, and three widened layers would take 1.2 more.
    assert found.memory["temporaries"] < 2 * GIB


def test_lora_under_tensor_parallelism_is_quicker_than_training_everything():
    found = report({"model": 8}, **LLAMA, batch=4, seq=8192, lora_rank=16)
    assert found.step_ms < 410
    assert exposed_share(found) < 0.11


def test_muon_orthogonalises_each_matrix_once():
    own = job({"model": 8}, **LLAMA, layers=8, batch=1, seq=512)
    found = dataclasses.replace(own, optimizer="muon").inspect()
    shapes = [(4096, 14336)] * 3 + [(4096, 4096)] * 2 + [(1024, 4096)] * 2
    seconds = 5 * sum(4 * m * m * n + 2 * m**3 for m, n in shapes) / 700e12  # a layer on each GPU
    assert found.compute_ms["matmul"] < 1.3e3 * seconds
    assert "fp32-matmul" not in {x.code for x in found.findings}


def test_a_head_that_skips_chunks_still_sums_its_gradient_once(monkeypatch):
    shapes = Job.batch_shapes.fget
    masked = property(lambda self: shapes(self) | {"mask": shapes(self)["tokens"]})
    monkeypatch.setattr(Job, "batch_shapes", masked)
    found = report(**LLAMA, layers=1, batch=16)
    assert re.search(r"at_most\[4\]", found.hlo)
    assert found.sustained_step_ms
    large = [x for x in found.collectives if x.kind != "all-gather" and x.bytes > GIB / 2]
    assert {(x.kind, x.dtype, x.count) for x in large} == {("reduce-scatter", "bf16", 1)}
    assert not [x for x in found.collectives if x.kind == "all-to-all"]
