"""Runs that others have published, and the fit of `sustained_step_ms` to them.

In published_runs.csv, a selective remat stands as `matmuls`, and MaxText's `minimal_flash` as
`minimal`. An unstated one stands as the quickest: `none`, or `minimal` in a pipeline. fms-fsdp
recomputes whole layers, as many as its HFU and MFU on A100s imply. Its FSDP over 96 GPUs stands as
three replicas, since 96 does not divide the weights. A pipeline whose microbatches are not given
has one example in each, and PyTorch's pipelines, which keep their weights gathered, stand as
ZeRO 1. `attention` names a kernel other than cuDNN's, and `host_gbps` a host's network where that
is not the profile's.

test_runs.csv has other runs, which give the prediction's error. Never fit to them, or edit them.
"""

import csv
import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import scipy.optimize
from jax.sharding import AbstractMesh

import jshard
import jshard.models
from jshard.models.finetuning.devices import parse_mesh
from jshard.sharding.axes import ALL_AXES
from jshard.sharding.mesh import mesh_sizes
from jshard.solver.search.one_mesh import solve_request
from jshard.solver.solve import make_request

# On Hopper, FlashAttention-2 reaches 335 TFLOP/s where cuDNN reaches 539 (arXiv 2407.08608). On an
# A100 they tie, and the 500 W card's profile has its rate already.
_FLASH_2_SHARE = 335 / 539
_NETWORK_SHARE = 47 / 50  # of an adapter's rate, as in the profiles
_OTHER_MODELS: dict[str, Any] = {
    "llama2-13b": (
        "llama2-7b",
        {"width": 5120, "layers": 40, "heads": 40, "kv_heads": 40, "mlp_width": 13_824},
    ),
    "llama2-70b": ("llama3-70b", {"vocabulary": 32_000}),
}


class Constants(NamedTuple):
    share: float
    low_power_share: float  # of the 500 W card, whose rates are only guessed
    contention: float


class Comparison(NamedTuple):
    """In seconds a step."""

    run: dict[str, str]
    published: float
    ideal: float
    overlapped: float  # for which collectives run beside kernels

    @property
    def is_pipelined(self) -> bool:
        return "stage" in self.run["mesh"]

    @property
    def shipped_error(self) -> float:
        """Of the speed that the card's own profile predicts."""
        card = jshard.HARDWARE[self.run["hardware"]]
        return self.published / card.sustained_seconds(self.ideal, self.overlapped) - 1

    def error(self, constants: Constants) -> float:
        """Of the predicted speed."""
        share = constants.low_power_share if "500w" in self.run["hardware"] else constants.share
        return self.published * share / (self.ideal + constants.contention * self.overlapped) - 1


def read_runs(name: str = "published_runs.csv") -> list[dict[str, str]]:
    table = Path(__file__).with_name(name)
    return [*csv.DictReader(table.read_text().splitlines())]


def read_test_runs() -> list[dict[str, str]]:
    return [*map(_as_published, read_runs("test_runs.csv"))]


def _as_published(run: dict[str, str]) -> dict[str, str]:
    """A test run in the other file's columns, and by its conventions."""
    sizes = {name: run["model_axis" if name == "model" else name] for name in ALL_AXES}
    virtual_stages = re.search(r"(\d+) virtual stages", run["note"])
    quickest = "none" if sizes["stage"] == "1" else "minimal"
    return run | {
        "mesh": ",".join(f"{name}={size}" for name, size in sizes.items() if size != "1"),
        "batch": run["global_batch"],
        "virtual_stages": virtual_stages[1] if virtual_stages else "1",
        "zero": "1" if "ZeRO-1" in run["note"] else "3",
        "remat": quickest if run["remat"] == "unknown" else run["remat"],
        "attention": "",
        "host_gbps": "",
        "tokens_per_s": run["tokens_per_s_per_gpu"],
    }


def _hardware(run: dict[str, str]) -> jshard.Hardware:
    """With the run's own network and attention kernel, where those are not the profile's."""
    card = dataclasses.replace(jshard.HARDWARE[run["hardware"]], sustained_share=1, contention=1)
    if run["host_gbps"]:
        each = int(run["host_gbps"]) * 1e9 / 8 / card.gpus_per_host
        card = dataclasses.replace(card, network_bandwidth=each * _NETWORK_SHARE)
    if run["attention"] == "flash-2" and card.name in ("h100", "h200"):
        card = dataclasses.replace(card, attention_flops=card.attention_flops * _FLASH_2_SHARE)
    return card


def compare(run: dict[str, str]) -> Comparison:
    """Under the model's own table, with its layers unrolled."""
    preset, changes = _OTHER_MODELS.get(run["model"], (run["model"], {}))
    sizes = {name: abs(size) for name, size in parse_mesh(run["mesh"]).items()}
    sizes = mesh_sizes(sizes, math.prod(sizes.values()))
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    batch, seq = int(run["batch"]), int(run["seq"])
    request = make_request(
        jshard.models.loss,
        functools.partial(jshard.models.create, preset, scan=True, **changes),
        {"tokens": jax.ShapeDtypeStruct((batch, seq), "int32")},
        mesh,
        _hardware(run),
        math.inf,
        remat=run["remat"],
        rules=jshard.models.rules(preset),
        compute_dtype="bfloat16",
        fp8=run["dtype"] == "fp8",
        zero=int(run["zero"]),
        microbatches=int(run["microbatches"]),
        virtual_stages=int(run["virtual_stages"]),
    )
    with warnings.catch_warnings(action="ignore", category=jshard.ShardingWarning):
        prediction = solve_request(dataclasses.replace(request, unroll=True), 60).prediction
    assert prediction
    ideal, sustained = prediction.step_ms / 1e3, prediction.sustained_step_ms / 1e3
    published = batch * seq / mesh.size / float(run["tokens_per_s"])
    return Comparison(run, published, ideal, sustained - ideal)


def fit(comparisons: Sequence[Comparison]) -> Constants:
    """The loss is robust, so that one slow run moves it little.

    Pipelines are left out: their schedules are not jshard's, so they say little of the hardware.
    """

    def residuals(constants: Sequence[float]) -> list[float]:
        return [
            math.log1p(x.error(Constants(*constants))) for x in comparisons if not x.is_pipelined
        ]

    start, bounds = [0.8, 0.8, 0.2], (0.1, 1)
    found = scipy.optimize.least_squares(
        residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.1
    )
    return Constants(*map(float, found.x))
