"""Whose folder it is: the model and the data of a run, which no resume may change."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from jshard import ShardingError
from jshard.models.decoder import Config
from jshard.scripts.job import Job, lora_options
from jshard.scripts.training.config_file import saved_config_path
from jshard.scripts.training.flags import TrainFlags
from jshard.utils import disk
from jshard.utils.hub_files import weight_files

VERSION = 1
FILE, METRICS, CHECKPOINTS = "run.json", "metrics.jsonl", "checkpoints"
_SAMPLES, _SAMPLE_BYTES = 64, 2**14

Identity = dict[str, dict[str, Any]]


def architecture(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def model_identity(job: Job, run: TrainFlags) -> Identity:
    config = architecture(job.config)
    config["LoRA"] = lora_options(job.flags, job.plan.compute_dtype)
    config["first weights"] = "random" if job.is_preset else _weights(job.flags.model)
    return {"model": config, "optimizer": {"--optimizer": run.optimizer}}


def _weights(source: str) -> str:
    """A folder is known by samples of its weights, so that it can be moved but not swapped."""
    if not Path(source).expanduser().is_dir():
        return source
    digest = hashlib.sha256()
    for path in weight_files(source):
        with disk.explained(f"read {path}"), path.open("rb") as file:
            for i in range(_SAMPLES):
                file.seek(path.stat().st_size * i // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def make_record(identity: Identity, flags: dict[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, "identity": identity, "flags": flags}


def read_record(out: Path) -> dict[str, Any] | None:
    """That of the newest checkpoint that can be read, or else of a run that has none yet."""
    from jshard.checkpoints.manifest import Damaged, list_steps, read_manifest, step_path

    for step in reversed(list_steps(out / CHECKPOINTS)):
        with contextlib.suppress(Damaged):
            info = read_manifest(step_path(out / CHECKPOINTS, step)).info
            return _checked(info.get("run") if isinstance(info, dict) else None, out)
    with disk.explained(f"read {out}"):
        has_rows = (out / METRICS).is_file() and (out / METRICS).stat().st_size > 0
        text = (out / FILE).read_bytes() if (out / FILE).exists() else None
    if text is None and has_rows:
        raise ShardingError(f"{out / METRICS} holds another run's metrics. Choose a new --out.")
    if text is None:
        return None
    try:
        record = json.loads(text)
    except ValueError:
        record = None
    record = _checked(record, out)
    return record if has_rows else None  # A run that never took a step has no claim.


def _checked(record: Any, out: Path) -> dict[str, Any]:
    if isinstance(record, dict) and record.get("version", VERSION) != VERSION:
        raise ShardingError(
            f"The run in {out} has format version {record['version']}, and this jshard reads "
            f"{VERSION}. Upgrade jshard, or choose a new --out."
        )
    if not isinstance(record, dict) or not {"identity", "flags"} <= record.keys():
        raise ShardingError(
            f"{out} holds files that jshard train did not write. Choose a new --out."
        )
    return record


def require_same_run(out: Path, identity: Identity) -> None:
    if (record := read_record(out)) is None:
        return
    for kind, here in identity.items():
        there = record["identity"][kind]
        # A later jshard may know more about a model than the one that began the run.
        if changed := [key for key in here if key in there and here[key] != there[key]][:3]:
            listed = "; ".join(f"{key}: {there[key]} there, {here[key]} here" for key in changed)
            raise ShardingError(
                f"{out} belongs to a run with a different {kind} ({listed}). Choose a new --out, "
                f"or resume that run with --config {saved_config_path(out)}."
            )
