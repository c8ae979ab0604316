"""The host memory that loading a checkpoint takes: `python -m jshard.scripts.bench.loading`."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil

import jshard
import jshard.models
from jshard.scripts.bench import inputs
from jshard.utils.text import format_bytes


def _write(folder: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    plan = jshard.make_plan(
        lambda: jshard.models.create("llama2-7b", layers=10), jshard.make_mesh()
    )
    jshard.models.export(inputs.placed_weights(plan, jnp.bfloat16), folder)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.get_context("spawn").Process(target=_write, args=[folder])
        writer.start()
        writer.join()
        mesh = jshard.make_mesh(data=4, model=2)
        before, started = psutil.Process().memory_info().rss, time.perf_counter()
        arrays = jax.tree.leaves(jshard.models.load(folder, dtype="bfloat16", mesh=mesh))
        seconds = time.perf_counter() - started
        stored = sum(path.stat().st_size for path in Path(folder).iterdir())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
    held = sum(shard.data.nbytes for x in arrays for shard in x.addressable_shards)
    print(
        f"Loaded {format_bytes(stored)} in {seconds:.0f} s. Beside what the simulated devices "
        f"hold, the peak was {format_bytes(peak - before - held)}. The largest tensor is "
        f"{format_bytes(max(x.nbytes for x in arrays))}."
    )


if __name__ == "__main__":
    main()
