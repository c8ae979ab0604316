"""What a run is asked to do, and what its maker says of it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import optax

from jshard.sharding.plan import Plan
from jshard.step.state import TrainState
from jshard.utils.errors import ShardingError, require_count
from jshard.utils.trees import PyTree

Row = dict[str, Any]
Callback = Callable[[TrainState, Row], Any]
Extras = Mapping[str, PyTree]
Identity = dict[str, dict[str, Any]]
Step = Callable[..., tuple[TrainState, dict[str, Any]]]

MAX_STEPS = 2**31 - 1  # A state counts its steps in int32.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """What a program that is built on `train` has the run's folder remember.

    Attributes:
      maker: its name. A folder is resumed only by the program that made it.
      model: the model's name, for the log.
      identity: for each heading, JSON values that a resumed run must share. They take the place of
        what `train` can tell of the model, the optimizer and the random key.
      flags: its settings, if it is a command. Messages then name options as flags.
      notes: JSON values for whoever reads the weights later.
      files: texts to write at each start, by their paths.
      always_saved: the paths of frozen weights that a later start might make otherwise.
      advice: what to add to the message that refuses another run's folder.
    """

    maker: str = "jshard.trainer.train"
    model: str | None = None
    identity: Identity | None = None
    flags: Mapping[str, Any] | None = None
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    files: Mapping[Path, str] = dataclasses.field(default_factory=dict)
    always_saved: Collection[str] = ()
    advice: str = ""

    def option(self, name: str, value: object = "") -> str:
        """An option, as the maker's user would write it."""
        if self.flags is None:
            return f"{name}={value!r}" if value != "" else f"{name}="
        lengths = [x for x in ("epochs", "tokens") if x in self.flags]
        name = lengths[0] if name == "steps" and lengths else name
        return f"--{name.replace('_', '-')} {value}".strip()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """`jshard.trainer.train` describes each."""

    plan: Plan
    description: Description
    steps: int
    out: Path | None
    save_every: int | None
    keep_every: int | None
    keep_best: int | None
    branch: tuple[Path, int | None] | None
    tracker: str | None
    save_frozen: bool
    max_skipped: int
    tensorboard: bool
    profile: bool
    extras: Callable[[int], Extras]
    validate: Callable[[TrainState, Extras], Mapping[str, Any]] | None
    validate_every: int | None
    validate_first: bool
    patience: int | None
    callbacks: Sequence[Callback]
    callback_every: int
    learning_rate: optax.Schedule | None
    tokens_per_step: int | Callable[[int], int] | None
    flops_per_token: float | None

    def __post_init__(self) -> None:
        for name in ("steps", "max_skipped", "callback_every"):
            require_count(name, getattr(self, name))
        if self.steps > MAX_STEPS:
            raise ShardingError(f"steps={self.steps} is over the limit of {MAX_STEPS:,}.")
        for name in ("validate_every", "patience"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for name in ("validate_every", "validate_first", "patience", "keep_best"):
            if getattr(self, name) and self.validate is None:
                raise ShardingError(f"{name}= needs validation=, the batches to validate on.")
        if self.save_every not in (None, 0):
            require_count("save_every", self.save_every)
        if self.save_every and not self.out:
            raise ShardingError("save_every= needs out=, the folder to save in.")
        if not all(map(callable, self.callbacks)):
            raise ShardingError("callbacks= takes functions of a state and a row.")
        for name in ("keep_every", "keep_best", "branch"):
            if getattr(self, name) and (not self.out or self.save_every == 0):
                option = self.description.option
                raise ShardingError(f"{option(name)} needs {option('out')}, and saves to it.")
        is_counted = self.tokens_per_step is not None or self.flops_per_token is not None
        if is_counted and not callable(self.tokens_per_step):
            require_count("tokens_per_step", self.tokens_per_step)
        if self.learning_rate is not None and not callable(self.learning_rate):
            raise ShardingError(
                "learning_rate= is only logged, and takes the schedule given to tx."
            )
