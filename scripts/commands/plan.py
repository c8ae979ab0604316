"""`jshard plan`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from jshard.hardware.memory import usable_memory
from jshard.models.finetuning.devices import (
    attached_mesh,
    compilable_mesh,
    target_hardware,
    target_mesh,
)
from jshard.models.finetuning.flags import AsJson, ClusterFlags, JobFlags
from jshard.models.finetuning.job import Job
from jshard.models.finetuning.layout import with_saved_layout
from jshard.models.finetuning.optimizers import Optimizer
from jshard.models.finetuning.solving import parse_bytes
from jshard.scripts.commands.entry import Entry, EntryJob, check_flags, job_for
from jshard.scripts.commands.inspect import check_writable, save
from jshard.sharding.plan.rules_file import format_rules
from jshard.utils.log import log
from jshard.utils.text import format_bytes, format_table

_SHOWN_LAYOUTS = 8


@dataclasses.dataclass(frozen=True)
class PlanFlags:
    save: Annotated[
        Path | None,
        Option("--save", "--out", dir_okay=False, help="Save the plan as a file for --rules."),
    ] = None
    confirm: Annotated[
        bool, Option("--confirm", help="Compile the step, and exit with 1 if it does not fit.")
    ] = False
    optimizer: Annotated[Optimizer, Option(help="As in jshard train.")] = "adamw"


def plan_command(
    flags: JobFlags,
    cluster: ClusterFlags,
    output: PlanFlags,
    entry: Entry = None,
    as_json: AsJson = False,
) -> None:
    """Show where each parameter would be stored and used, from shapes alone."""
    check_writable(output.save)
    check_flags(entry, flags)
    flags, hardware = with_saved_layout(flags), target_hardware(cluster)
    if hardware and output.confirm:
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

    confirmed = _confirm(job) if output.confirm else None
    if as_json:
        extra = {"model": job.flags.model, "batch": job.batch, "seq": job.seq, **_speeds(job)}
        candidates = [dataclasses.asdict(candidate) for candidate in job.candidates]
        extra |= {"candidates": candidates, "confirmed": confirmed}
        extra |= {"flags": job.repeating_flags} if candidates else {}
        print(json.dumps({**json.loads(job.plan.to_json()), **extra}))
    elif confirmed:
        timing = f" It replays in {confirmed['step_ms']:.1f} ms." if confirmed["step_ms"] else ""
        verdict = "fits" if confirmed["fits"] else "does not fit"
        print(
            f"\nCompiled, it needs {format_bytes(confirmed['peak_bytes'])} and {verdict}.{timing}"
        )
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
            _runners_up(job),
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


def _runners_up(job: Job | EntryJob) -> str:
    rows = [["", "mesh", "batch over", "ZeRO", "remat", "microbatches", "step", "memory", "", ""]]
    for i, c in enumerate(job.candidates[:_SHOWN_LAYOUTS]):
        verdict = "too large" if not c.fits else "runner-up" if i else "chosen"
        settings = map(str, (c.mesh, c.rows, c.zero, c.remat, c.microbatches))
        more = [f"{c.virtual_stages} virtual stages"] * (c.virtual_stages > 1)
        more += [f"offloads {name}" for name in c.offload]
        compiled = ""
        if c.compiled_bytes:
            compiled = f"compiled: {c.replayed_ms:.1f} ms, {format_bytes(c.compiled_bytes)}"
        costs = f"{c.step_ms:.1f} ms", format_bytes(c.peak_bytes)
        rows.append([verdict, *settings, *costs, ", ".join(more), compiled])
    return format_table(rows, right={3, 5, 6, 7})


def _confirm(job: Job | EntryJob) -> dict[str, Any]:
    log("Compiling the step ...")
    report = job.inspect()
    limit = parse_bytes(job.flags.memory)
    is_too_large = any(finding.code == "out-of-memory" for finding in report.findings)
    fits = report.peak_bytes <= limit if limit else not is_too_large
    return {"peak_bytes": report.peak_bytes, "fits": fits, "step_ms": report.step_ms}
