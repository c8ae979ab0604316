"""The tables in docs/results.md: `python -m jshard.scripts.solver_tables [TABLE ...]`. No GPU."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh

import jshard
import jshard.models
from jshard.models.finetuning.devices import compilable_mesh
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.models.finetuning.job import make_job
from jshard.scripts.solver_tables import published_runs
from jshard.solver.ilp.optimum import find_optimum
from jshard.solver.ilp.problem import Problem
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


def replays() -> Rows:
    yield ["model", "mesh", "batch", "remat", "table", "solved", "predicted", "memory", "predicted"]
    for model, shape, batch, seq, remat, scan in REPLAYS:
        flags = JobFlags(
            model,
            mesh=shape,
            zero=3,
            batch=batch,
            seq=seq,
            microbatches=1,
            remat=remat,
            scan=scan,
            shortlist=0,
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


def published() -> Rows:
    runs = [*map(published_runs.compare, published_runs.read_runs())]
    yield from _beside_predictions(runs, "residual")
    print(f"\n{published_runs.fit(runs)}")


def held_out() -> Rows:
    runs = [*map(published_runs.compare, published_runs.read_test_runs())]
    yield from _beside_predictions(runs, "error")
    errors = [abs(x.shipped_error) for x in runs]
    print(
        f"\nThe error is {statistics.mean(errors):.0%} on average, and {max(errors):.0%} at worst."
    )


def _beside_predictions(runs: list[published_runs.Comparison], difference: str) -> Rows:
    yield ["run", "GPU", "mesh", "batch", "published", "at best", "expected", difference, "source"]
    for x in runs:
        run, speed = x.run, float(x.run["tokens_per_s"])
        speeds = speed, speed * x.published / x.ideal, speed * (1 + x.shipped_error)
        yield [
            run["model"] + ", FP8" * (run["dtype"] == "fp8"),
            *(run["hardware"], run["mesh"], f"{run['batch']}x{run['seq']}"),
            *(f"{n:,.0f}" for n in speeds),
            *(f"{x.shipped_error:+.0%}", run["framework"]),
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
        ({"data": 8, "outer": 2, "model": 4}, 16, 32),
    ]:
        yield [*_afresh(_time, *case), _afresh(_trace_seconds, case[2])]


def _afresh(function: Callable[..., Any], *args: Any) -> Any:
    """In a new process, so that nothing is cached."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


TABLES = {table.__name__: table for table in (replays, published, held_out, times)}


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
