"""`jshard train`."""

import dataclasses
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import psutil
from typer import Option

import jshard
from jshard import ShardingError
from jshard.mesh import describe_sizes
from jshard.models.tokenizer import load_encoder
from jshard.scripts import text_data
from jshard.scripts.compile_cache import use_compile_cache
from jshard.scripts.devices import attached_mesh
from jshard.scripts.flags import AsJson, JobFlags
from jshard.scripts.job import Job, make_job
from jshard.scripts.optimizers import make_optimizer
from jshard.scripts.profiling import Profile
from jshard.scripts.progress import Progress, log, prepare_metrics_file
from jshard.text import format_bytes


@dataclasses.dataclass(frozen=True)
class TrainFlags:
    data: Annotated[
        Path | None, Option(help="A UTF-8 text file. Default: Python's help topics.")
    ] = None
    tokenizer: Annotated[
        str | None,
        Option(help="bytes, a tokenizer.json, a folder or a hub name. Default: the model's own."),
    ] = None
    steps: Annotated[int, Option(min=1, max=10**9, help="How many optimizer steps.")] = 300
    learning_rate: Annotated[
        float | None,
        Option("--learning-rate", "--lr", help="The peak. Default: by the model's width and kind."),
    ] = None
    seed: Annotated[
        int, Option(min=0, max=2**31 - 1, help="Of the weights and the data's order.")
    ] = 0
    out: Annotated[Path | None, Option(help="A folder for metrics.jsonl.")] = None
    profile: Annotated[
        bool, Option("--profile", help="Write a trace of a few steps to profile/ in --out.")
    ] = False
    compile_cache: Annotated[
        str | None,
        Option(metavar="DIR|off", help="Keep compiled steps. Default on a GPU: ~/.cache/jshard."),
    ] = None


def train_command(flags: JobFlags, run: TrainFlags, as_json: AsJson = False) -> None:
    """Train or fine-tune a model on a text file."""
    try:
        summary = train(make_job(flags, attached_mesh(flags), seed=run.seed), run)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ShardingError(
            f"Out of memory: {error}\nTry a smaller --batch or --seq, more --microbatches, or "
            "--remat full. jshard inspect shows what a step needs without running it."
        ) from error
    if as_json:
        print(json.dumps(summary))
    else:
        first, last = summary["first_loss"], summary["loss"]
        print(f"The loss went from {first:.4f} to {last:.4f} in {run.steps} steps.")


def train(job: Job, run: TrainFlags) -> dict[str, Any]:
    """Run the job, and return its first and last loss and its speed."""
    plan, device = job.plan, job.plan.axes.device
    tx = make_optimizer(_learning_rate(job, run), run.steps)
    _check_memory(job)
    batches = _batches(job, run)
    metrics_file = prepare_metrics_file(run.out) if run.out else None
    use_compile_cache(run.compile_cache, device)
    profile = Profile((run.out or Path()) / "profile" if run.profile else None, run.steps)
    kind = "simulated CPU" if device.platform == "cpu" else device.device_kind
    log(
        f"Training {job.flags.model} on {plan.mesh.size} {kind} devices: "
        f"{describe_sizes(dict(plan.mesh.shape))}, ZeRO {plan.zero}, {plan.compute_dtype}, "
        f"{job.batch} x {job.seq} tokens a step."
    )

    started = time.perf_counter()
    state = job.initial_state(tx)
    step = job.jitted_step(tx).lower(state, job.batch_shapes).compile()
    log(f"Set up and compiled in {time.perf_counter() - started:.0f} s.")

    progress = Progress(job, run.steps, metrics_file)
    previous = None
    with profile:
        for number, batch in enumerate(itertools.islice(batches, run.steps), start=1):
            state, metrics = profile.run(step, state, jshard.shard_batch(batch, plan))
            # A step's loss is read only once the next is queued, so the devices never wait.
            if previous:
                _record(progress, *previous)
            previous = number, metrics
    assert previous
    _record(progress, *previous)
    return {"model": job.flags.model, "batch": job.batch, "seq": job.seq, **progress.summary()}


def _check_memory(job: Job) -> None:
    """Simulated devices share the host's memory, and past that the system just kills the run."""
    needed = sum(job.plan.bytes_per_device.values()) * job.plan.mesh.size
    if job.plan.axes.device.platform == "cpu" and needed > psutil.virtual_memory().total:
        raise ShardingError(
            f"The state of {job.flags.model} takes {format_bytes(needed)}, more than this "
            "machine's memory. Train it on GPUs, cut it with --layers, or see how it would run "
            "with jshard inspect --hardware h100."
        )


def _record(progress: Progress, step: int, metrics: dict[str, Any]) -> None:
    loss = float(metrics["loss"])
    progress.record(step, loss)
    if not math.isfinite(loss):
        raise ShardingError(
            f"The loss is {loss} at step {step}. Try a lower --learning-rate, or a wider --dtype."
        )


def _learning_rate(job: Job, run: TrainFlags) -> float:
    if run.learning_rate is None:
        return max(0.4 / job.config.width, 1.5e-4) if job.is_preset else 5e-5
    if not 0 < run.learning_rate < math.inf:
        raise ShardingError(f"--learning-rate {run.learning_rate} must be a positive number.")
    return run.learning_rate


def _batches(job: Job, run: TrainFlags) -> Iterator[dict[str, Any]]:
    source = run.tokenizer or ("bytes" if job.is_preset else job.flags.model)
    encode = text_data.encode_bytes if source == "bytes" else load_encoder(source)
    tokens = text_data.read_tokens(run.data, encode)
    text_data.check_tokens(tokens, job.seq, job.config.vocabulary)
    epochs = run.steps * job.batch / (len(tokens) // job.seq)
    name = run.data or "Python's help topics"
    log(f"Read {len(tokens):,} tokens from {name}; the run makes {epochs:.2f} passes over them.")
    return text_data.batches(tokens, job.batch, job.seq, run.seed)
