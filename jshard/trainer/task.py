"""What a run trains, as the loop sees it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import optax

from jshard.sharding.plan import Plan
from jshard.step.state import TrainState
from jshard.trainer.feeds import Feed
from jshard.utils.trees import PyTree

Extras = Mapping[str, PyTree]
Step = Callable[..., tuple[TrainState, dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Task:
    plan: Plan
    abstract_state: TrainState
    initial_state: Callable[[], TrainState]
    compile: Callable[..., Step]  # given a batch and the extras
    feed: Feed
    description: str  # of the model, for the log
    extras: Callable[[int], Extras] = lambda _: {}
    validate: Callable[[TrainState, Extras], Mapping[str, Any]] | None = None
    learning_rate: optax.Schedule | None = None  # only to be logged
    tokens_per_step: int | None = None
    flops_per_token: float | None = None
    batch_description: str | None = None
    always_saved: Collection[str] = ()  # frozen weights that a later start might make otherwise
