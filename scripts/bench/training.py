"""jshard and the JAX peer as contenders, measured or compiled for GPUs that are not attached."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jshard
from jshard.models.finetuning.devices import attached_mesh
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.models.finetuning.job import Job
from jshard.scripts.bench import inputs
from jshard.scripts.bench.case import Case
from jshard.scripts.bench.jobs import attached_job, compile_only_job, predicted
from jshard.scripts.bench.peers import jax_train
from jshard.scripts.bench.timing import Step, jax_peak_bytes, time_training


def measure_jshard(case: Case, folder: Path) -> dict[str, Any]:
    step = jshard_step(attached_job(case))
    return {**time_training(step, np.load(folder / "tokens.npy")), "peak_bytes": jax_peak_bytes()}


def jshard_step(job: Job) -> Step:
    plan, tx = job.plan, inputs.optimizer()
    state, jitted = jshard.init_state(inputs.placed_weights(plan), tx, plan), job.jitted_step(tx)

    def step(tokens: np.ndarray) -> Callable[[], float]:
        nonlocal state
        state, metrics = jitted(state, jshard.shard_batch({"tokens": tokens}, plan))
        return metrics["loss"].item

    return step


def measure_jax(case: Case, folder: Path) -> dict[str, Any]:
    attached_mesh(JobFlags(**case.flags))  # For the same device, and the same share of its memory.
    step = jax_step(case.outline())
    return {**time_training(step, np.load(folder / "tokens.npy")), "peak_bytes": jax_peak_bytes()}


def jax_step(job: Job) -> Step:
    tx = inputs.optimizer()
    params = {path: jax.device_put(jax_train.flat(path, x)) for path, x in inputs.weights(job.plan)}
    state = params, tx.init(params)
    jitted = jax_train.make_step(job.config, tx, job.plan.compute_dtype, jax.devices()[0])

    def step(tokens: np.ndarray) -> Callable[[], float]:
        nonlocal state
        state, loss = jitted(state, tokens)
        return loss.item

    return step


def measure_start(case: Case, folder: Path) -> dict[str, Any]:
    """The whole `jshard train` command. The cases of a part share one cache, empty at first."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in case.flags.items()]
    command = [sys.executable, "-m", "jshard", "train", "--steps=1", *flags]
    started = time.perf_counter()
    subprocess.run([*command, f"--compile-cache={folder / 'cache'}"], check=True)
    return {"start_s": time.perf_counter() - started}


def predict_jshard(case: Case, cluster: ClusterFlags) -> dict[str, Any]:
    job, tx = compile_only_job(case, cluster), inputs.optimizer()
    state = jshard.abstract_state(job.create, tx, job.plan)
    return predicted(
        jshard.inspect(job.jitted_step(tx), state, job.batch_shapes, hardware=job.hardware)
    )


def predict_jax(case: Case, cluster: ClusterFlags) -> dict[str, Any]:
    job, tx = compile_only_job(case, cluster), inputs.optimizer()
    shapes = {p.path: jax.ShapeDtypeStruct(p.shape, p.dtype) for p in job.plan.placements}
    params = jax.eval_shape(lambda x: {path: jax_train.flat(path, x[path]) for path in x}, shapes)
    tokens = job.batch_shapes["tokens"]
    state = jax.tree.map(
        lambda x: x.update(sharding=tokens.sharding), (params, jax.eval_shape(tx.init, params))
    )
    step = jax_train.make_step(job.config, tx, job.plan.compute_dtype, job.plan.axes.device)
    return predicted(jshard.inspect(step, state, tokens, hardware=job.hardware))
