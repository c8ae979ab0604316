"""A job and its flags as a run of `jshard.trainer`."""

import contextlib
import dataclasses
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import optax

from jshard.scripts.compile_cache import use_compile_cache
from jshard.scripts.job import Job
from jshard.scripts.optimizers import RATE_FACTORS, make_optimizer, make_schedule
from jshard.scripts.training import feed, memory, record
from jshard.scripts.training.config_file import (
    flags_as_table,
    format_config,
    saved_config_path,
)
from jshard.scripts.training.data_identity import data_identity
from jshard.scripts.training.flags import TrainFlags
from jshard.scripts.training.hosts import require_agreement
from jshard.scripts.training.orbax_noise import quieten_orbax
from jshard.scripts.training.plot import plot_loss
from jshard.trainer.folder import RunFolder
from jshard.trainer.record import VERSION
from jshard.trainer.run import run_task
from jshard.trainer.settings import Caller, Settings
from jshard.trainer.task import Task
from jshard.utils.log import log
from jshard.utils.runtime import processes, watchdog


def train(job: Job, run: TrainFlags, version: int = VERSION) -> dict[str, Any]:
    """Run the job, or what is left of it, and return its first and last loss and its speed.

    `version` is that of the record that the run began with.
    """
    peak = run.learning_rate or _default_rate(job) * RATE_FACTORS[run.optimizer]
    run = dataclasses.replace(run, learning_rate=peak, out=run.out and run.out.expanduser())
    require_agreement(job, run)
    use_compile_cache(run.compile_cache, job.plan.axes.device)
    if job.flags.dropout and (rates := job.recipe.unused_dropout()):
        named = ", ".join(f"{name}={rate}" for name, rate in rates.items())
        log(f"jshard has no dropout there, so it does not apply {named}.")
    # What can be refused without the data is refused before that is read.
    memory.Fit(job, _optimizer(run, run.steps, version)[1])
    with contextlib.ExitStack() as stack:
        folder = None
        if out := run.out:
            quieten_orbax()
            identity = processes.on_first(lambda: record.model_identity(job, run))
            advice = processes.on_first(lambda: record.resuming_advice(out))
            folder = stack.enter_context(RunFolder(out, run.keep, identity, Caller.COMMAND, advice))
        with watchdog.computing():
            data = feed.read_data(job, run)
        steps = int(data.steps or run.steps)
        if folder:
            folder.require(data_identity(data, run))
            _describe(folder, job, run, data)
        schedule, tx = _optimizer(run, steps, version)
        with memory.Fit(job, tx) as fit:
            task = _task(job, run, data, schedule, tx, fit)
            summary = run_task(task, _settings(job, run, steps), folder).summary
        if out and run.plot and not summary["stopped_by"]:
            with watchdog.computing():
                processes.on_first(lambda: log(f"Drew {plot_loss(out, job.flags.model)}."))
    shape = {"batch": job.batch, "seq": job.seq, "planned_steps": steps}
    return {"model": job.flags.model, **shape, **summary, "data": data.summary}


class _Feed:
    """Its position counts sequences, so that a resumed run may change its batch."""

    def __init__(self, job: Job, data: feed.Data, seed: int) -> None:
        self._job, self._data, self._seed = job, data, seed
        self._sequences = 0

    def start(self, step: int, position: Mapping[str, Any]) -> Generator[Any, None, None]:
        self._sequences = position.get("sequences", 0)
        for batch in feed.sharded_batches(self._job, self._data, self._seed, self._sequences):
            self._sequences += self._job.batch
            yield batch

    def require_same_data(self, position: Mapping[str, Any]) -> None:
        """The folder has compared the digest of all the tokens."""

    def position(self) -> dict[str, Any]:
        return {"sequences": self._sequences}


def _optimizer(
    run: TrainFlags, steps: int, version: int
) -> tuple[optax.Schedule, optax.GradientTransformation]:
    assert run.learning_rate
    schedule = make_schedule(
        run.learning_rate, steps, run.schedule, warmup=run.warmup_steps, decay_to=run.decay_to
    )
    return schedule, make_optimizer(
        schedule,
        steps,
        run.optimizer,
        weight_decay=run.weight_decay,
        clip=run.clip,
        decays_lora=version >= 3,
    )


def _task(
    job: Job,
    run: TrainFlags,
    data: feed.Data,
    schedule: optax.Schedule,
    tx: optax.GradientTransformation,
    fit: memory.Fit,
) -> Task:
    held_out = data.validation
    validation = feed.Validation(job, held_out, run.validation_sequences) if held_out else None
    return Task(
        plan=job.plan,
        abstract_state=fit.state,
        initial_state=lambda: job.initial_state(tx),
        compile=fit.compile,
        feed=_Feed(job, data, run.seed),
        description=job.flags.model,
        batch_description=f"{job.batch} x {job.seq} tokens a step",
        validate=(lambda state, _: validation(state.params)) if validation else None,
        learning_rate=schedule,
        tokens_per_step=job.batch * job.seq,
        flops_per_token=job.flops_per_token,
        # A new row is a mean, which each mesh rounds in its own way.
        always_saved=("embed/embedding", "lm_head/kernel") if job.flags.grow_vocabulary else (),
    )


def _settings(job: Job, run: TrainFlags, steps: int) -> Settings:
    return Settings(
        caller=Caller.COMMAND,
        steps=steps,
        steps_option="epochs" if run.epochs else "steps",
        out=run.out,
        save_every=run.save_every,
        # A preset's random weights are kept nowhere else, and other devices may draw other ones.
        save_frozen=job.is_preset,
        max_skipped=run.max_skipped,
        tensorboard=run.tensorboard,
        profile=run.profile,
        validate_every=run.validate_every,
    )


def _describe(folder: RunFolder, job: Job, run: TrainFlags, data: feed.Data) -> None:
    """Have the folder keep the flags, in its record and as a file for --config."""
    table = flags_as_table(dataclasses.replace(job.flags, batch=job.batch, seq=job.seq), run)
    table.pop("preview", None)
    if not run.epochs:
        table["steps"] = int(run.steps)
    path = Path(processes.on_first(lambda: str(saved_config_path(folder.out))))
    notes = data.notes | {"revisions": record.revisions(job, run)}
    folder.describe(table, notes, {path: format_config(table)})


def _default_rate(job: Job) -> float:
    return max(0.4 / job.config.width, 1.5e-4) if job.is_preset else 5e-5
