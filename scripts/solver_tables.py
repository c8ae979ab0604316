"""The tables in docs/solver.md: `python -m jshard.scripts.solver_tables [TABLE ...]`. No GPU."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

import jshard
import jshard.models
from jshard.scripts.devices import compilable_mesh
from jshard.scripts.flags import ClusterFlags, JobFlags
from jshard.scripts.job import make_job
from jshard.solver.optimum import find_optimum
from jshard.solver.problem import Problem
from jshard.solver.solve import make_request

Rows = Iterator[list[str]]

REPLAYS = [
    ("llama2-7b", "data=8", 16, 4096, "none", False),
    ("llama2-7b", "data=4,model=2", 16, 4096, "matmuls", True),
    ("llama2-7b", "data=2,model=4", 4, 4096, "matmuls", True),
    ("llama3-8b", "data=8", 8, 8192, "matmuls", True),
    ("llama3-8b", "data=8,model=8", 16, 8192, "matmuls", True),
    ("llama3-8b", "data=4,model=2", 8, 8192, "full", True),
    ("llama3-8b", "data=8,model=8", 32, 8192, "matmuls", True),
    ("llama3-70b", "data=64,model=4", 128, 8192, "attention", True),
    ("llama3-70b", "data=256", 256, 8192, "full", True),
    ("llama3-70b", "data=8,model=8", 16, 8192, "matmuls", True),
]


class Run(NamedTuple):
    """A published training run, in bfloat16. A selective or minimal remat stands as `matmuls`."""

    model: str
    hardware: str
    mesh: tuple[int, int, int]  # replica, data, model
    batch: int
    seq: int
    remat: str
    tokens_per_s: int  # on each GPU
    source: str
    is_held_out: bool = False  # of `Hardware.sustained_share`


_LOW_POWER, _FMS = "h100-500w-hbm2e", "fms-fsdp, README"
PUBLISHED = [
    Run("llama2-7b", "h100", (1, 8, 1), 16, 4096, "matmuls", 11_362, "JAX-Toolbox, MaxText"),
    Run("llama2-7b", "h100", (2, 8, 1), 64, 4096, "matmuls", 9_157, "MaxText, A3, April 2024"),
    Run("llama2-7b", "h100", (12, 8, 1), 192, 4096, "none", 9_600, _FMS),
    Run("llama3-8b", _LOW_POWER, (1, 8, 1), 16, 8192, "matmuls", 6_667, "torchtitan, 2024-12"),
    Run("llama3-8b", _LOW_POWER, (1, 8, 8), 96, 8192, "matmuls", 4_378, "torchtitan, 2025-06"),
    Run("llama2-7b", "a100", (16, 8, 1), 256, 4096, "none", 3_760, _FMS, True),
    Run("llama2-13b", "a100", (16, 8, 1), 128, 4096, "none", 1_700, _FMS, True),
    Run("llama2-70b", "a100", (1, 128, 1), 768, 4096, "full", 380, _FMS, True),
]
_OTHER_MODELS: dict[str, Any] = {
    "llama2-13b": (
        "llama2-7b",
        {"width": 5120, "layers": 40, "heads": 40, "kv_heads": 40, "mlp_width": 13_824},
    ),
    "llama2-70b": ("llama3-70b", {"vocabulary": 32_000}),
}


def replays() -> Rows:
    yield ["model", "mesh", "batch", "remat", "table", "solved", "predicted", "memory", "predicted"]
    for model, shape, batch, seq, remat, scan in REPLAYS:
        flags = JobFlags(
            model, mesh=shape, zero=3, batch=batch, seq=seq, microbatches=1, remat=remat, scan=scan
        )
        mesh = compilable_mesh(flags, ClusterFlags("h100"), jshard.HARDWARE["h100"])
        solved = make_job(dataclasses.replace(flags, auto=True), mesh)
        table: Any = make_job(flags, mesh).inspect()
        report: Any = solved.inspect()
        prediction: Any = solved.plan.prediction
        yield [
            *(model, shape, f"{batch}x{seq}", remat + ", scanned" * scan),
            f"{table.step_ms:.0f} ms",
            f"{report.step_ms:.0f} ms ({report.step_ms / table.step_ms - 1:+.1%})",
            f"{prediction.step_ms / report.step_ms - 1:+.0%}",
            f"{report.peak_bytes / 2**30:.1f} GiB",
            f"{prediction.peak_bytes / report.peak_bytes - 1:+.0%}",
        ]


def ideal_speed(run: Run, *, scan: bool = False) -> float:
    """Tokens a second on each GPU, under the model's own table."""
    preset, changes = _OTHER_MODELS.get(run.model, (run.model, {}))
    mesh = AbstractMesh(run.mesh, ("replica", "data", "model"))
    plan = jshard.solve(
        jshard.models.loss,
        functools.partial(jshard.models.create, preset, scan=scan, **changes),
        {"tokens": jax.ShapeDtypeStruct((run.batch, run.seq), "int32")},
        mesh,
        hardware=run.hardware,
        memory=float("inf"),
        rules=jshard.models.rules(preset),
        compute_dtype="bfloat16",
        remat=run.remat,
    )
    assert plan.prediction
    return run.batch * run.seq / mesh.size / plan.prediction.step_ms * 1e3


