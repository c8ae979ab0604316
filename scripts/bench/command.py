"""`jshard bench`."""

import collections
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from typer import Option

from jshard import ShardingError
from jshard.models import PRESETS
from jshard.models.finetuning.devices import DEFAULT_DEVICES, target_hardware
from jshard.models.finetuning.flags import AsJson, ClusterFlags, CpuDevices
from jshard.scripts.bench import inputs, results_file, runner
from jshard.scripts.bench.case import Case, Row
from jshard.scripts.bench.entry import bench_entry
from jshard.scripts.bench.jobs import default_dtype
from jshard.scripts.bench.peers import maxtext
from jshard.scripts.bench.plot import save_plot
from jshard.scripts.bench.results import compared, format_results, with_rates
from jshard.scripts.bench.suites import SUITES
from jshard.scripts.bench.timing import batches_needed
from jshard.scripts.bench.worker import PREDICTORS
from jshard.scripts.commands.entry import Entry, LayoutFlags, check_flags, job_flags
from jshard.scripts.launching import HostFlags, joined, rank_or_launch
from jshard.trainer.ranks import Rank
from jshard.utils.files import disk
from jshard.utils.log import log, silence
from jshard.utils.text import format_table

MAX_TOKENS = 2**27


@dataclasses.dataclass(frozen=True)
class BenchFlags:
    suite: Annotated[
        str | None, Option(metavar="|".join(SUITES), help="Default: gpu if there is one, else cpu.")
    ] = None
    parts: Annotated[list[str] | None, Option("--part", help="Run only this part.")] = None
    list_cases: Annotated[bool, Option("--list", help="List the cases, and run none.")] = False
    model: Annotated[str | None, Option(help="A preset, in place of the suite's.")] = None
    layers: Annotated[int | None, Option(min=1, help="Cut the model to this depth.")] = None
    batch: Annotated[int | None, Option(min=1, help="Sequences a step, over all devices.")] = None
    seq: Annotated[int | None, Option(min=2, help="Tokens in a sequence.")] = None
    steps: Annotated[int | None, Option(min=1, help="How many steps to time.")] = None
    data: Annotated[Path | None, Option(help="UTF-8 text. Default: Python's library.")] = None
    timeout: Annotated[int, Option(min=1, help="Seconds that one contender may take.")] = 1200
    out: Annotated[Path, Option(help="A folder for the JSON and the plot.")] = Path("bench-results")
    cpu_devices: CpuDevices = None
    show: Annotated[Path | None, Option(help="Print stored results, and run nothing.")] = None


def bench_command(
    flags: BenchFlags,
    cluster: ClusterFlags,
    hosts: HostFlags,
    layout: LayoutFlags,
    entry: Entry = None,
    as_json: AsJson = False,
) -> None:
    """Measure jshard beside its peers. With --hardware, compile for that GPU and predict."""
    own = job_flags(entry, layout, flags.cpu_devices)
    if entry is not None:
        check_flags(entry, flags, ["steps"])
        with joined(rank_or_launch(hosts, simulated=bool(flags.cpu_devices)), hosts.peer_timeout):
            bench_entry(entry, own, cluster, flags.steps or Case.steps, as_json)
        return
    jax.config.update("jax_platforms", "cpu")  # The GPUs are the contenders'.
    if flags.show:
        if (flags, cluster, hosts) != (BenchFlags(show=flags.show), ClusterFlags(), HostFlags()):
            raise ShardingError("--show runs nothing, so takes no other flag but --json.")
        record, table = results_file.read_results(flags.show)
        print(json.dumps(record) if as_json else table)
        return
    if flags.suite not in (None, *SUITES):
        raise ShardingError(f"--suite {flags.suite} is not one of {', '.join(SUITES)}.")
    rank = rank_or_launch(hosts, simulated=bool(flags.cpu_devices))
    with tempfile.TemporaryDirectory() as scratch:
        machine = _machine(flags, cluster, Path(scratch), rank)
        suite = flags.suite or ("cpu" if machine["platform"] == "cpu" else "gpu")
        cases = _cases(suite, flags, machine)
        results = _run(cases, flags, machine, Path(scratch), rank)
        if rank and rank.process_id:  # Its workers take part, and process 0 reports.
            silence()
            collections.deque(() if flags.list_cases else results, maxlen=0)
            return
        if flags.list_cases:
            _list(cases, as_json)
            return
        saved = _new_file(flags.out, suite)
        rows: list[Row] = []
        for row in results:
            rows = compared([*rows, row])
            record = results_file.make_record(suite, machine, flags.data, rows)
            saved.write_text(json.dumps(record))

    title = results_file.title_of(record)
    save_plot(title, rows, saved.with_suffix(".png"))
    print(saved.read_text() if as_json else format_results(title, rows))
    log(f"Wrote {saved} and {saved.with_suffix('.png')}.")
    if all(row.status != "ok" for row in rows):
        raise typer.Exit(1)


