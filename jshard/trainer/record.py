"""Whose folder it is: what a run trains and reads, which no resume may change."""

import contextlib
import json
from pathlib import Path
from typing import Any

from jshard.trainer.settings import Caller
from jshard.utils.errors import ShardingError
from jshard.utils.files import disk

# Version 1 has `identity` and `flags`. Version 2 adds `made_by`, `begun_with` and `notes`.
# Version 3 has the same fields, and its runs have dropout, decay on LoRA and `data.schema`.
VERSION = 3
FILE, METRICS, CHECKPOINTS = "run.json", "metrics.jsonl", "checkpoints"

# A run may go on with other values of these, but a finished one is not their result.
_DECISIVE_FLAGS = (
    *("learning-rate", "schedule", "warmup-steps", "decay-to", "weight-decay", "clip", "batch"),
    *("mask-documents", "balancing", "z-loss"),
)

Identity = dict[str, dict[str, Any]]
Record = dict[str, Any]


def make_record(
    caller: Caller,
    identity: Identity,
    flags: dict[str, Any],
    notes: dict[str, Any],
    before: Record | None,
) -> Record:
    """`notes` are facts for whoever reads the weights later, such as the end-of-text token."""
    return {
        "version": VERSION,
        "begun_with": begun_with(before),
        "made_by": caller.value,
        "identity": identity,
        "flags": flags,
        "notes": notes,
    }


def begun_with(record: Record | None) -> int:
    """The version of the run's first record. With none, the run is about to begin."""
    return (record.get("begun_with") or record.get("version", 1)) if record else VERSION


def read_record(out: Path, caller: Caller) -> Record | None:
    """That of the newest checkpoint that can be read, or else of a run that has none yet."""
    from jshard.checkpoints.manifest import Damaged, list_steps, read_manifest, step_path

    for step in reversed(list_steps(out / CHECKPOINTS)):
        with contextlib.suppress(Damaged):
            info = read_manifest(step_path(out / CHECKPOINTS, step)).info
            record = _checked(info.get("run") if isinstance(info, dict) else None, out, caller)
            return _made_by(caller, record, out)
    with disk.explained(f"read {out}"):
        has_rows = (out / METRICS).is_file() and (out / METRICS).stat().st_size > 0
        text = (out / FILE).read_bytes() if (out / FILE).exists() else None
    if text is None and has_rows:
        raise ShardingError(
            f"{out / METRICS} holds another run's metrics. Choose a new {caller.option('out')}."
        )
    if text is None:
        return None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    record = _checked(content, out, caller)
    # A run that never took a step has no claim.
    return _made_by(caller, record, out) if has_rows else None


def require_same_run(out: Path, identity: Identity, caller: Caller, advice: str = "") -> None:
    if (record := read_record(out, caller)) is None:
        return
    for kind, here in json.loads(json.dumps(identity)).items():
        there = record["identity"].get(kind, {})
        # A later jshard may know more about a model than the one that began the run.
        if changed := [key for key in here if key in there and here[key] != there[key]][:3]:
            listed = "; ".join(f"{key}: {there[key]} there, {here[key]} here" for key in changed)
            raise ShardingError(
                f"{out} belongs to a run with a different {kind} ({listed}). Choose a new "
                f"{caller.option('out')}{advice}."
            )


def require_same_result(out: Path, before: Record, now: Record, caller: Caller) -> None:
    """Of a run that has no step left to take."""
    there, here = (x["flags"] for x in (before, now))
    changed = [
        f"--{name}: {there.get(name, 'unset')} there, {here.get(name, 'unset')} here"
        for name in _DECISIVE_FLAGS
        if (there.get(name) or None) != (here.get(name) or None)
    ]
    there, here = (x.get("notes", {}).get("optimizer", {}) for x in (before, now))
    if any(there[key] != here[key] for key in there.keys() & here.keys()):
        changed.append("its optimizer had another rate, schedule or constant")
    if changed:
        raise ShardingError(
            f"{out} holds a finished run with other settings ({'; '.join(changed[:3])}). Choose a "
            f"new {caller.option('out')}, or train for longer to go on with these."
        )


def _checked(record: Any, out: Path, caller: Caller) -> Record:
    new_out = f"new {caller.option('out')}"
    if isinstance(record, dict) and record.get("version", 1) not in range(1, VERSION + 1):
        raise ShardingError(
            f"The run in {out} has format version {record['version']}, and this jshard reads up "
            f"to {VERSION}. Upgrade jshard, or choose a {new_out}."
        )
    if not isinstance(record, dict) or not {"identity", "flags"} <= record.keys():
        raise ShardingError(
            f"{out} holds files that {caller.value} did not write. Choose a {new_out}."
        )
    return record


def _made_by(caller: Caller, record: Record, out: Path) -> Record:
    if (maker := record.get("made_by", Caller.COMMAND.value)) != caller.value:
        raise ShardingError(
            f"The run in {out} was made by {maker}, and only that knows its model. Resume it that "
            "way, read its weights with jshard.checkpoints.load, or choose another folder."
        )
    return record
