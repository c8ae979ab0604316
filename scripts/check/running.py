"""Run the checks in order, each under a time limit, and have all processes agree on each."""

import concurrent.futures
import dataclasses
import faulthandler
import functools
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jshard import ShardingError
from jshard.hardware.gpu import Hardware
from jshard.hardware.profiles import hardware_of, nearest_hardware
from jshard.hardware.topology import devices_per_host
from jshard.scripts.check.common import Check, Outcome, Setup
from jshard.scripts.check.kinds import checkpoint, collectives, versions
from jshard.utils.runtime import processes
from jshard.utils.text import printable

FORMAT, VERSION = "jshard-check", 1
DEFAULT_SECONDS = 120
_STDERR = 2
# The first process prints the report, so the others must not end before it.
_SECONDS_TO_REPORT = 5


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    seconds: float = 0
    is_fatal: bool = False  # Something is stuck or gone, so nothing more can run in this process.


def make_setup(
    devices: list[Any], hardware: Hardware | None = None, folder: Path | None = None
) -> Setup:
    if hardware:
        hardware = dataclasses.replace(hardware, gpus_per_host=devices_per_host(devices))
    elif hardware_of(devices[0]):
        hardware = nearest_hardware(devices)
    return Setup(devices, hardware, folder)


def run_checks(
    checks: dict[str, Check], setup: Setup, seconds: float = DEFAULT_SECONDS
) -> Iterator[Result]:
    """On many hosts, call it in every process. It stops early after a fatal result."""
    patience = seconds + (0 if processes.is_first() else _SECONDS_TO_REPORT)
    for name, check in checks.items():
        start = time.perf_counter()
        work = processes.in_background(functools.partial(_agreed, name, check, setup))
        is_fatal = not concurrent.futures.wait([work], patience).done or bool(work.exception())
        if not work.done():
            os.write(_STDERR, f"The {name} check is stuck. Each thread is at:\n".encode())
            faulthandler.dump_traceback(_STDERR)
        outcome = _unfinished(work, seconds, check) if is_fatal else work.result()
        yield Result(name, outcome, time.perf_counter() - start, is_fatal)
        if is_fatal:
            return


def make_report(results: list[Result]) -> dict[str, Any]:
    checks = [
        {
            "name": x.name,
            "ok": bool(x.outcome.ok),
            "tested": x.outcome.is_tested,
            "detail": x.outcome.detail,
            "seconds": round(x.seconds, 2),
            # JSON has no NaN or infinity.
            "figures": json.loads(json.dumps(x.outcome.figures), parse_constant=lambda _: None),
        }
        for x in results
    ]
    ok, host = all(check["ok"] for check in checks), versions.describe_host()
    return {"format": FORMAT, "version": VERSION, "ok": ok, "checks": checks, "host": host}


def _agreed(name: str, check: Check, setup: Setup) -> Outcome:
    """The first process's outcome, or else the first failure."""
    try:
        own = check.run(setup)
    except Exception as error:
        own = Outcome(False, _cause(error), {"traceback": traceback.format_exc()})
        if jax.process_count() > 1:  # The others may be waiting elsewhere, and never hear of it.
            told = f"Process {jax.process_index()} failed the {name} check: {own.detail}"
            print(printable(told), file=sys.stderr, flush=True)
    outcomes = [Outcome(**fields) for fields in processes.gather(vars(own))]
    for i, outcome in enumerate(outcomes):
        if not outcome.ok:
            where = f"In process {i}: " if any(x.ok for x in outcomes) else ""
            return dataclasses.replace(outcome, detail=f"{where}{outcome.detail} {check.advice}")
    return outcomes[0]


def _unfinished(work: concurrent.futures.Future[Any], seconds: float, check: Check) -> Outcome:
    if work.done() and (error := work.exception()):
        what, advice = f"The processes cannot reach each other. {_cause(error)}", collectives.ADVICE
    else:
        what = f"It did not end within {seconds:g} s. If it was only slow, raise --timeout."
        # Whichever check it is in, what hangs on many devices is nearly always a collective.
        is_blamed = jax.device_count() > 1 and check.advice != checkpoint.ADVICE
        advice = collectives.ADVICE if is_blamed else check.advice
    return Outcome(False, f"{what} {advice} No later check was run.")


def _cause(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{line}." if isinstance(error, ShardingError) else f"{type(error).__name__}: {line}."