def published() -> Rows:
    yield [
        "run",
        "hardware",
        "mesh",
        "batch",
        "published",
        "at best",
        "expected",
        "left out",
        "source",
    ]
    ideals = {run: ideal_speed(run) for run in PUBLISHED}
    for run, ideal in ideals.items():
        others = [r.tokens_per_s / x for r, x in ideals.items() if r != run and not r.is_held_out]
        shares = jshard.HARDWARE[run.hardware].sustained_share, statistics.geometric_mean(others)
        expected, left_out = (ideal * share / run.tokens_per_s - 1 for share in shares)
        yield [
            *(run.model, run.hardware, "x".join(map(str, run.mesh)), f"{run.batch}x{run.seq}"),
            f"{run.tokens_per_s:,}",
            f"{ideal:,.0f}",
            f"{run.tokens_per_s * (1 + expected):,.0f} ({expected:+.0%})",
            "held out" if run.is_held_out else f"{left_out:+.0%}",
            run.source,
        ]


def _trace_seconds(layers: int) -> str:
    """What JAX itself takes to trace the model and its gradient, with no plan."""
    cpu = time.process_time()
    model = jax.eval_shape(lambda: jshard.models.create("llama3-8b", layers=layers))
    gradient = jax.grad(lambda *args: jshard.models.loss(*args).value)
    jax.make_jaxpr(gradient)(model, {"tokens": jax.ShapeDtypeStruct((16, 8192), "int32")})
    return f"{time.process_time() - cpu:.1f} s"


def _time(sizes: dict[str, int], batch: int, layers: int) -> list[str]:
    arguments = (
        jshard.models.loss,
        functools.partial(jshard.models.create, "llama3-8b", layers=layers),
        {"tokens": jax.ShapeDtypeStruct((batch, 8192), "int32")},
        AbstractMesh(tuple(sizes.values()), tuple(sizes)),
    )
    wall, cpu = time.perf_counter(), time.process_time()
    jshard.solve(*arguments, compute_dtype="bfloat16")
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )

    request = make_request(*arguments, "h100", compute_dtype="bfloat16")
    problem = Problem(request.trace(request.plan()), request.plan(), request.hardware)
    search = time.process_time()
    find_optimum(problem, request.memory, time.monotonic() + 60)
    search = time.process_time() - search
    mesh = ",".join(f"{name}={size}" for name, size in sizes.items())
    seconds = [f"{x:.1f} s" for x in (wall, cpu, search)]
    return [mesh, str(batch), str(layers), *seconds, str(len(problem.options)), f"{peak:.2f} GB"]


def times() -> Rows:
    yield [
        "mesh",
        "batch",
        "layers",
        "wall",
        "CPU",
        "one search",
        "choices",
        "memory",
        "JAX's trace",
    ]
    square = {"data": 8, "model": 8}
    for case in [
        *((square, 16, layers) for layers in (8, 32, 80)),
        (square, 64, 32),
        ({"replica": 4, **square}, 64, 32),
        ({"data": 8, "context": 2, "model": 4}, 16, 32),
    ]:
        yield [*_afresh(_time, *case), _afresh(_trace_seconds, case[2])]


def _afresh(function: Callable[..., Any], *args: Any) -> Any:
    """In a new process, so that nothing is cached."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


TABLES = {table.__name__: table for table in (replays, published, times)}


def main() -> None:
    if not set(sys.argv[1:]) <= set(TABLES):
        sys.exit(f"Name any of the tables {', '.join(TABLES)}, or none for all.")
    for name in sys.argv[1:] or TABLES:
        for number, cells in enumerate(TABLES[name]()):
            print(
                f"| {' | '.join(cells)} |" + f"\n{'|---' * len(cells)}|" * (number == 0), flush=True
            )
        print()


if __name__ == "__main__":
    main()
