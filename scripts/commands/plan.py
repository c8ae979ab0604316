"""`jshard plan`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import jshard
from jshard.hardware.memory import usable_memory
from jshard.models.finetuning.budget import BudgetFlags
from jshard.models.finetuning.devices import (
    attached_mesh,
    compilable_mesh,
    target_hardware,
    target_mesh,
)
from jshard.models.finetuning.flags import AsJson, ClusterFlags, JobFlags
from jshard.models.finetuning.job import Job
from jshard.models.finetuning.layout import predict, with_saved_layout
from jshard.models.finetuning.optimizers import Optimizer
from jshard.models.finetuning.solving import parse_bytes
from jshard.scripts.commands.entry import Entry, EntryJob, check_flags, job_for
from jshard.scripts.commands.inspect import check_writable, save
from jshard.scripts.commands.outlook import Html, in_words, layouts, outlook, page
from jshard.sharding.plan.rules_file import format_rules
from jshard.utils.log import log
from jshard.utils.text import format_bytes, format_table


@dataclasses.dataclass(frozen=True)
class PlanFlags:
    save: Annotated[
        Path | None,
        Option("--save", "--out", dir_okay=False, help="Save the plan as a file for --rules."),
    ] = None
    confirm: Annotated[
        bool, Option("--confirm", help="Compile the step, and exit with 1 if it does not fit.")
    ] = False
    html: Html = None
    optimizer: Annotated[Optimizer, Option(help="As in jshard train.")] = "adamw"


def plan_command(
    flags: JobFlags,
    cluster: ClusterFlags,
    output: PlanFlags,
    length: BudgetFlags,
    entry: Entry = None,
    as_json: AsJson = False,
) -> None:
    """Show where each parameter would be stored and used, from shapes alone."""
    check_writable(output.save, output.html)
    check_flags(entry, flags)
    if length.tokens and flags.objective == "grpo":
        raise jshard.ShardingError("plan does not price GRPO's sampling. Give --tokens to inspect.")
    flags, hardware = with_saved_layout(flags), target_hardware(cluster)
    if hardware and (output.confirm or output.html):
        mesh: Any = compilable_mesh(flags, cluster, hardware)
    else:
        mesh = target_mesh(flags, cluster) if hardware else attached_mesh(flags)
    job = job_for(entry, flags, mesh, hardware, output.optimizer)
    if output.save:
        save(output.save, format_rules(job.plan, batch=job.batch, seq=job.seq))
        others = " --scan" * flags.scan + " --fp8" * flags.fp8
        if flags.mask_documents:
            others += " --mask-documents"
        model = (
            f"Use it with --entry {entry}"
            if entry is not None
            else f"Train with --model {flags.model}"
        )
        log(f"Saved the plan. {model}{others} --rules {output.save}")
    if not as_json:
        print(job.plan, *_verdicts(job), sep="\n\n", flush=True)

    report = None
    if output.confirm or output.html:
        log("Compiling the step ...")
        report = job.inspect()
    confirmed = _confirm(job, report) if report and output.confirm else None
    step_ms = _step_ms(job, report, length)
    ahead = outlook(job, length, step_ms)
    if report and output.html:
        save(output.html, page(job, report, ahead))
    if as_json:
        extra = {"model": job.flags.model, "batch": job.batch, "seq": job.seq, **_speeds(job)}
        candidates = [dataclasses.asdict(candidate) for candidate in job.candidates]
        extra |= {"candidates": candidates, "confirmed": confirmed, **ahead}
        extra["sustained_step_ms"] = step_ms
        extra |= {"flags": job.repeating_flags} if candidates else {}
        print(json.dumps({**json.loads(job.plan.to_json()), **extra}))
    elif confirmed:
        timing = f" It replays in {confirmed['step_ms']:.1f} ms." if confirmed["step_ms"] else ""
        verdict = "fits" if confirmed["fits"] else "does not fit"
        print(
            f"\nCompiled, it needs {format_bytes(confirmed['peak_bytes'])} and {verdict}.{timing}"
        )
    for line in [] if as_json else in_words(ahead):
        print(line)
    if confirmed and not confirmed["fits"]:
        raise typer.Exit(1)


def _speeds(job: Job | EntryJob) -> dict[str, float]:
    if (prediction := job.plan.prediction) is None:
        return {}
    tokens = job.tokens_per_step / job.plan.mesh.size * 1e3
    return {
        "step_ms": prediction.step_ms,
        "peak_bytes": prediction.peak_bytes,
        "tokens_per_s_per_device": tokens / prediction.sustained_step_ms,
        "ideal_tokens_per_s_per_device": tokens / prediction.step_ms,
    }


def _verdicts(job: Job | EntryJob) -> list[str]:
    if job.candidates:
        speeds = _speeds(job)
        return [
            format_table(layouts(job), right={3, 5, 6, 7}),
            f"To repeat this choice, give {job.repeating_flags}",
            f"Expect {speeds['tokens_per_s_per_device']:,.0f} tokens/s on each device in a long "
            f"run, and at best {speeds['ideal_tokens_per_s_per_device']:,.0f}. Both are predicted.",
        ]
    if (hardware := job.hardware) is None:
        return []
    needed, size = sum(job.plan.bytes_per_device.values()), usable_memory(hardware)
    verdict = "does not fit" if needed > size else f"leaves {format_bytes(size - needed)} of"
    return [
        f"Before activations, this {verdict} one {hardware.name}'s usable {format_bytes(size)}."
    ]


def _step_ms(job: Job | EntryJob, report: jshard.Report | None, length: BudgetFlags) -> Any:
    """In a long run: by the compiled step if there is one, and else by the solver's model."""
    if report and report.sustained_step_ms:
        return report.sustained_step_ms
    prediction = job.plan.prediction
    if prediction is None and length.tokens:
        prediction = predict(job.flags, job.model, job.plan, job.hardware, job.optimizer)
    return prediction and prediction.sustained_step_ms


def _confirm(job: Job | EntryJob, report: jshard.Report) -> dict[str, Any]:
    limit = parse_bytes(job.flags.memory)
    is_too_large = any(finding.code == "out-of-memory" for finding in report.findings)
    fits = report.peak_bytes <= limit if limit else not is_too_large
    return {"peak_bytes": report.peak_bytes, "fits": fits, "step_ms": report.step_ms}
