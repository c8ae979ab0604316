"""A run's batches, and the position in them that a checkpoint holds."""

import json
import sys
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol

from jshard.sharding.plan import Plan
from jshard.training.batch import shard_batch
from jshard.utils.errors import ShardingError
from jshard.utils.trees import PyTree

_READING_THREADS, _BATCHES_AHEAD = 4, 8


class Feed(Protocol):
    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        """The sharded batches that follow `step` steps. `position` is empty for a new run."""

    def position(self) -> dict[str, Any]:
        """Where the last batch ended, as JSON holds it."""


def feed_of(batches: Any, plan: Plan, steps: int) -> Feed:
    grain = sys.modules.get("grain")  # It is slow to import, and a dataset's maker has done so.
    if grain and isinstance(batches, grain.MapDataset):
        if len(batches) < steps:
            raise ShardingError(
                f"The dataset has {len(batches):,} batches, fewer than steps={steps}. Lower "
                "steps=, or call .repeat() on it."
            )
        batches = batches.to_iter_dataset(grain.ReadOptions(_READING_THREADS, _BATCHES_AHEAD))
    if grain and isinstance(batches, grain.IterDataset):
        return _DatasetFeed(batches, plan)
    if callable(batches):
        return _FunctionFeed(batches, plan)
    raise ShardingError(
        f"batches is a {type(batches).__name__}, in which a run cannot find its place again. Give "
        "a function from the step's number to its batch, such as `lambda step: data[step % "
        "len(data)]`, or a Grain MapDataset or IterDataset."
    )


class _FunctionFeed:
    def __init__(self, batch_at: Callable[[int], PyTree], plan: Plan) -> None:
        self._batch_at, self._plan = batch_at, plan

    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        if position:
            raise ShardingError(
                "The run began with a dataset for its batches, whose order a function would not "
                "continue. Give it that dataset, or choose a new out=."
            )
        batches = map(self._batch_at, range(step, sys.maxsize))
        return (shard_batch(batch, self._plan) for batch in batches)

    def position(self) -> dict[str, Any]:
        return {}


class _DatasetFeed:
    def __init__(self, dataset: Any, plan: Plan) -> None:
        self._dataset, self._plan = dataset, plan

    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        if step and "grain" not in position:
            raise ShardingError(
                "The run began with a function for its batches, so has no position in a dataset. "
                "Give it that function, or choose a new out=."
            )
        self._iterator = iter(self._dataset)
        try:
            if step:
                self._iterator.set_state(position["grain"])
        except (KeyError, TypeError) as error:
            raise ShardingError(
                f"The run's position does not fit this dataset ({error!r}). Build the dataset as "
                "it was built before, or choose a new out=."
            ) from error
        return self._batches()

    def position(self) -> dict[str, Any]:
        return {"grain": json.loads(json.dumps(self._iterator.get_state(), default=_as_number))}

    def _batches(self) -> Generator[PyTree, None, None]:
        try:
            for batch in self._iterator:
                yield shard_batch(batch, self._plan)
        finally:
            self._iterator.close()


def _as_number(x: Any) -> Any:
    if not hasattr(x, "tolist"):
        raise ShardingError(
            f"The dataset's state holds a {type(x).__name__}, which a checkpoint cannot. Have its "
            "get_state() return what JSON holds."
        )
    return x.tolist()
