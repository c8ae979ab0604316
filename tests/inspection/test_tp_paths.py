"""The two paths of tensor parallelism, each as the other's check, in the GPU compiler's output."""

import collections
import math
import re

import pytest

from jshard.hardware import costs
from jshard.models.generation.programs import TOKENS_A_CALL
from jshard.scripts.commands.tp_paths import inspect_inference
from tests.helpers import python
from tests.inspection.gpus import faults, job, report

pytestmark = pytest.mark.cuda

PLAIN = ["@residual=data,None,None"]


def counts(report):
    found = collections.Counter()
    for collective in report.collectives:
        found[collective.kind] += collective.count * collective.arrays
    return found


@pytest.mark.parametrize("tp", ["manual", "compiler"])
@pytest.mark.parametrize("model", ["llama3-8b", "gpt2"])
def test_a_plain_forward_pass_has_two_all_reduces_a_layer(model, tp):
    subject = job({"model": 4}, model=model, layers=3, batch=1, seq=64, settings=PLAIN)
    found = counts(inspect_inference(subject, "forward", tp))
    assert found.pop("all-reduce") == 2 * 3 + 1  # and the embedding's
    assert model == "gpt2" or not found  # GPT-2's logits move, to drop their padding.


def test_sequence_parallelism_splits_each_all_reduce_in_two():
    subject = job({"model": 8}, model="llama3-70b", layers=2, batch=1, seq=512)
    found = counts(inspect_inference(subject, "forward", "manual"))
    # Each layer has two pairs for each half of the sequence.
    assert found == {"all-gather": 2 * 2 * 2 + 1, "reduce-scatter": 2 * 2 * 2 + 1}


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.each_jax
def test_decoding_moves_no_weight_and_copies_no_cache(batch, monkeypatch):
    monkeypatch.setattr(costs, "_RAMP_SECONDS", 0)  # so that time stands for bytes
    subject = job({"model": 8}, model="llama3-70b", layers=2, batch=batch, seq=2048, zero=0)
    manual, compiler = (inspect_inference(subject, "decode", tp) for tp in ("manual", "compiler"))
    for each in (manual, compiler):
        assert counts(each) == {"all-reduce": 5 * TOKENS_A_CALL, "all-gather": TOKENS_A_CALL}
        assert each.received_bytes("all-gather") <= TOKENS_A_CALL * batch * 128_256 * 4
        assert each.memory["outputs"] < 2**20
        once = each.memory["weights"] - 128_256 * 8192 * 2 / 8 + each.memory["other_inputs"]
        traffic = sum(each.compute_ms.values()) / 1e3 * 2.7e12 / TOKENS_A_CALL
        assert traffic < (1.02 if batch == 1 else 1.2) * once


def test_the_command_sets_both_paths_side_by_side():
    result = python(
        *("-m", "jshard", "inspect", "--model", "llama2-7b", "--layers", 1, "--hardware", "h100"),
        *("--mesh", "model=2", "--devices", 2, "--program", "prefill", "--seq", 64, "--compare-tp"),
    )
    assert re.search(r"compiler +manual\nmemory .* MiB .* MiB\n", result.stdout), result.stderr
    assert "reduce-scatters, received" in result.stdout


def test_by_hand_zero_1_still_reduces_each_gradient_once_a_step():
    flags = {"model": "gpt2", "layers": 1, "seq": 128, "zero": 1, "microbatches": 4}
    found = report({"data": 2, "model": 4}, tp="manual", **flags)
    over_data = [c for c in found.collectives if "data" in c.axes and c.kind != "all-gather"]
    weights = 2 * (50_304 * 768 + 12 * 768 * 768) / 4 + 2 * 1024 * 768
    assert sum(c.received_bytes for c in over_data) == pytest.approx(weights / 2, rel=0.01)


def test_by_hand_the_residual_stream_is_not_transposed_round_its_collectives():
    found = report({"model": 8}, model="llama3-8b", layers=2, scan=True, batch=4, tp="manual")
    transposed = re.findall(r"bf16\[([\d,]+)\]\S* (?:transpose|copy)\(", found.hlo)
    sizes = [math.prod(map(int, dims.split(","))) for dims in transposed]
    assert sizes
    assert 2 * 4096 * 4096 not in sizes  # a half-batch, gathered


def test_lora_adds_only_thin_collectives():
    work = {"model": "llama3-8b", "layers": 2, "scan": True, "batch": 4}
    found = report({"model": 8}, lora_rank=16, **work)
    half_batch = 2 * 4096 * 4096 * 2
    wide = collections.Counter()
    for collective in found.collectives:
        is_half = half_batch <= collective.bytes < 1.02 * half_batch  # LoRA's columns go along.
        wide[collective.kind] += collective.count * is_half
    # For each half of each layer, two of each kind each way. The lookup's sum may be halved too.
    assert wide.pop("all-gather") == 2 * 2 * 4
    assert wide.pop("reduce-scatter") in (2 * 2 * 4, 2 * 2 * 4 + 1)
    assert not any(wide.values())
    assert faults(found) == set()
