"""`jshard train`."""

import contextlib
import dataclasses
import json
import signal
from typing import Annotated, Any

import typer
from jax.sharding import Mesh

from jshard import ShardingError
from jshard.scripts.devices import attached_mesh
from jshard.scripts.flags import AsJson, JobFlags
from jshard.scripts.job import Job, make_job
from jshard.scripts.launching import rank_or_launch
from jshard.scripts.training import feed, record
from jshard.scripts.training.config_file import (
    ConfigFile,
)
from jshard.scripts.training.flags import HostFlags, TrainFlags
from jshard.scripts.training.hosts import joined
from jshard.scripts.training.run import train
from jshard.trainer.record import Record, begun_with
from jshard.utils.runtime import processes, watchdog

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
    if run.preview:
        return feed.preview(flags, run, as_json)
    rank = rank_or_launch(hosts, simulated=bool(flags.cpu_devices))
    with joined(rank, hosts.peer_timeout), watchdog.watching(run.hang_timeout, "--hang-timeout"):
        with watchdog.computing():
            mesh, out = attached_mesh(flags), run.out and run.out.expanduser()
            before = processes.on_first(lambda: record.read_record(out)) if out else None
            job = _job(flags, run, mesh, before)
        summary = train(job, run, begun_with(before))
    if processes.is_first():
        print(json.dumps(summary) if as_json else _in_words(summary, run))
    if summary["stopped_by"]:
        raise typer.Exit(128 + signal.Signals[summary["stopped_by"]])


def _job(flags: JobFlags, run: TrainFlags, mesh: Mesh, before: Record | None) -> Job:
    """The default batch and length depend on the devices, but a resumed run keeps its own."""
    options: Any = {"seed": run.seed, "tokenizer": run.tokenizer, "optimizer": run.optimizer}
    if before:
        record.use_its_revisions(before)
        options["begun"] = before["identity"]["model"]
        if begun_with(before) < 3:  # Those had no dropout.
            flags = dataclasses.replace(flags, dropout=False)
        flags = dataclasses.replace(flags, seq=flags.seq or before["flags"]["seq"])
        with contextlib.suppress(ShardingError):  # It may not divide over this mesh.
            same = dataclasses.replace(flags, batch=flags.batch or before["flags"]["batch"])
            return make_job(same, mesh, **options)
    else:  # An earlier release may have saved such flags with a run.
        run.require_use()
    return make_job(flags, mesh, markup=feed.markup(flags, run), **options)


def _in_words(summary: dict[str, Any], run: TrainFlags) -> str:
    steps = summary["steps"]
    if summary["stopped_by"]:
        advice = " Run the same command to resume." if run.out and run.save_every != 0 else ""
        planned = summary["planned_steps"]
        return f"Stopped by {summary['stopped_by']} after step {steps} of {planned}.{advice}"
    first, last = (
        "unknown" if summary[name] is None else f"{summary[name]:.4f}"
        for name in ("first_loss", "loss")
    )
    return f"The loss went from {first} to {last} in {steps} steps."
