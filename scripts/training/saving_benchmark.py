"""What saving costs a run: `python -m jshard.scripts.training.saving_benchmark`."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from jshard.models.finetuning.devices import attached_mesh, simulate_by_default
from jshard.models.finetuning.flags import JobFlags
from jshard.models.finetuning.job import Job, make_job
from jshard.models.finetuning.parsing import with_flags
from jshard.models.finetuning.train_flags import TrainFlags
from jshard.models.finetuning.training import train_job


@dataclasses.dataclass(frozen=True)
class SavingFlags:
    save_every: Annotated[int, typer.Option(min=2, help="Steps between checkpoints.")] = 100
    saves: Annotated[int, typer.Option(min=1, help="How many checkpoints to time.")] = 4
    folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="On the disk to measure.")
    ] = None


def measure(job: Job, flags: SavingFlags) -> dict[str, Any]:
    """The same run without checkpoints and with them. Every pause counts, the first one too."""
    steps = flags.saves * flags.save_every
    run = TrainFlags(steps=steps, keep=1, plot=False)
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        plain, saving = (
            train_job(job, dataclasses.replace(run, out=Path(folder, str(every)), save_every=every))
            for every in (0, flags.save_every)
        )
        files = Path(folder).glob("*/checkpoints/step-*/**/*")
        size = sum(path.stat().st_size for path in files if path.is_file())
    tokens, pause = steps * job.batch * job.seq, saving["save_pause_s"]
    without, total = tokens / plain["tokens_per_s"], tokens / saving["tokens_per_s"] + pause
    return {
        "model": job.flags.model,
        "devices": f"{job.plan.mesh.size} x {job.plan.axes.device.device_kind}",
        "jax": jax.__version__,
        "checkpoint_bytes": size,
        "seconds_between_saves": total / flags.saves,
        "pause_s": pause / flags.saves,
        "paused_share": pause / total,
        # This also has what the writing takes from the steps beside it, and the machine's noise.
        "slowdown": total / without - 1,
    }


def main(flags: JobFlags, saving: SavingFlags) -> None:
    """Measure how much of a run's time goes to saving."""
    print(json.dumps(measure(make_job(flags, attached_mesh(flags)), saving)))


if __name__ == "__main__":
    simulate_by_default()
    typer.run(with_flags(main))
