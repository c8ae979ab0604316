"""`jshard bench --entry`: a user's own model in a given layout, beside the same as written."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np

import jshard
from jshard.models.finetuning.devices import attached_mesh, compilable_mesh, target_hardware
from jshard.models.finetuning.flags import ClusterFlags, JobFlags
from jshard.models.finetuning.layout import with_saved_layout
from jshard.scripts.bench import inputs
from jshard.scripts.bench.timing import batches_needed, time_training
from jshard.scripts.commands.entry import EntryJob, entry_job
from jshard.utils.log import log
from jshard.utils.runtime import processes
from jshard.utils.text import format_bytes, format_table


def bench_entry(
    entry: str, flags: JobFlags, cluster: ClusterFlags, steps: int, as_json: bool
) -> None:
    flags, hardware = with_saved_layout(flags), target_hardware(cluster)
    mesh = compilable_mesh(flags, cluster, hardware) if hardware else attached_mesh(flags)
    job = entry_job(entry, flags, mesh, hardware)
    written = dataclasses.replace(job, plan=dataclasses.replace(job.plan, recognize=False))
    rows = [{"name": "jshard", **_row(job, steps)}]
    try:
        rows.append({"name": "as written", **_row(written, steps)})
    except jshard.ShardingError as error:  # Remat and pipelines need its layers.
        rows.append({"name": "as written", "status": "refused", "error": str(error)})
    basis = f"memory compiled, times {'predicted' if hardware else 'measured'}"
    if processes.is_first():
        print(
            json.dumps({"entry": entry, "basis": basis, "rows": rows})
            if as_json
            else _table(basis, rows)
        )


def _row(job: EntryJob, steps: int) -> dict[str, Any]:
    log(f"Compiling {'with' if job.plan.recognize else 'without'} recognition ...")
    report = job.inspect(tx=(tx := inputs.optimizer()))
    fits = all(finding.code != "out-of-memory" for finding in report.findings)
    row = {"status": "ok" if fits else "out of memory", "peak_bytes": report.peak_bytes}
    if job.hardware or not fits:
        return row | {"step_ms": report.step_ms if job.hardware else None}
    batch, jitted = job.placed_batch(), job.jitted_step(tx)
    state = jshard.init_state(job.model.init, tx, job.plan)

    def step(_: Any) -> Callable[[], float]:
        nonlocal state
        state, metrics = jitted(state, batch)
        return metrics["loss"].item

    return row | time_training(step, np.arange(batches_needed(steps)))


def _table(basis: str, rows: list[dict[str, Any]]) -> str:
    lines = [["", "step", "memory", ""]]
    for row in rows:
        step = f"{row['step_ms']:.1f} ms" if row.get("step_ms") else ""
        memory = format_bytes(row["peak_bytes"]) if "peak_bytes" in row else ""
        lines.append([row["name"], step, memory, row.get("error", row["status"])])
    return f"{basis.capitalize()}.\n{format_table(lines, right={1, 2})}"
