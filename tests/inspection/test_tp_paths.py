"""The two paths of tensor parallelism, each as the other's check, in the GPU compiler's output."""

import collections

import pytest

from jshard.models.generation.programs import TOKENS_A_CALL
from jshard.scripts.tp_paths import inspect_inference
from tests.inspection.gpus import job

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
    assert found == {"all-gather": 2 * 2 + 1, "reduce-scatter": 2 * 2 + 1}


@pytest.mark.parametrize("batch", [1, 32])
def test_decoding_moves_no_weight_and_copies_no_cache(batch):
    subject = job({"model": 8}, model="llama3-70b", layers=2, batch=batch, seq=2048, zero=0)
    manual, compiler = (inspect_inference(subject, "decode", tp) for tp in ("manual", "compiler"))
    for report in (manual, compiler):
        assert counts(report) == {"all-reduce": 5 * TOKENS_A_CALL, "all-gather": TOKENS_A_CALL}
        assert report.received_bytes("all-gather") <= TOKENS_A_CALL * batch * 128_256 * 4
        assert report.memory["outputs"] < 2**20
        once = report.memory["weights"] - 128_256 * 8192 * 2 / 8 + report.memory["other_inputs"]
        traffic = sum(report.compute_ms.values()) / 1e3 * 2.7e12 / TOKENS_A_CALL
        assert traffic < (1.02 if batch == 1 else 1.2) * once
