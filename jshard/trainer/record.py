"""A run's record: its maker, and what it trains and reads, which no resume may change."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from jshard.trainer.run import Description
from jshard.utils.errors import ShardingError
from jshard.utils.files import disk

# Version 1 has `identity` and `flags`. Version 2 adds `made_by`, `begun_with` and `notes`.
# Version 3 has the same fields, and its runs have dropout, decay on LoRA and `data.schema`.
# Version 4 adds `id` and `digest`. Its runs read Megatron's indexes, and may change their mixture.
VERSION = 4
FILE, METRICS, CHECKPOINTS = "run.json", "metrics.jsonl", "checkpoints"

# A run may go on with other values of these, but a finished one is not their result.
_DECISIVE_FLAGS = (
    *("learning-rate", "schedule", "warmup-steps", "decay-to", "weight-decay", "clip", "batch"),
    *("mask-documents", "balancing", "z-loss", "output-z-loss", "bias-rate", "lora-dropout"),
    *("beta", "group", "max-tokens", "temperature", "decay-steps", "batch-ramp"),
    *("data-weights", "data-weights-at"),
)

Record = dict[str, Any]


def make_record(about: Description, before: Record | None) -> Record:
    return {
        "version": VERSION,
        "begun_with": begun_with(before),
        "made_by": about.maker,
        "identity": about.identity,
        "digest": digest_of(before or {"identity": about.identity}),
        "flags": dict(about.flags or {}),
        "notes": dict(about.notes),
    }


def digest_of(record: Record) -> str:
    """Of the identity that it began with, to which a later jshard may add. Other runs name it."""
    whose = json.dumps(record["identity"], sort_keys=True).encode()
    return record.get("digest") or hashlib.sha256(whose).hexdigest()[:16]


def maker_of(record: Record) -> str:
    return record.get("made_by", "jshard train")


def begun_with(record: Record | None) -> int:
    """The version of the run's first record. With none, the run is about to begin."""
    return (record.get("begun_with") or record.get("version", 1)) if record else VERSION


def read_info(out: Path, step: int | None = None) -> dict[str, Any] | None:
    """What was saved beside the newest checkpoint that can be read, or that of `step`."""
    from jshard.checkpoints.manifest import Damaged, list_steps, read_manifest, step_path

    for own in (x for x in reversed(list_steps(out / CHECKPOINTS)) if step in (None, x)):
        with contextlib.suppress(Damaged):
            info = read_manifest(step_path(out / CHECKPOINTS, own)).info
            return info if isinstance(info, dict) else {}
    return None


def read_record(out: Path, about: Description) -> Record | None:
    """That of the newest checkpoint that can be read, or else of a run that has none yet."""
    if (info := read_info(out)) is not None:
        return _checked(info.get("run"), out, about)
    with disk.explained(f"read {out}"):
        has_rows = (out / METRICS).is_file() and (out / METRICS).stat().st_size > 0
        text = (out / FILE).read_bytes() if (out / FILE).exists() else None
    if text is None and has_rows:
        raise ShardingError(
            f"{out / METRICS} holds another run's metrics. Choose a new {about.option('out')}."
        )
    if text is None:
        return None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    record = _checked(content, out, about)
    # A run that never took a step has no claim.
    return record if has_rows else None


def read_own_record(out: Path, about: Description) -> Record | None:
    record = read_record(out, about)
    if record and maker_of(record) != about.maker:
        raise ShardingError(
            f"The run in {out} was made by {maker_of(record)}, and only that can resume it. "
            f"Choose a new {about.option('out')}."
        )
    return record


def require_same_run(out: Path, about: Description, *, is_parent: bool = False) -> None:
    """A run that branches from a parent may read other data."""
    if (record := read_own_record(out, about)) is None:
        return
    for kind, here in json.loads(json.dumps(about.identity or {})).items():
        there = {} if is_parent and kind == "dataset" else record["identity"].get(kind, {})
        # A later jshard may know more about a model than the one that began the run.
        if changed := [key for key in here if key in there and here[key] != there[key]][:3]:
            listed = "; ".join(f"{key}: {there[key]} there, {here[key]} here" for key in changed)
            fix = f"Choose a new {about.option('out')}{about.advice}"
            fix = "A branch must have the same" if is_parent else fix
            raise ShardingError(
                f"{out} belongs to a run with a different {kind} ({listed}). {fix}."
            )


def require_same_result(out: Path, before: Record, now: Record, about: Description) -> None:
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
            f"new {about.option('out')}, or train for longer to go on with these."
        )


def _checked(record: Any, out: Path, about: Description) -> Record:
    new_out = f"new {about.option('out')}"
    if isinstance(record, dict) and record.get("version", 1) not in range(1, VERSION + 1):
        raise ShardingError(
            f"The run in {out} has format version {record['version']}, and this jshard reads up "
            f"to {VERSION}. Upgrade jshard, or choose a {new_out}."
        )
    if not isinstance(record, dict) or not {"identity", "flags"} <= record.keys():
        raise ShardingError(
            f"{out} holds files that {about.maker} did not write. Choose a {new_out}."
        )
    return record
