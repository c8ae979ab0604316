"""The parts, in order of value. Each is one Python process, and a reading of what it gives."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from . import ROOT, findings


@dataclasses.dataclass(frozen=True)
class Host:
    out: Path
    gpus: tuple[str, ...]  # none, in a rehearsal
    data: Path | None = None

    @property
    def data_flags(self) -> list[str]:
        return [f"--data={self.data}"] if self.data else []


@dataclasses.dataclass(frozen=True)
class Part:
    arguments: Callable[[Host, Path], list[str]]  # Python's, given a folder of the part's own
    read: Callable[[findings.Output], findings.Findings]
    seconds: float = 470
    dumps_programs: bool = False
    needs_pairs: bool = False  # of GPUs


def _imports(host: Host, scratch: Path) -> list[str]:
    return ["-m", "scripts.gpu_host.imports"]


def _check(host: Host, scratch: Path) -> list[str]:
    return ["-m", "jshard", "check", "--json", *([] if host.gpus else ["--cpu-devices=2"])]


def _tests(host: Host, scratch: Path) -> list[str]:
    """Only the files that have such a test, since the others may import what the host lacks."""
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [
        str(path.relative_to(ROOT)) for path in paths if b"pytest.mark.gpu" in path.read_bytes()
    ]
    return ["-m", "pytest", "-m", "gpu", "-v" if host.gpus else "--collect-only", *files]


def _train(steps: int, host: Host) -> list[str]:
    tiny = ["--model=llama-tiny", "--layers=1", "--dtype=bfloat16", "--cpu-devices=2", "--steps=8"]
    size = ["--model=llama3.2-1b", f"--steps={steps}"] if host.gpus else tiny
    return ["-m", "jshard", "train", "--json", *size, *host.data_flags]


def _main_job(host: Host, scratch: Path) -> list[str]:
    return [*_train(100, host), "--compile-cache=off"]  # XLA dumps only what it compiles.


def _profile(host: Host, scratch: Path) -> list[str]:
    return [*_train(8, host), "--profile", f"--out={scratch / 'run'}", "--save-every=0"]


def _bench(real: str, rehearsed: str, host: Host, scratch: Path) -> list[str]:
    work = real if host.gpus else f"{rehearsed} --layers=1 --steps=1 --seq=16"
    return ["-m", "jshard", "bench", *work.split(), f"--out={scratch}", *host.data_flags]


def _benchmark(real: str, rehearsed: str, needs_pairs: bool = False) -> Part:
    arguments = functools.partial(_bench, real, rehearsed)
    return Part(arguments, findings.of_benchmark, needs_pairs=needs_pairs)


_TINY = "--suite=cpu --part=llama-tiny"
_AXES = "--suite=axes --part"
_DECODE = "--suite=generation --part=batch-1"
_FSDP, _FSDP_TP = "--suite=fsdp --part=zero3", "--suite=fsdp --part=tensor"

PARTS = {
    "imports": Part(_imports, findings.of_imports, seconds=120),
    "check": Part(_check, findings.of_check, seconds=300),
    "tests": Part(_tests, findings.of_tests),
    "train": Part(_main_job, findings.of_training, dumps_programs=True),
    "llama3.2-1b": _benchmark("--suite=gpu --part=llama3.2-1b", _TINY),
    "fp8": _benchmark("--suite=gpu --part=fp8", "--suite=cpu --part=fp8"),
    "decode": _benchmark(_DECODE, f"{_DECODE} --cpu-devices=1"),
    "llama2-7b": _benchmark("--suite=gpu --part=llama2-7b", _TINY),
    "gpt2": _benchmark("--suite=gpu --part=gpt2", f"{_TINY} --model=gpt2-tiny"),
    "fsdp": _benchmark(_FSDP, f"{_FSDP} --cpu-devices=2"),
    "fsdp-tp": _benchmark(_FSDP_TP, f"{_FSDP_TP} --cpu-devices=2", needs_pairs=True),
    **{
        part: _benchmark(f"{_AXES}={part}", f"{_AXES}={part} --cpu-devices=1")
        for part in ("long-context", "experts")
    },
    "profile": Part(_profile, findings.of_profile),
}
