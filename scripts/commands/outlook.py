"""What `plan` and `inspect` say of a whole run, and the page that both can write."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jshard
from jshard.hardware.profiles import hardware_of
from jshard.models.finetuning.budget import BudgetFlags, budget, format_budget
from jshard.models.finetuning.job import Job
from jshard.scripts.commands.entry import EntryJob
from jshard.sharding.mesh import describe_sizes
from jshard.utils.text import format_bytes

Html = Annotated[Path | None, Option(dir_okay=False, help="Save the report as one page.")]

_SHOWN_LAYOUTS = 8


def outlook(job: Job | EntryJob, flags: BudgetFlags, step_ms: float | None) -> dict[str, Any]:
    """`step_ms` is that of a long run."""
    plan, tokens, flops = job.plan, job.tokens_per_step, job.flops_per_token
    card = job.hardware or hardware_of(plan.axes.device)
    is_half = plan.compute_dtype is not None and plan.compute_dtype.itemsize == 2
    mfu = None
    if card and flops and step_ms and is_half:
        mfu = tokens * flops / (step_ms / 1e3 * card.peak_flops * plan.mesh.size)
    return {"mfu": mfu, **budget(flags, step_ms, tokens, plan.mesh.size)}


def in_words(found: dict[str, Any]) -> list[str]:
    mfu = [f"Expect an MFU of {found['mfu']:.0%}."] if found["mfu"] else []
    return mfu + ([format_budget(found)] if "days" in found else [])


def layouts(job: Job | EntryJob) -> list[list[str]]:
    """Those that --auto priced."""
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
    return rows if job.candidates else []


def page(job: Job | EntryJob, report: jshard.Report, found: dict[str, Any]) -> str:
    mesh = describe_sizes({name: size for name, size in report.mesh.items() if size > 1})
    title = f"{job.flags.model}, {job.batch} x {job.seq} tokens, {mesh}".rstrip(", ")
    return report.to_html(title, in_words(found), layouts(job))
