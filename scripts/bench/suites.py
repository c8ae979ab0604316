"""The suites, each a list of cases for the devices at hand."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from jshard.models import PRESETS
from jshard.models.generation.programs import TP_PATHS
from jshard.scripts.bench.case import Case
from jshard.sharding.context_method import METHODS

Flags = dict[str, Any]

_ONE_DEVICE = {"mesh": "data=1"}
_TINY = {"model": "llama-tiny", "batch": 8, "seq": 64, "dtype": "float32"}
WORKLOADS: dict[str, Flags] = {
    "llama2-7b": {"model": "llama2-7b", "layers": 8, "batch": 4, "seq": 4096},
    "llama3.2-1b": {"model": "llama3.2-1b", "batch": 4, "seq": 4096},
    "gpt2": {"model": "gpt2", "batch": 32, "seq": 1024},
}


def _with_peers(part: str, flags: Flags, steps: int = 20) -> list[Case]:
    flags = {**flags, **_ONE_DEVICE}
    return [
        Case(part, "jshard", "jshard", flags, steps),
        Case(part, "hand-written JAX", "jax", flags, steps, is_baseline=True),
        Case(part, "PyTorch", "torch", flags, steps, is_baseline=True),
    ]


def _fp8(flags: Flags) -> list[Case]:
    flags = {**flags, **_ONE_DEVICE}
    return [
        Case("fp8", "jshard", "jshard", flags, steps=300, is_baseline=True),
        Case("fp8", "jshard, FP8", "jshard", {**flags, "fp8": True}, steps=300),
    ]


def _starts(flags: Flags) -> list[Case]:
    return [Case("start", name, "start", {**flags, **_ONE_DEVICE}) for name in ("cold", "warm")]


def _gpu(devices: int, on_cpu: bool) -> Iterator[Case]:
    for part, flags in WORKLOADS.items():
        yield from _with_peers(part, flags)
    yield from _fp8(WORKLOADS["llama2-7b"])
    yield from _starts(WORKLOADS["llama2-7b"])


def _cpu(devices: int, on_cpu: bool) -> Iterator[Case]:
    yield from _with_peers("llama-tiny", _TINY)
    yield from _fp8({**_TINY, "dtype": "bfloat16"})
    yield from _starts(_TINY)


def _sharded_work(devices: int, on_cpu: bool) -> Flags:
    """Llama-2-7B with two sequences a GPU. Under eight GPUs get the layers that they hold."""
    work: Flags = {"model": "llama2-7b", "layers": min(32, 4 * devices), "seq": 4096}
    return {**(_TINY if on_cpu else work), "batch": 2 * devices}


def _fsdp(devices: int, on_cpu: bool) -> Iterator[Case]:
    layouts = {"zero3": (1, 3), "zero2": (1, 2), **({} if devices % 2 else {"tensor": (2, 3)})}
    for part, (model, zero) in layouts.items():
        mesh = f"data={devices // model},model={model}"
        flags = {**_sharded_work(devices, on_cpu), "mesh": mesh, "zero": zero}
        peer = "PyTorch FSDP2" if model == 1 else "PyTorch FSDP2 + TP"
        yield Case(part, "jshard", "jshard", flags, steps=10)
        yield Case(part, peer, "torch-fsdp", flags, steps=10, is_baseline=True)


def _maxtext(devices: int, on_cpu: bool) -> Iterator[Case]:
    """MaxText's recipe for H100s, and its other settings, of which the quickest is the baseline."""
    hosts, work = max(1, devices // 8), _sharded_work(devices, on_cpu)
    own = devices // hosts
    long = work if on_cpu else {**work, "model": "llama3-8b", "batch": devices, "seq": 8192}
    tensor = {"batch": max(hosts, long["batch"] // 2), "mesh": f"data={hosts},model={own}"}
    parts = {"llama2-7b": work, "llama3-8b": long, **({"tensor": long | tensor} if own > 1 else {})}
    for part, given in parts.items():
        for scan in (False, True) if part == "llama2-7b" else (True,):
            flags = {
                "mesh": f"replica={hosts},data={own}",
                **given,
                "scan": scan,
                "remat": "minimal",
            }
            form = "scanned" if scan else "unrolled"
            yield Case(part, f"jshard, {form}", "jshard", flags, steps=10)
            yield Case(part, f"MaxText, {form}", "maxtext", flags, steps=10, is_baseline=True)


def _layouts(devices: int, on_cpu: bool) -> Iterator[Case]:
    work = _sharded_work(devices, on_cpu)

    def case(part: str, mesh: str, zero: int, *switches: str, **more: Any) -> Case:
        name = ", ".join([mesh, f"ZeRO {zero}", *switches])
        return Case(part, name, "jshard", {**work, "mesh": mesh, "zero": zero, **more}, steps=10)

    everything = f"data={devices}"
    for zero in range(4):
        yield case("stages", everything, zero)
    yield case("forms", everything, 3, "scanned", scan=True)
    yield case("forms", everything, 3, "no overlap", overlap=False)
    yield case("forms", everything, 3, "2 microbatches", microbatches=2)
    yield case("forms", everything, 3, "FP8", fp8=True)
    for model in (size for size in (2, 4, 8) if devices % size == 0):
        yield case("meshes", f"data={devices // model},model={model}", 3)
    if devices % 2 == 0 and devices > 2:
        yield case("meshes", f"replica=2,data={devices // 2}", 3)


def _axes(devices: int, on_cpu: bool) -> Iterator[Case]:
    """Each part sets layouts with one more axis beside the best guess without it."""

    def case(part: str, work: Flags, mesh: str, *switches: str, **more: Any) -> Case:
        flags, is_plain = {**work, "mesh": mesh, **more}, not switches
        return Case(part, ", ".join([mesh, *switches]), "jshard", flags, 5, is_baseline=is_plain)

    work = {**_sharded_work(devices, on_cpu), "scan": True}
    seq = devices * (16 if on_cpu else 16_384)
    long = {**work, "model": work["model"] if on_cpu else "llama3-8b", "batch": 1, "seq": seq}
    long["remat"], context = "attention", f"data=1,context={devices}"
    yield case("long-context", long, f"data=1,model={devices}")
    yield case("long-context", long, context, "full remat", remat="full")
    for method in METHODS if devices > 1 else ():
        yield case("long-context", long, context, method, context_method=method)

    mixture = {**work, "model": "mixtral-tiny" if on_cpu else "mixtral-8x7b", "layers": devices}
    yield case("experts", mixture, f"data={devices}")
    config: Any = PRESETS[mixture["model"]]
    split = math.gcd(devices, config.experts)
    for headroom in (1.125, 1.5):
        mesh = f"data={devices // split},expert={split}"
        yield case("experts", mixture, mesh, f"headroom {headroom}", headroom=headroom)

    if devices % 2 == 0:
        deep = {**work, "layers": max(4, work.get("layers", 4)), "batch": 8 * devices}
        yield case("pipeline", deep, f"data={devices}", microbatches=8)
        for chunks, name in ((1, "1F1B"), (2, "interleaved")):
            mesh = f"stage=2,data={devices // 2}"
            yield case("pipeline", deep, mesh, name, microbatches=16, virtual_stages=chunks)


def _generation(devices: int, on_cpu: bool) -> Iterator[Case]:
    """TorchBench's tensor-parallel forward pass, then decoding on one device and on all."""
    model = {"model": "llama-tiny" if on_cpu else "llama2-7b", "zero": 0}
    everything = {**model, "mesh": f"data=1,model={devices}"}
    for tp in TP_PATHS:
        flags = {**everything, "batch": 1, "seq": 10, "dtype": "float16"}
        yield Case("forward", tp, "forward", flags, 100, is_baseline=tp == "compiler", tp=tp)
    for batch in (1, 32):
        work = {"batch": batch, "seq": 128}
        part, alone = f"batch-{batch}", {**model, **_ONE_DEVICE, **work}
        yield Case(part, "jshard", "decode", alone, steps=5)
        yield Case(part, "PyTorch", "torch-decode", alone, steps=5, is_baseline=True)
        for tp in TP_PATHS if devices > 1 else ():
            name = f"jshard on {devices}, {tp}"
            yield Case(part, name, "decode", {**everything, **work}, steps=5, tp=tp)


SUITES: dict[str, Callable[[int, bool], Iterator[Case]]] = {
    "gpu": _gpu,
    "fsdp": _fsdp,
    "maxtext": _maxtext,
    "layouts": _layouts,
    "axes": _axes,
    "generation": _generation,
    "cpu": _cpu,
}
