"""The JSON file of a benchmark's results."""

import datetime
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jshard.scripts.bench.case import Case, Row
from jshard.scripts.bench.results import MFU_CONVENTION, format_results
from jshard.utils.errors import ShardingError
from jshard.utils.files import disk

FORMAT, VERSION = "jshard-bench", 1
MAX_FILE_BYTES = 2**28
_PACKAGES = ("jshard", "jax", "jaxlib", "flax", "optax", "torch", "triton", "nvidia-cudnn-cu13")
# The stored names, which no change to Case or Row may alter.
_CASE_FIELDS = ("part", "name", "contender", "flags", "steps", "is_baseline", "tp")
_ROW_FIELDS = (
    *("status", "error", "step_ms", "step_ms_p10", "step_ms_p90", "tokens_per_s", "mfu"),
    *("prefill_ms", "read_bytes_per_s", "weight_bytes_per_s", "copy_bytes_per_s", "copy_share"),
    *("peak_bytes", "compile_s", "start_s", "losses", "speedup", "loss_gap", "notes"),
)


def stored_case(case: Case) -> dict[str, Any]:
    return {name: getattr(case, name) for name in _CASE_FIELDS}


def stored_row(row: Row) -> dict[str, Any]:
    return {"case": stored_case(row.case), **{name: getattr(row, name) for name in _ROW_FIELDS}}


def read_row(stored: dict[str, Any]) -> Row:
    case = Case(**{name: stored["case"][name] for name in _CASE_FIELDS})
    return Row(case, **{name: stored[name] for name in _ROW_FIELDS})


def make_record(
    suite: str, machine: dict[str, Any], data: Path | None, rows: Sequence[Row]
) -> dict[str, Any]:
    found = (d for name in _PACKAGES for d in importlib.metadata.distributions(name=name))
    return {
        "format": FORMAT,
        "version": VERSION,
        "suite": suite,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "hardware": {**machine, "host": platform.platform(), "cores": os.cpu_count()},
        "versions": {"python": platform.python_version(), **{d.name: d.version for d in found}},
        "xla_flags": os.environ.get("XLA_FLAGS"),
        "data": str(data or "Python's library"),
        "mfu_convention": MFU_CONVENTION,
        "rows": [stored_row(row) for row in rows],
    }


def title_of(record: dict[str, Any]) -> str:
    machine = record["hardware"]
    return f"The {record['suite']} suite on {machine['device']}: {machine['basis']}"


def read_results(path: Path) -> tuple[dict[str, Any], str]:
    """A stored record, and its table."""
    with disk.explained(f"read {path}"), path.open("rb") as file:
        text = file.read(MAX_FILE_BYTES)
    try:
        record = json.loads(text)
        if record["format"] != FORMAT:
            raise ValueError(f"its format is {record['format']!r}")
        if record["version"] != VERSION:
            raise ShardingError(
                f"{path} has format version {record['version']}, and this jshard reads {VERSION}. "
                "Upgrade jshard."
            )
        return record, format_results(title_of(record), [read_row(x) for x in record["rows"]])
    except ShardingError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ShardingError(
            f"{path} is not a file of results from jshard bench ({error!r}). Give one of the "
            "JSON files in its --out folder."
        ) from error
