"""Time one operation on every device at once, leaving out the time to dispatch it."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Operation = Callable[[jax.Array, jax.Array], jax.Array]

_REPEATS = 5
# Where noise swallows the difference of two timings, this share of the longer one stands for it.
_LEAST_SHARE = 0.05


def seconds_per_call(
    operation: Operation, mesh: Mesh, shape: tuple[int, ...], dtype: Any, calls: int = 8
) -> float:
    """The time of `x = operation(x, y)`, where each device has random arrays of `shape`.

    A long chain of calls and a short one cost the same to dispatch, so their difference has none.
    """
    x, y = _random_pair(mesh, shape, dtype)()
    short, long = (
        median_seconds(functools.partial(chain(operation, mesh, count), x, y))
        for count in (1, 1 + calls)
    )
    return max(long - short, long * _LEAST_SHARE) / calls


@functools.cache
def _random_pair(mesh: Mesh, shape: tuple[int, ...], dtype: Any) -> Any:
    """A program that draws two arrays. A GPU multiplies zeros faster than it does real data."""

    def draw() -> tuple[jax.Array, jax.Array]:
        whole = (mesh.size * shape[0], *shape[1:])
        x, y = (jax.random.normal(jax.random.key(i), whole, dtype) for i in (0, 1))
        return x, y

    return jax.jit(draw, out_shardings=NamedSharding(mesh, P(mesh.axis_names)))


def chain(operation: Operation, mesh: Mesh, count: int) -> Any:
    """One program of `count` calls, each of which needs the one before."""

    def run(x: jax.Array, y: jax.Array) -> jax.Array:
        for _ in range(count):
            x = operation(x, y)
        return x

    spec, is_gpu = P(mesh.axis_names), mesh.devices.flat[0].platform == "gpu"
    return jax.jit(
        jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec),
        compiler_options={"xla_gpu_enable_triton_gemm": False} if is_gpu else None,  # as in a step
    )


def median_seconds(run: Callable[[], Any]) -> float:
    """The first run compiles, and is left out."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def after(x: jax.Array, results: Any) -> jax.Array:
    """`x` with one element changed, which XLA cannot know until it has made all of `results`."""
    corners = [y[(-1,) * y.ndim] for y in jax.tree.leaves(jax.lax.optimization_barrier(results))]
    return x.at[(0,) * x.ndim].set(sum(corners).astype(x.dtype))  # type: ignore[union-attr]
