"""`jshard train`."""

import contextlib
import dataclasses
import json
import signal
import time
from typing import Annotated, Any

import jax
import optax
import typer

from jshard import ShardingError
from jshard.scripts.compile_cache import use_compile_cache
from jshard.scripts.devices import attached_mesh
from jshard.scripts.flags import AsJson, JobFlags
from jshard.scripts.job import Job, make_job
from jshard.scripts.launching import rank_or_launch
from jshard.scripts.optimizers import RATE_FACTORS, make_optimizer, make_schedule
from jshard.scripts.training import feed, memory, record
from jshard.scripts.training.config_file import ConfigFile, flags_as_table
from jshard.scripts.training.data_identity import data_identity
from jshard.scripts.training.flags import HostFlags, TrainFlags
from jshard.scripts.training.folder import Position, RunFolder
from jshard.scripts.training.hosts import joined, require_agreement
from jshard.scripts.training.loop import Loop
from jshard.scripts.training.plot import plot_loss
from jshard.sharding.mesh import describe_sizes
from jshard.utils import processes
from jshard.utils.log import log

# What a shell leaves after --data when it expands a glob.
MoreData = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="MORE-DATA")]


def train_command(
    flags: JobFlags,
    run: TrainFlags,
    as_json: AsJson = False,
    hosts: HostFlags = HostFlags(),  # noqa: B008 (it is frozen)
    config: ConfigFile = None,
    more_data: MoreData = None,
) -> None:
    """Train or fine-tune a model, on one host or many. Run it again to resume."""
    if more_data and (not run.data or run.validation_data):
        raise ShardingError(f"{more_data[0]} follows no flag. If a glob gave it, quote the glob.")
    run = dataclasses.replace(run, data=[*(run.data or ()), *(more_data or ())])
    rank = rank_or_launch(hosts, simulated=bool(flags.cpu_devices))
    with joined(rank, hosts.peer_timeout):
        summary = train(_job(flags, run), run)
    if processes.is_first():
        print(json.dumps(summary) if as_json else _in_words(summary, run))
    if summary["stopped_by"]:
        raise typer.Exit(128 + signal.Signals[summary["stopped_by"]])


def train(job: Job, run: TrainFlags) -> dict[str, Any]:
    """Run the job, or what is left of it, and return its first and last loss and its speed."""
    peak = run.learning_rate or _default_rate(job) * RATE_FACTORS[run.optimizer]
    run = dataclasses.replace(run, learning_rate=peak, out=run.out and run.out.expanduser())
    schedule = make_schedule(
        peak, run.steps, run.schedule, warmup=run.warmup_steps, decay_to=run.decay_to
    )
    tx = make_optimizer(
        schedule, run.steps, run.optimizer, weight_decay=run.weight_decay, clip=run.clip
    )
    require_agreement(job, run)
    # On CPUs only process 0 would find its programs cached, and Gloo has hung on such a mixture.
    is_cpu_cluster = jax.process_count() > 1 and job.plan.axes.device.platform == "cpu"
    use_compile_cache("off" if is_cpu_cluster else run.compile_cache, job.plan.axes.device)
    with contextlib.ExitStack() as stack:
        fit = stack.enter_context(memory.Fit(job, tx))
        folder = None
        if run.out:
            identity = processes.on_first(lambda: record.model_identity(job, run))
            folder = stack.enter_context(RunFolder(run.out, run.keep, identity))
        summary = _train(job, run, schedule, tx, folder, fit)
        if run.plot and not summary["stopped_by"] and (out := run.out):
            processes.on_first(lambda: log(f"Drew {plot_loss(out, job.flags.model)}."))
    return {"model": job.flags.model, "batch": job.batch, "seq": job.seq, **summary}


def _train(
    job: Job,
    run: TrainFlags,
    schedule: optax.Schedule,
    tx: optax.GradientTransformation,
    folder: RunFolder | None,
    fit: memory.Fit,
) -> dict[str, Any]:
    data, started = feed.read_data(job, run), time.perf_counter()
    state, position = None, Position()
    if folder:
        folder.require(data_identity(data, run))
        state, position = folder.restore(fit.state)
    is_done = position.step >= run.steps
    if is_done:
        log(f"{run.out} has reached step {position.step}. For more, raise --steps.")
    else:
        log(_described(job))
        step = fit.compile(feed.batch_shapes(job, data))
        state = state or job.initial_state(tx)
        log(f"Set up and compiled in {time.perf_counter() - started:.0f} s.")
    if folder:
        flags = dataclasses.replace(job.flags, batch=job.batch, seq=job.seq)
        table = None if is_done else flags_as_table(flags, run)
        folder.begin(position.step, table, tensorboard=run.tensorboard)

    held_out = data.validation
    validation = feed.Validation(job, held_out, run.validation_sequences) if held_out else None
    loop = Loop(job, run, schedule, position, folder, validation)
    if state and not is_done:
        loop.train(step, state, feed.sharded_batches(job, data, run.seed, position.sequences))
    return loop.summary()


def _job(flags: JobFlags, run: TrainFlags) -> Job:
    """The default batch and length depend on the devices, but a resumed run keeps its own."""
    mesh, out = attached_mesh(flags), run.out
    before = processes.on_first(lambda: record.read_record(out.expanduser())) if out else None
    if before:
        flags = dataclasses.replace(flags, seq=flags.seq or before["flags"]["seq"])
        with contextlib.suppress(ShardingError):  # It may not divide over this mesh.
            same = dataclasses.replace(flags, batch=flags.batch or before["flags"]["batch"])
            return make_job(same, mesh, seed=run.seed)
    return make_job(flags, mesh, seed=run.seed)


def _default_rate(job: Job) -> float:
    return max(0.4 / job.config.width, 1.5e-4) if job.is_preset else 5e-5


def _described(job: Job) -> str:
    plan, device = job.plan, job.plan.axes.device
    kind = "simulated CPU" if device.platform == "cpu" else device.device_kind
    spread = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return (
        f"Training {job.flags.model} on {plan.mesh.size} {kind} devices{spread}: "
        f"{describe_sizes(dict(plan.mesh.shape))}, ZeRO {plan.zero}, {plan.compute_dtype}, "
        f"{job.batch} x {job.seq} tokens a step."
    )


def _in_words(summary: dict[str, Any], run: TrainFlags) -> str:
    steps = summary["steps"]
    if summary["stopped_by"]:
        advice = " Run the same command to resume." if run.out and run.save_every != 0 else ""
        return f"Stopped by {summary['stopped_by']} after step {steps} of {run.steps}.{advice}"
    first, last = (
        "unknown" if summary[name] is None else f"{summary[name]:.4f}"
        for name in ("first_loss", "loss")
    )
    return f"The loss went from {first} to {last} in {steps} steps."
