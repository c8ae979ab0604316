"""What a run is asked to do, and how its caller names those options."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jshard.step.state import TrainState
from jshard.utils.errors import ShardingError, require_count

Row = dict[str, Any]
Callback = Callable[[TrainState, Row], Any]

MAX_STEPS = 2**31 - 1  # A state counts its steps in int32.


class Caller(enum.Enum):
    """The values are stored in a run's record."""

    COMMAND = "jshard train"
    PYTHON = "jshard.trainer.train"

    def option(self, name: str) -> str:
        return f"--{name.replace('_', '-')}" if self is Caller.COMMAND else f"{name}="


@dataclasses.dataclass(frozen=True)
class Settings:
    """`jshard.trainer.train` describes each."""

    caller: Caller
    steps: int
    out: Path | None
    save_every: int | None
    save_frozen: bool
    max_skipped: int
    tensorboard: bool
    profile: bool
    validate_every: int | None
    callbacks: Sequence[Callback] = ()
    callback_every: int = 1
    steps_option: str = "steps"  # the option that `steps` came from

    def __post_init__(self) -> None:
        for name in ("steps", "max_skipped", "callback_every"):
            require_count(name, getattr(self, name))
        if self.steps > MAX_STEPS:
            raise ShardingError(f"steps={self.steps} is over the limit of {MAX_STEPS:,}.")
        if self.validate_every is not None:
            require_count("validate_every", self.validate_every)
        if self.save_every not in (None, 0):
            require_count("save_every", self.save_every)
        if self.save_every and not self.out:
            option = self.caller.option
            raise ShardingError(
                f"{option('save_every')} needs {option('out')}, the folder to save in."
            )
        if not all(map(callable, self.callbacks)):
            raise ShardingError("callbacks= takes functions of a state and a row.")
