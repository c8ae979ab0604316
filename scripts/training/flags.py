"""The flags that only `jshard train` has."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated

from typer import Option

from jshard import ShardingError
from jshard.scripts.compile_cache import CompileCache
from jshard.scripts.optimizers import Optimizer, Schedule
from jshard.scripts.training.data_flags import DataFlags
from jshard.utils.defaults import KEEP, DefaultNumber, is_given
from jshard.utils.runtime import watchdog

_STEPS = DefaultNumber(300)  # --epochs may replace it.
_HANG_TIMEOUT = DefaultNumber(watchdog.DEFAULT_SECONDS)


@dataclasses.dataclass(frozen=True)
class TrainFlags(DataFlags):
    steps: Annotated[int, Option(min=1, max=10**9, help="How many optimizer steps.")] = _STEPS
    learning_rate: Annotated[
        float | None,
        Option("--learning-rate", "--lr", help="The peak. Default: by the model's width and kind."),
    ] = None
    seed: Annotated[
        int, Option(min=0, max=2**31 - 1, help="Of the weights and the data's order.")
    ] = 0
    out: Annotated[
        Path | None, Option(help="A folder for checkpoints and logs, to resume from.")
    ] = None
    profile: Annotated[
        bool, Option("--profile", help="Write a trace of a few steps to profile/ in --out.")
    ] = False
    compile_cache: CompileCache = None

    save_every: Annotated[
        int | None,
        Option(min=0, help="Steps between checkpoints; 0 saves none. Default: every 15 minutes."),
    ] = None
    keep: Annotated[
        int, Option(min=1, help="How many checkpoints to keep. A run remembers it.")
    ] = KEEP
    max_skipped: Annotated[
        int, Option(min=1, help="Stop after this many steps in a row that are not finite.")
    ] = 10
    hang_timeout: Annotated[
        int,
        Option(
            min=0,
            max=watchdog.MAX_SECONDS,
            help="Exit after this many seconds with no progress; 0 never does.",
        ),
    ] = _HANG_TIMEOUT
    tensorboard: Annotated[bool, Option(help="Write TensorBoard logs in --out.")] = True
    plot: Annotated[bool, Option(help="Draw loss.png in --out at the end.")] = True

    optimizer: Annotated[Optimizer, Option(help="How gradients become updates.")] = "adamw"
    schedule: Annotated[Schedule, Option(help="How the learning rate decays.")] = "cosine"
    warmup_steps: Annotated[
        int | None, Option(min=0, max=10**9, help="Default: a tenth of --steps.")
    ] = None
    decay_to: Annotated[
        float, Option(min=0, max=1, help="The last learning rate, as a share of the peak.")
    ] = 0.1
    weight_decay: Annotated[float, Option(min=0, help="It spares norms and biases.")] = 0.1
    clip: Annotated[float, Option(min=0, help="The gradient's largest norm; 0 for none.")] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ShardingError(f"--learning-rate {self.learning_rate} must be a positive number.")
        for name in ("decay_to", "weight_decay", "clip"):
            if not math.isfinite(getattr(self, name)):
                raise ShardingError(f"--{name.replace('_', '-')} must be a finite number.")
        if self.save_every and not self.out:
            raise ShardingError("--save-every needs --out, the folder to save in.")

    def require_use(self) -> None:
        """Refuse a flag that the others leave nothing to do."""
        validates = self.held_out or self.validation_data
        for is_idle, message in (
            (is_given(self.keep) and not self.out, "--keep needs --out, the folder to save in."),
            (
                self.validation_sequences and not validates,
                "--validation-sequences needs --held-out or --validation-data.",
            ),
            (
                self.schedule == "constant" and self.decay_to not in (TrainFlags.decay_to, 1),
                "--schedule constant has no --decay-to. Drop one.",
            ),
        ):
            if is_idle:
                raise ShardingError(message)


@dataclasses.dataclass(frozen=True)
class HostFlags:
    """How the processes find each other. Slurm and Open MPI need none of these."""

    processes: Annotated[
        int | None,
        Option(min=1, help="How many in all. With no --coordinator, start them on this machine."),
    ] = None
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where process 0 listens.")
    ] = None
    process_id: Annotated[int | None, Option(min=0, help="This one's number, from 0.")] = None
    peer_timeout: Annotated[
        int, Option(min=5, max=86_400, help="Seconds of silence after which a process is dead.")
    ] = 60
