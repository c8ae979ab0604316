"""The command's flags, and what it prints."""

import dataclasses
import functools
import json
import os
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from jshard import ShardingError
from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import claim_host_memory
from jshard.hardware.profiles import find_hardware
from jshard.models.finetuning.devices import attached_mesh, start_devices
from jshard.models.finetuning.flags import AsJson, CpuDevices
from jshard.models.finetuning.layout import with_saved_layout
from jshard.scripts.check import running
from jshard.scripts.check.checks import CHECKS
from jshard.scripts.check.common import Check, Outcome
from jshard.scripts.check.kinds import entry as own_model
from jshard.scripts.check.running import Result
from jshard.scripts.commands.entry import Entry, LayoutFlags, check_flags, entry_job, job_flags
from jshard.scripts.launching import HostFlags, joined, rank_or_launch
from jshard.utils.files.disk import as_path
from jshard.utils.log import log
from jshard.utils.text import printable

_WIDTH, _INDENT = 100, 28


@dataclasses.dataclass(frozen=True)
class CheckFlags:
    cpu_devices: CpuDevices = None
    only: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"Run only this check. It repeats: {', '.join(CHECKS)}."),
    ] = None
    folder: Annotated[
        Path | None,
        Option(
            help="Where to try a checkpoint. Default: a temporary folder, or with several "
            "processes the working one."
        ),
    ] = None
    hardware: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="The profile of speeds to expect. Default: the devices'."),
    ] = None
    timeout: Annotated[
        int, Option(min=1, max=86_400, help="Seconds after which one check counts as stuck.")
    ] = running.DEFAULT_SECONDS


def check_command(
    flags: CheckFlags,
    as_json: AsJson = False,
    hosts: HostFlags = HostFlags(),  # noqa: B008 (it is frozen)
    layout: LayoutFlags = LayoutFlags(),  # noqa: B008
    entry: Entry = None,
) -> None:
    """Test that jshard works on the attached devices, on one host or many."""
    if unknown := [name for name in flags.only or () if name not in CHECKS]:
        raise ShardingError(f"--only {unknown[0]} is not one of the checks {', '.join(CHECKS)}.")
    own = with_saved_layout(job_flags(entry, layout, flags.cpu_devices))
    check_flags(entry, flags, ["timeout"])
    if own.offload:
        claim_host_memory()
    hardware = find_hardware(flags.hardware) if flags.hardware else None
    rank = rank_or_launch(hosts, simulated=bool(flags.cpu_devices))
    is_first = rank is None or rank.process_id == 0
    with joined(rank, hosts.peer_timeout):
        try:
            devices = start_devices(flags.cpu_devices)
        except ShardingError as error:  # Only this process knows, so it reports.
            is_first, devices = True, []
            results = [Result("devices", Outcome(False, str(error)), is_fatal=rank is not None)]
            _show(results[0], as_json)
        else:
            checks = {name: x for name, x in CHECKS.items() if name in (flags.only or CHECKS)}
            if entry is not None:
                job = entry_job(entry, own, attached_mesh(own))
                checks = {"entry": Check(functools.partial(own_model.check, job), own_model.ADVICE)}
            results = _run(checks, devices, hardware, flags, as_json or not is_first)
        report = running.make_report(results)
        if is_first:
            print(json.dumps(report) if as_json else _verdict(report, devices), flush=True)
        if results[-1].is_fatal:
            sys.stderr.flush()
            os._exit(1)  # An orderly exit would wait for whatever is stuck.
    if not report["ok"]:
        raise typer.Exit(1)


def _run(
    checks: dict[str, Check],
    devices: list[Any],
    hardware: Hardware | None,
    flags: CheckFlags,
    to_log: bool,
) -> list[Result]:
    setup = running.make_setup(devices, hardware, flags.folder and as_path(flags.folder))
    results = []
    for result in running.run_checks(checks, setup, flags.timeout):
        results.append(result)
        _show(result, to_log)
    return results


def _show(result: Result, to_log: bool) -> None:
    outcome = result.outcome
    word = "FAILED" if not outcome.ok else "ok" if outcome.is_tested else "not tested"
    detail = printable(" ".join(outcome.detail.split()))
    lines = textwrap.wrap(
        f"{word:<12}{result.name:<16}{detail}",
        _WIDTH,
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
    for line in lines:
        if to_log:
            log(line)
        else:
            print(line, flush=True)


def _verdict(report: dict[str, Any], devices: list[Any]) -> str:
    checks = report["checks"]
    if failed := [check["name"] for check in checks if not check["ok"]]:
        return f"\nFailed: {', '.join(failed)}."
    count, seconds = sum(x["tested"] for x in checks), sum(x["seconds"] for x in checks)
    verdict = f"\n{count} of {len(checks)} checks passed in {seconds:.0f} s"
    verdict += ", and the rest could not be made here." if count < len(checks) else "."
    return verdict + " No GPU was tested: JAX is on the CPU." * (devices[0].platform == "cpu")
