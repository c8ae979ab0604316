"""The record of a run of `jshard train`, and what it holds of the model."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from jshard.models.layers.decoder import Config
from jshard.scripts.job import Job
from jshard.scripts.training.config_file import saved_config_path
from jshard.scripts.training.flags import TrainFlags
from jshard.trainer import record
from jshard.trainer.record import Identity
from jshard.trainer.settings import Caller
from jshard.utils.files import disk
from jshard.utils.files import hub as hub_files

CHECKPOINTS = record.CHECKPOINTS
_SAMPLES, _SAMPLE_BYTES = 64, 2**14


def architecture(config: Config) -> dict[str, Any]:
    fields = dataclasses.asdict(config).items()
    return json.loads(json.dumps({name: x for name, x in fields if not name.endswith("dropout")}))


def model_identity(job: Job, run: TrainFlags) -> Identity:
    config = architecture(job.config)
    config["LoRA"] = job.recipe.lora_identity()
    config["first weights"] = "random" if job.is_preset else _weights(job.flags.model)
    return {"model": config, "optimizer": {"--optimizer": run.optimizer}}


def _weights(source: str) -> str:
    """A folder is known by samples of its weights, so that it can be moved but not swapped."""
    if not Path(source).expanduser().is_dir():
        return source
    digest = hashlib.sha256()
    for path in hub_files.weight_files(source):
        with disk.explained(f"read {path}"), path.open("rb") as file:
            for i in range(_SAMPLES):
                file.seek(path.stat().st_size * i // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def revisions(job: Job, run: TrainFlags) -> dict[str, str]:
    """Of all that the run takes from the hub."""
    sources = (
        not job.is_preset and job.flags.model,
        job.flags.adapter,
        run.tokenizer,
        run.chat_template,
    )
    found = {source: hub_files.revision_of(source) for source in sources if source}
    return {source: commit for source, commit in found.items() if commit}


def use_its_revisions(saved: record.Record) -> None:
    """A model on the hub may have changed since the run began."""
    hub_files.PINNED.update(saved.get("notes", {}).get("revisions", {}))


def read_record(out: Path) -> record.Record | None:
    return record.read_record(out, Caller.COMMAND)


def require_same_run(out: Path, identity: Identity) -> None:
    record.require_same_run(out, identity, Caller.COMMAND, resuming_advice(out))


def resuming_advice(out: Path) -> str:
    return f", or resume that run with --config {saved_config_path(out)}"
