"""`jshard.models.finetune`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

import jshard
import jshard.trainer
from jshard import ShardingError
from jshard.data import Dataset
from jshard.data.course import BatchSizes
from jshard.models.finetuning.budget import parse_tokens
from jshard.models.finetuning.compile_cache import use_compile_cache
from jshard.models.finetuning.config_file import (
    ConfigFile,
    flags_as_table,
    format_config,
    saved_config_path,
)
from jshard.models.finetuning.data import markup, preview, read_data
from jshard.models.finetuning.devices import attached_mesh
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import Job, make_job
from jshard.models.finetuning.objectives.base import Setting
from jshard.models.finetuning.optimizers import RATE_FACTORS, make_optimizer, make_schedule
from jshard.models.finetuning.parsing import call_with_flags
from jshard.models.finetuning.runs import COMMAND, find_start, step_named, use_its_revisions
from jshard.models.finetuning.train_flags import TrainFlags
from jshard.trainer import Description
from jshard.trainer.cluster import require_same_settings
from jshard.trainer.feeds import are_own
from jshard.trainer.memory import require_room
from jshard.trainer.record import Record, begun_with, read_info, read_own_record, require_same_run
from jshard.trainer.reporting.plot import plot_loss
from jshard.utils.current_mesh import no_mesh
from jshard.utils.defaults import DefaultNumber
from jshard.utils.files import hub
from jshard.utils.files.disk import as_path
from jshard.utils.log import log, silenced
from jshard.utils.runtime import processes, watchdog

Summary = dict[str, Any]
OnEnd = Callable[[Summary], Any]

_VALIDATION_SEQUENCES = 1024
# Flags in which hosts may differ. Their data is compared by its tokens.
_OF_EACH_HOST = (
    *("data", "validation_data", "tokenizer", "chat_template", "data_cache"),
    *("compile_cache", "profile", "hang_timeout"),
)


def finetune(*, on_end: OnEnd | None = None, **flags: Any) -> Summary:
    """Do what `jshard train` does, on the devices that JAX has, and return the run's summary.

    Each of the command's flags is a keyword, as in `finetune(model="gpt2", lora_rank=8)`, and one
    that repeats takes a list. On several hosts, call it inside `jshard.trainer.join_cluster`.
    SIGTERM and Ctrl-C make it save, call `on_end` with the summary, and then take their effect.
    """

    def command(flags: JobFlags, run: TrainFlags, config: ConfigFile = None) -> Summary:
        run = dataclasses.replace(
            run, out=run.out and as_path(run.out), branch=run.branch and as_path(run.branch)
        )
        if run.preview:
            before = read_own_record(run.out, COMMAND) if run.out else None
            return {"examples": preview(flags, run, find_start(flags), before)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(watchdog.watching(run.hang_timeout, "--hang-timeout"))
            with watchdog.computing():
                mesh = attached_mesh(flags)
                stack.enter_context(no_mesh())
                if not processes.is_first():
                    stack.enter_context(silenced())
                before = processes.on_first(lambda: _record_to_go_on_from(run))
                job = _job(flags, run, mesh, before)
            return train_job(job, run, before, on_end)

    return call_with_flags(command, flags)


def _record_to_go_on_from(run: TrainFlags) -> Record | None:
    own = read_own_record(run.out, COMMAND) if run.out else None
    if own or not run.branch:
        return own
    if not (parent := read_own_record(run.branch, COMMAND)):
        raise ShardingError(f"--branch {run.branch} is not the folder of a run.")
    return parent


def _job(flags: JobFlags, run: TrainFlags, mesh: jax.sharding.Mesh, before: Record | None) -> Job:
    """The default batch and length depend on the devices, but a resumed run keeps its own."""
    options: Any = {"seed": run.seed, "tokenizer": run.tokenizer, "optimizer": run.optimizer}
    if not before:
        run.require_use()  # An earlier release may have saved such flags with a run.
        start = find_start(flags)
        return make_job(flags, mesh, start=start, markup=markup(flags, run, start), **options)
    use_its_revisions(before)
    options |= {
        "begun": before["identity"]["model"],
        "start": find_start(flags, before.get("notes")),
    }
    has_dropout = flags.dropout and begun_with(before) >= 3
    flags = dataclasses.replace(flags, seq=flags.seq or before["flags"]["seq"], dropout=has_dropout)
    with contextlib.suppress(ShardingError):  # It may not divide over this mesh.
        same = dataclasses.replace(flags, batch=flags.batch or before["flags"]["batch"])
        return make_job(same, mesh, **options)
    return make_job(flags, mesh, **options)


def train_job(
    job: Job, run: TrainFlags, before: Record | None = None, on_end: OnEnd | None = None
) -> Summary:
    """`before` is the record of the run that is resumed."""
    objective = job.objective
    rate = objective.lora_learning_rate if job.recipe.has_lora else objective.learning_rate
    rate = max(0.4 / job.config.width, 1.5e-4) if job.is_preset else rate
    run = dataclasses.replace(
        run, learning_rate=run.learning_rate or rate * RATE_FACTORS[run.optimizer]
    )
    start = processes.on_first(lambda: _start_of(run))
    if run.tokens:
        run = dataclasses.replace(run, steps=DefaultNumber(_steps_for_tokens(job, run, start)))
    shared = {COMMAND.option(name): x for name, x in vars(run).items() if name not in _OF_EACH_HOST}
    require_same_settings(job.plan, shared | {"the batch": f"{job.batch} x {job.seq}"}, "flags")
    use_compile_cache(run.compile_cache, job.plan.axes.device)

    # What can be refused without the data is refused before that is read.
    state = jshard.abstract_state(job.create, _optimizer(run, run.steps, before)[1], job.plan)
    require_room(state, job.plan, job.flags.model, COMMAND.option)
    about = _describe(job, run)
    if out := run.out:
        processes.on_first(lambda: require_same_run(out, about))
    with watchdog.computing():
        data = read_data(job, run, before)

    steps = data.steps(job.batch, run.epochs) if run.epochs else int(run.steps)
    schedule, tx = _optimizer(run, steps, before)
    about, batches, validation = _lessons(job, run, data, about)
    width = batches[0]["tokens"].shape[1] if are_own(batches) else job.tokens_per_step // job.batch
    summary = {"model": job.flags.model, "batch": job.batch, "seq": job.seq, "planned_steps": steps}

    def end(found: Summary) -> None:
        summary.update(found, data={"sequences": len(data), **data.counts})
        if out and run.plot and not found["stopped_by"]:
            processes.on_first(lambda: log(f"Drew {plot_loss(out, job.flags.model)}."))
        if on_end:
            on_end(summary)

    jshard.trainer.train(
        job.loss,
        job.create,
        tx,
        job.plan,
        batches,
        steps=steps,
        out=out,
        save_every=run.save_every,
        keep=run.keep,
        keep_every=run.keep_every,
        keep_best=run.keep_best,
        branch=run.branch,
        branch_step=start.get("branch_step"),
        skip_above=run.skip_above,
        tracker=run.tracker,
        save_frozen=not job.recipe.start.lasts,
        rng=job.rng,
        validation=validation,
        validate_every=run.validate_every,
        validate_first=bool(validation),
        patience=run.patience,
        learning_rate=schedule,
        tokens_per_step=lambda step: width * BatchSizes(job.batch, run.ramp).at(step),
        flops_per_token=job.flops_per_token,
        max_skipped=run.max_skipped,
        tensorboard=run.tensorboard,
        profile=run.profile,
        hang_timeout=0,  # The caller's covers the reading of the data too.
        load_params=lambda: job.recipe.first_params(job.plan),
        on_end=end,
        description=about,
    )
    return summary


def _lessons(
    job: Job, run: TrainFlags, data: Dataset, about: Description
) -> tuple[Description, Any, Any]:
    """`about` with the data's identity, the objective's batches, and its validation."""
    own, identity = data.batches(job.batch, seed=run.seed, epochs=run.epochs), about.identity or {}
    checked = dataclasses.replace(about, identity={**identity, "dataset": own.identity})
    if out := run.out:  # before the objective keeps anything there
        processes.on_first(lambda: require_same_run(out, checked))
    held = data.held_out
    most = None if held and held.has_chats else _VALIDATION_SEQUENCES
    setting = Setting(
        job.plan,
        job.batch,
        job.first_weights,
        seed=run.seed,
        epochs=run.epochs,
        validation_limit=run.validation_sequences or most,
        out=out,
        model_identity=[identity.get("model"), run.seed],
        course={"ramp": run.ramp, "weights_at": run.later_weights},
    )
    with watchdog.computing():
        batches = job.objective.batches(data, setting)
        validation = job.objective.validation(held, setting) if held else None
    if not are_own(batches):  # Those of a function are found by the step's number.
        fixed = {"--batch": job.batch, "weights": [run.weights, run.data_weights_at]}
        identity = {**identity, "dataset": own.identity | fixed}
        about = dataclasses.replace(about, identity=identity, notes={**own.notes, **about.notes})
    return about, batches, validation


def _start_of(run: TrainFlags) -> dict[str, Any]:
    """The position that it goes on from. Once a branch has a checkpoint, it needs no parent."""
    if (info := read_info(run.out) if run.out else None) or not run.branch:
        return dict((info or {}).get("position", {}))
    step = step_named(run.branch, run.branch_step)
    return {**(read_info(run.branch, step) or {}).get("position", {}), "branch_step": step}


def _steps_for_tokens(job: Job, run: TrainFlags, start: dict[str, Any]) -> int:
    """The run may have got to its `start` in batches of other sizes."""
    if job.tokens_per_step != job.batch * job.seq:
        raise ShardingError(
            f"--objective {job.flags.objective} takes --steps or --epochs, and no --tokens."
        )
    sizes, step = BatchSizes(job.batch, run.ramp), start.get("step", 0)
    wanted = -(-parse_tokens(run.tokens or "") // job.seq)
    left = wanted - start.get("sequences", sizes.before(step))
    return int(sizes.steps_for(sizes.before(step) + max(left, 0)))


def _optimizer(
    run: TrainFlags, steps: int, before: Record | None
) -> tuple[optax.Schedule, optax.GradientTransformation]:
    assert run.learning_rate
    schedule = make_schedule(
        run.learning_rate,
        steps,
        run.schedule,
        warmup=run.warmup_steps,
        decay_to=run.decay_to,
        decay_steps=run.decay_steps,
    )
    options: Any = {"weight_decay": run.weight_decay, "clip": run.clip}
    options["decays_lora"] = begun_with(before) >= 3
    return schedule, make_optimizer(schedule, steps, run.optimizer, **options)


def _describe(job: Job, run: TrainFlags) -> Description:
    """The folder keeps the flags, in its record and as a file for --config."""
    table = flags_as_table(dataclasses.replace(job.flags, batch=job.batch, seq=job.seq), run)
    table.pop("preview", None)
    if not (run.epochs or run.tokens):
        table["steps"] = int(run.steps)
    about = dataclasses.replace(COMMAND, model=job.flags.model, flags=table, identity={})
    if not (out := run.out):
        return about
    recipe, path = job.recipe, as_path(processes.on_first(lambda: str(saved_config_path(out))))
    model = processes.on_first(
        lambda: recipe.identity() | {"first weights": recipe.start.identity()}
    )
    sources = recipe.start.checkpoint, job.flags.adapter, run.tokenizer, run.chat_template
    revisions = {x: commit for x in sources if x and (commit := hub.revision_of(x))}
    # Its flags say what the model is, unless that came from another run, which may not last.
    described = None
    if recipe.start.notes:
        source = recipe.start.checkpoint and hub.absolute(recipe.start.checkpoint)
        described = jax.eval_shape(job.create).describe_for_run() | {"source": source}
    narrow = job.plan.state_dtype
    return dataclasses.replace(
        about,
        identity={
            "model": model,
            "objective": {"--objective": job.flags.objective.rpartition(":")[2]},
            "optimizer": {"--optimizer": run.optimizer, "--state-dtype": narrow and str(narrow)},
        },
        notes={"model": described, "revisions": revisions, **recipe.start.notes},
        files={path: format_config(table)},
        # A new row is a mean, which each mesh rounds in its own way.
        always_saved=("embed/embedding", "lm_head/kernel") if job.flags.grow_vocabulary else (),
        advice=f", or resume that run with --config {path}",
    )
