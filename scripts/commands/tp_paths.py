"""For `jshard inspect`: generation's programs, and the two paths of tensor parallelism compared."""

import collections
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import jshard
from jshard.inspection.compiled.collectives import KINDS
from jshard.models.finetuning.job import Job
from jshard.models.generation.programs import programs_for, weights_for_generation
from jshard.models.generation.sampling import Sampling
from jshard.utils.text import format_bytes, format_table


def inspect_inference(job: Job, step: str, tp: str) -> jshard.Report:
    """A "forward" pass, a "prefill", or one call of the "decode" loop with `job.seq` slots."""
    plan, programs = job.plan, programs_for(job.plan, tp)
    if job.flags.scan:
        raise jshard.ShardingError(f"--program {step} always runs unrolled. Leave out --scan.")
    model = weights_for_generation(jax.eval_shape(job.create), plan)
    inspect = functools.partial(jshard.inspect, plan=plan, hardware=job.hardware)
    tokens = job.batch_shapes["tokens"]
    if step == "forward":
        return inspect(programs.forward, model, tokens)
    everywhere = plan.axes.sharding(PartitionSpec())
    lengths = jax.ShapeDtypeStruct((job.batch,), jnp.int32, sharding=everywhere)
    if step == "prefill":
        arguments = model, tokens, lengths, Sampling(), job.seq
        return inspect(programs.prefill, *arguments)

    first = jax.ShapeDtypeStruct((job.batch, 1), jnp.int32)
    state = programs.prefill.eval_shape(model, first, lengths, Sampling(), job.seq)
    return inspect(programs.decode, model, *programs.placed(state, job.batch), Sampling())


def format_comparison(reports: Mapping[str, jshard.Report]) -> str:
    """A column for each report."""
    counts: dict[str, collections.Counter[str]] = {name: collections.Counter() for name in reports}
    for name, report in reports.items():
        for collective in report.collectives:
            counts[name][collective.kind] += collective.count

    rows = [["memory (compiled)", *(format_bytes(r.peak_bytes) for r in reports.values())]]
    for kind in KINDS:
        if any(count[kind] for count in counts.values()):
            cells = [
                f"{counts[name][kind]}, {format_bytes(report.received_bytes(kind))}"
                for name, report in reports.items()
            ]
            rows.append([f"{kind}s, received (compiled)", *cells])
    if all(report.step_ms for report in reports.values()):
        rows.append(["step (predicted)", *(f"{r.step_ms:.1f} ms" for r in reports.values())])
        rows.append(["exposed (predicted)", *(f"{r.exposed_ms:.1f} ms" for r in reports.values())])
        rows.append(["fits", *("yes" if r.fits else "no" for r in reports.values())])
    rows.append(
        ["findings", *(", ".join(f.code for f in r.findings) or "none" for r in reports.values())]
    )
    return format_table([["", *reports], *rows], right=range(1, 1 + len(reports)))
