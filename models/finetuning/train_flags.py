"""The flags that only `jshard train` has."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from jshard import ShardingError
from jshard.data.dataset import check_weights
from jshard.data.sources.files import Format
from jshard.models.finetuning.budget import Tokens, parse_tokens
from jshard.models.finetuning.compile_cache import CompileCache
from jshard.models.finetuning.optimizers import Optimizer, Schedule
from jshard.trainer.reporting.tracker import TrackerName, require_tracker
from jshard.utils.defaults import KEEP, DefaultNumber, is_given
from jshard.utils.runtime import watchdog

_STEPS = DefaultNumber(300)  # --epochs may replace it.
_HANG_TIMEOUT = DefaultNumber(watchdog.DEFAULT_SECONDS)


@dataclasses.dataclass(frozen=True)
class DataFlags:
    data: Annotated[
        list[str] | None,
        Option(
            metavar="FILE|GLOB|FOLDER",
            help="Text, records, chats or tokens; repeat for more. Default: Python's help topics.",
        ),
    ] = None
    data_weights: Annotated[
        str | None,
        Option(metavar="W,W", help="Each --data's share of the sequences. Default: by their size."),
    ] = None
    data_weights_at: Annotated[
        list[str] | None,
        Option(metavar="STEP=W,W", help="The shares after so many steps. It may repeat."),
    ] = None
    epochs: Annotated[
        int | None, Option(min=1, max=10**6, help="Passes over the data, instead of --steps.")
    ] = None
    chat_template: Annotated[
        str | None,
        Option(help="A Jinja file, a model that has one, or plain. Default: the tokenizer's own."),
    ] = None
    preview: Annotated[
        int,
        Option(
            min=0, max=10**4, metavar="N", help="Print N examples with their targets, and exit."
        ),
    ] = 0
    tokenizer: Annotated[
        str | None,
        Option(help="bytes, a tokenizer.json, a folder or a hub name. Default: the model's own."),
    ] = None
    data_format: Annotated[Format | None, Option(help="Default: by content or suffix.")] = None
    field: Annotated[
        str | None, Option(help="Which field of a record to read. Default: its chat, or text.")
    ] = None
    column: Annotated[
        list[str] | None,
        Option(metavar="NEW=OLD", help="Read the column OLD as NEW, or with no OLD leave NEW out."),
    ] = None
    data_cache: Annotated[
        Path | None, Option(help="Where tokens are kept. Default: ~/.cache/jshard/tokens.")
    ] = None
    end_of_text: Annotated[
        int | None, Option(min=0, help="The token after a document. Default: the tokenizer's.")
    ] = None
    held_out: Annotated[
        float, Option(min=0, max=0.5, help="Validate on this share of the data, from its end.")
    ] = 0.0
    validation_data: Annotated[
        list[str] | None, Option(metavar="FILE|GLOB", help="Validate on these files instead.")
    ] = None
    validate_every: Annotated[
        int | None, Option(min=1, help="Steps between validations. Default: a tenth of --steps.")
    ] = None
    validation_sequences: Annotated[
        int | None,
        Option(min=1, help="The most that one validation reads. Default: 1024, or all chats."),
    ] = None
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many validations with no lower loss.")
    ] = None

    def __post_init__(self) -> None:
        if isinstance(self.data, str | Path):
            object.__setattr__(self, "data", [str(self.data)])
        if not math.isfinite(self.held_out):
            raise ShardingError("--held-out must be a finite number.")
        if self.held_out and self.validation_data:
            raise ShardingError("Give --held-out or --validation-data, but not both.")
        for flag, value in (
            ("--validate-every", self.validate_every),
            ("--patience", self.patience),
        ):
            if value and not (self.held_out or self.validation_data):
                raise ShardingError(f"{flag} needs --held-out or --validation-data.")
        if self.epochs and self.data_weights:
            raise ShardingError("A mixture by --data-weights has no --epochs. Give --steps.")

    @property
    def weights(self) -> list[float] | None:
        return None if self.data_weights is None else self._read_weights(self.data_weights)

    @property
    def later_weights(self) -> dict[int, list[float]]:
        found = {}
        for change in self.data_weights_at or ():
            step, _, weights = change.partition("=")
            if (
                not (re.fullmatch("[1-9][0-9]{0,9}", step) and self.data_weights)
                or int(step) in found
            ):
                raise ShardingError(
                    f"--data-weights-at {change} must be STEP=W,W, with each step once and above "
                    "0, and needs --data-weights for the steps before."
                )
            found[int(step)] = self._read_weights(weights)
        return found

    def _read_weights(self, text: str) -> list[float]:
        try:
            weights = list(map(float, text.split(",")))
        except ValueError:
            raise ShardingError(
                f"--data-weights {text} must be numbers with commas, such as 3,1."
            ) from None
        check_weights(weights, len(self.data or ()))
        return weights


@dataclasses.dataclass(frozen=True)
class TrainFlags(DataFlags):
    steps: Annotated[int, Option(min=1, max=10**9, help="How many optimizer steps.")] = _STEPS
    tokens: Tokens = None
    batch_ramp: Annotated[
        str | None,
        Option(metavar="SIZE:STEPS,...", help="The batches before --batch: 64:1000,128:1000."),
    ] = None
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
    keep_every: Annotated[
        int | None, Option(min=0, help="Also save and keep each step that this divides.")
    ] = None
    keep_best: Annotated[
        int | None, Option(min=0, help="Also keep this many with the lowest validation loss.")
    ] = None
    branch: Annotated[
        Path | None, Option(metavar="RUN", help="Go on from that run's checkpoint, in a new --out.")
    ] = None
    branch_step: Annotated[
        str | None, Option(metavar="N|best", help="Which checkpoint. Default: the newest.")
    ] = None
    skip_above: Annotated[
        float | None, Option(metavar="NORM", help="Skip a step whose gradient's norm is larger.")
    ] = None
    tracker: Annotated[TrackerName | None, Option(help="Send it the flags and every row.")] = None
    max_skipped: Annotated[
        int, Option(min=1, help="Stop after this many steps in a row that are skipped.")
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
    decay_steps: Annotated[
        int | None, Option(min=1, max=10**9, help="Of wsd's decay. Default: a fifth of --steps.")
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
        if self.epochs and is_given(self.steps):
            raise ShardingError("Give --epochs or --steps, but not both.")
        if self.save_every and not self.out:
            raise ShardingError("--save-every needs --out, the folder to save in.")
        if (
            self.tokens is not None
            and parse_tokens(self.tokens)
            and (self.epochs or is_given(self.steps))
        ):
            raise ShardingError("Give only one of --tokens, --steps and --epochs.")
        if self.decay_steps and self.schedule != "wsd":
            raise ShardingError("--decay-steps is for --schedule wsd.")
        if self.branch_step and not self.branch:
            raise ShardingError("--branch-step needs --branch, the run to go on from.")
        if self.keep_best and not (self.held_out or self.validation_data):
            raise ShardingError("--keep-best needs --held-out or --validation-data.")
        if self.skip_above is not None and not 0 < self.skip_above < math.inf:
            raise ShardingError(f"--skip-above {self.skip_above} must be a positive number.")
        if self.tracker:
            require_tracker(self.tracker)
        if self.ramp and self.epochs:
            raise ShardingError("A batch that ramps has no --epochs. Give --steps or --tokens.")

    @property
    def ramp(self) -> tuple[tuple[int, int], ...]:
        parts = [] if self.batch_ramp is None else self.batch_ramp.replace(" ", "").split(",")
        found = [re.fullmatch("([1-9][0-9]{0,6}):([1-9][0-9]{0,9})", part) for part in parts]
        if not all(found):
            raise ShardingError(f"--batch-ramp {self.batch_ramp} must be like 64:1000,128:1000.")
        return tuple((int(x[1]), int(x[2])) for x in found if x)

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
