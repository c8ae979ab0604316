"""`jshard inspect`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

import jshard
from jshard.hardware.memory import usable_memory
from jshard.models.finetuning.budget import BudgetFlags
from jshard.models.finetuning.devices import attached_mesh, compilable_mesh, target_hardware
from jshard.models.finetuning.flags import AsJson, ClusterFlags, JobFlags
from jshard.models.finetuning.job import Job
from jshard.models.finetuning.layout import with_saved_layout
from jshard.models.finetuning.objectives.sampling_costs import SamplingCosts
from jshard.models.finetuning.optimizers import Optimizer
from jshard.models.generation.programs import TOKENS_A_CALL, TP_PATHS
from jshard.scripts.commands.entry import Entry, EntryJob, check_flags, job_for
from jshard.scripts.commands.outlook import Html, in_words, outlook, page
from jshard.scripts.commands.tp_paths import format_comparison, inspect_inference
from jshard.utils.files import disk
from jshard.utils.log import log
from jshard.utils.text import format_bytes


@dataclasses.dataclass(frozen=True)
class InspectFlags:
    hlo: Annotated[Path | None, Option(dir_okay=False, help="Save the scheduled HLO here.")] = None
    trace: Annotated[
        Path | None, Option(dir_okay=False, help="Save the predicted timeline, for Perfetto.")
    ] = None
    html: Html = None
    fail_on_findings: Annotated[
        bool, Option("--fail-on-findings", help="Exit with 1 if anything is wrong.")
    ] = False
    program: Annotated[
        Literal["train", "forward", "prefill", "decode"], Option(help="What to compile.")
    ] = "train"
    expert_imbalance: Annotated[
        float, Option(min=1, help="The busiest expert's load over the mean, to price a mixture at.")
    ] = 1.0
    optimizer: Annotated[Optimizer, Option(help="As in jshard train.")] = "adamw"
    compare_tp: Annotated[
        bool, Option("--compare-tp", help="Set both paths of tensor parallelism side by side.")
    ] = False


def inspect_command(
    flags: JobFlags,
    cluster: ClusterFlags,
    output: InspectFlags,
    length: BudgetFlags,
    entry: Entry = None,
    as_json: AsJson = False,
) -> None:
    """Compile the train step without running it: will it fit, what travels and what waits."""
    check_writable(output.hlo, output.trace, output.html)
    if length.tokens and output.program != "train":
        raise jshard.ShardingError("--tokens is the length of a run, so is for --program train.")
    check_flags(entry, flags)
    check_flags(
        entry, output, ("hlo", "trace", "html", "fail_on_findings", "expert_imbalance", "optimizer")
    )
    flags, hardware = with_saved_layout(flags), target_hardware(cluster)
    mesh = compilable_mesh(flags, cluster, hardware) if hardware else attached_mesh(flags)
    job = job_for(entry, flags, mesh, hardware, output.optimizer)
    log(f"Compiling {job.flags.model} at {job.batch} x {job.seq} tokens, ZeRO {job.plan.zero} ...")
    paths = TP_PATHS if output.compare_tp else [flags.tp]
    reports = {tp: _inspect(job, output, tp) for tp in paths}
    report = reports[flags.tp]

    tokens = job.batch * TOKENS_A_CALL if output.program == "decode" else job.tokens_per_step
    costs = job.sampling_costs() if isinstance(job, Job) and output.program == "train" else None
    sampling = costs and _with_round(costs, report, job)
    speed = report.step_ms and tokens / report.step_ms * 1e3 / mesh.size
    step_ms = report.sustained_step_ms if output.program == "train" else None
    if sampling and step_ms:
        step_ms += sampling["prefill_ms"] + sampling["decode_ms"]
    ahead = outlook(job, length, step_ms)
    if as_json:
        settings = {
            "model": job.flags.model,
            "batch": job.batch,
            "seq": job.seq,
            "zero": job.plan.zero,
        }
        found = {**settings, **report.to_dict(), "tokens_per_s_per_device": speed, **ahead}
        found |= {"sampling": sampling} if sampling else {}
        both = (
            {"paths": {tp: x.to_dict() for tp, x in reports.items()}} if output.compare_tp else {}
        )
        print(json.dumps({**found, "program": output.program, "tp": flags.tp, **both}))
    elif output.compare_tp:
        print(format_comparison(reports))
    else:
        print(report)
        if speed and report.step_ms and report.sustained_step_ms:
            expected = speed * report.step_ms / report.sustained_step_ms
            print(
                f"\nThat is {speed:,.0f} tokens/s on each GPU, predicted, "
                f"and {expected:,.0f} in a long run."
            )
        if sampling:
            print(_format_sampling(sampling))
    for line in [] if as_json else in_words(ahead):
        print(line)
    if output.html:
        save(output.html, page(job, report, ahead))
    if output.hlo:
        save(output.hlo, report.hlo)
    if output.trace:
        save(output.trace, json.dumps(report.to_trace()))
    is_too_large = sampling and sampling["fits"] is False
    if output.fail_on_findings and (is_too_large or any(x.findings for x in reports.values())):
        raise typer.Exit(1)


def _inspect(job: Job | EntryJob, output: InspectFlags, tp: Any) -> jshard.Report:
    if isinstance(job, Job) and output.program != "train":
        return inspect_inference(job, output.program, tp)
    job = dataclasses.replace(job, flags=dataclasses.replace(job.flags, tp=tp))
    return job.inspect(output.expert_imbalance)


def _with_round(costs: SamplingCosts, report: jshard.Report, job: Job | EntryJob) -> dict[str, Any]:
    """A round samples, and then takes a step. The rewards' own time is the user's to add."""
    parts = costs.prefill_ms, costs.decode_ms, report.step_ms
    round_ms = None if None in parts else sum(filter(None, parts))
    return dataclasses.asdict(costs) | {
        "fits": job.hardware and costs.peak_bytes <= usable_memory(job.hardware),
        "round_ms": round_ms,
        "tokens_per_s_per_device": round_ms and costs.tokens / round_ms * 1e3 / job.plan.mesh.size,
    }


def _format_sampling(found: dict[str, Any]) -> str:
    peak, state, weights, cache = (
        format_bytes(found[f"{name}_bytes"]) for name in ("peak", "state", "weights", "cache")
    )
    verdict = {True: " and fits", False: " and does not fit: lower --sample-batch", None: ""}
    text = (
        f"\nSampling {found['rows']:,} answers at once needs {peak}, compiled"
        f"{verdict[found['fits']]}."
        f"\nOf that, {state} is the training state, {weights} the weights and {cache} the cache."
    )
    if not found["round_ms"]:
        return text
    return (
        f"{text}\nA round of the longest texts takes {found['round_ms'] / 1e3:,.1f} s, of which "
        f"{found['decode_ms'] / 1e3:,.1f} s is decoding: {found['tokens_per_s_per_device']:,.0f} "
        "tokens/s on each GPU, predicted, with a prompt counted for each of its answers."
    )


def check_writable(*paths: Path | None) -> None:
    for path in filter(None, paths):
        disk.require_local("--out", path)
        if not path.parent.is_dir():
            raise jshard.ShardingError(f"Cannot write {path}: there is no folder {path.parent}.")


def save(path: Path, text: str) -> None:
    with disk.explained(f"write {path}"):
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
