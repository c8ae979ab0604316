"""What the temporaries hold, and what GRPO's sampling adds."""

import collections
import json
import re

import pytest

from tests.released.surface import run

pytestmark = [pytest.mark.cuda, pytest.mark.each_jax]
INSPECT = "jshard inspect --hardware h100 --devices 2 --model llama3.2-1b --layers 2 --json"


@pytest.mark.parametrize("form", ["", "--scan --remat minimal"])
def test_the_holders_add_up_and_name_each_layers_activations(form):
    found = json.loads(run(f"{INSPECT} --batch 8 --seq 4096 --tokens 1B {form}"))
    assert sum(x["bytes"] for x in found["holders"]) == found["memory"]["temporaries"]
    by_layer = collections.Counter()
    for x in found["holders"]:
        if x["kind"] == "activations" and re.search(r"\b(llama|layers)/", x["origin"]):
            by_layer[x["layer"]] += x["bytes"]
    mlp = 2 * 4 * 4096 * 8192 * 2  # The results of gate and up are kept.
    assert mlp < by_layer[0] < 3 * mlp
    assert mlp < by_layer[1] < 3 * mlp
    assert found["days"] == pytest.approx(1e9 / 8 / 4096 * found["sustained_step_ms"] / 8.64e7)


def test_grpos_report_has_the_cache_and_the_gathered_weights():
    flags = "--objective grpo --batch 2 --group 4 --seq 256 --max-tokens 128 --scan"
    found = json.loads(run(f"{INSPECT} {flags}"))
    sampling = found["sampling"]
    assert sampling["cache_bytes"] == 2 * 2 * 4 * 256 * 8 * 64 * 2
    assert sampling["weights_bytes"] == pytest.approx(found["memory"]["weights"], rel=0.01)
    assert sampling["peak_bytes"] > sum(
        sampling[f"{x}_bytes"] for x in ("state", "weights", "cache")
    )
    assert sampling["round_ms"] > found["step_ms"]


def test_a_pipelines_stacks_are_not_taken_for_activations():
    flags = "--layers 4 --mesh stage=2 --microbatches 4 --batch 4 --seq 512 --zero 1 --scan"
    found, sizes = json.loads(run(f"{INSPECT} {flags}")), collections.Counter()
    for x in found["holders"]:
        sizes[x["kind"]] += x["bytes"]
    layers, embedding = 2 * 2048 * (3 * 8192 + 2 * 2048 + 2 * 512), 128256 * 2048
    assert sizes["gradients"] >= 4 * (layers + embedding)
    assert sizes["gathered weights"] >= 2 * (layers + embedding)