def _machine(
    flags: BenchFlags, cluster: ClusterFlags, folder: Path, rank: Rank | None
) -> dict[str, Any]:
    hardware = target_hardware(cluster)
    if hardware is None:
        cpu_devices = flags.cpu_devices or (1 if flags.suite == "cpu" else None)
        return {"basis": "measured", **runner.attached_devices(cpu_devices, folder, rank)}
    if flags.cpu_devices or flags.suite == "cpu" or rank:
        raise ShardingError(
            "--hardware and --devices predict for GPUs, in one process. Leave them out to measure."
        )
    return {
        "basis": "memory compiled, times predicted",
        "platform": "gpu",
        "device": hardware.device_kind,
        "devices": cluster.devices or DEFAULT_DEVICES,
        "processes": 1,
        "peak_flops": hardware.peak_flops,
        "dtype": default_dtype(Case.one_device(), hardware),
        "absent": cluster.hardware or hardware.name,  # the stored name for compile-only
    }


def _cases(suite: str, flags: BenchFlags, machine: dict[str, Any]) -> list[Case]:
    on_cpu = machine["platform"] == "cpu"
    if suite == "gpu" and on_cpu and not flags.list_cases:
        raise ShardingError(
            "The gpu suite needs a GPU, and JAX finds none. Try --suite cpu, or predict it with "
            "--hardware h100."
        )
    cases, processes = list(SUITES[suite](machine["devices"], on_cpu)), machine["processes"]
    if "absent" in machine:
        cases = [case for case in cases if case.contender in PREDICTORS]
    if processes > 1 and suite in ("fsdp", "maxtext"):
        raise ShardingError(
            f"The {suite} suite runs on one host, and starts its peer's processes itself. Run it "
            "as one process."
        )
    if suite == "maxtext" and not flags.list_cases:
        maxtext.find_python()
    if processes > 1:
        cases = [case for case in cases if case.devices == machine["devices"]]
    if not cases:
        raise ShardingError(f"The {suite} suite is for one device, so takes one process.")
    parts = list(dict.fromkeys(case.part for case in cases))
    if unknown := [part for part in flags.parts or () if part not in parts]:
        raise ShardingError(f"--part {unknown[0]} is not one of this suite's {', '.join(parts)}.")
    if flags.model not in (None, *PRESETS):
        raise ShardingError(f"--model {flags.model} is not one of {', '.join(PRESETS)}.")

    def adapted(case: Case) -> Case:
        kept = {k: v for k, v in case.flags.items() if not (flags.model and k == "layers")}
        changes = {name: getattr(flags, name) for name in ("model", "layers", "batch", "seq")}
        changes["cpu_devices"] = case.devices // processes if on_cpu else None
        given = {name: value for name, value in changes.items() if value}
        work = {"dtype": machine["dtype"], **kept, **given}
        return dataclasses.replace(case, flags=work, steps=flags.steps or case.steps)

    return [adapted(case) for case in cases if case.part in (flags.parts or parts)]


def _list(cases: list[Case], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"cases": [results_file.stored_case(case) for case in cases]}))
        return
    work = [" ".join(f"{name}={value}" for name, value in case.flags.items()) for case in cases]
    rows = [[case.part, case.name, text] for case, text in zip(cases, work, strict=True)]
    print(format_table([["part", "contender", "work"], *rows]))


def _new_file(out: Path, suite: str) -> Path:
    """The first free number, so that no earlier result is lost."""
    with disk.explained(f"write to {out}"):
        disk.make_writable(out)
    paths = (out / f"{suite}-{number}.json" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _run(
    cases: list[Case],
    flags: BenchFlags,
    machine: dict[str, Any],
    scratch: Path,
    rank: Rank | None,
) -> Iterator[Row]:
    for part, group in itertools.groupby(cases, lambda case: case.part):
        members, folder = list(group), scratch / part
        folder.mkdir()
        if "absent" not in machine:
            np.save(folder / "tokens.npy", _tokens(members[0], flags.data))
        for case in members:
            log(f"{part}: {case.name} ...")
            cluster = ClusterFlags(machine["absent"], case.devices) if "absent" in machine else None
            row = runner.run_case(case, cluster, folder, flags.timeout, rank)
            yield with_rates(row, machine["peak_flops"])


def _tokens(case: Case, data: Path | None) -> np.ndarray:
    job, steps = case.outline(), batches_needed(case.steps)
    if steps * job.batch * job.seq > MAX_TOKENS:
        raise ShardingError(
            f"{steps} steps of {job.batch} x {job.seq} tokens are over the limit of "
            f"{MAX_TOKENS:,}. Time fewer --steps."
        )
    return inputs.text_batches(data, steps, job.batch, job.seq, job.config.vocabulary)
