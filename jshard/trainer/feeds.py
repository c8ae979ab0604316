"""A run's batches, and the position in them that a checkpoint holds."""

import abc
import contextlib
import json
import sys
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol

from jshard.sharding.plan import Plan
from jshard.step.batch import shard_batch
from jshard.trainer import fingerprints
from jshard.utils.errors import ShardingError
from jshard.utils.runtime import processes
from jshard.utils.trees import PyTree

_READING_THREADS, _BATCHES_AHEAD = 4, 8


class Feed(Protocol):
    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        """The sharded batches that follow `step` steps. `position` is empty for a new run."""

    def position(self) -> dict[str, Any]:
        """Where the last batch ended, as JSON holds it."""

    def require_same_data(self, position: Mapping[str, Any]) -> None:
        """Refuse a `position` that was reached in other data."""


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


class _Fingerprinted(abc.ABC):
    """A feed whose position also says what the run's first batch was."""

    _plan: Plan
    _first: dict[str, Any] | None = None

    @abc.abstractmethod
    def _first_batch(self) -> PyTree: ...

    def require_same_data(self, position: Mapping[str, Any]) -> None:
        self._first = before = position.get("first_batch")
        if before is None:
            return
        now = fingerprints.of_batch(self._first_batch())
        difference = fingerprints.batch_difference(before, now)
        if difference:
            again = fingerprints.of_batch(self._first_batch())
            if fingerprints.batch_difference(now, again):  # It is drawn anew at each start.
                shapes = {
                    path: {"shape": x["shape"]}
                    for path, x in now.items()
                    if x["shape"] == again.get(path, {}).get("shape")
                }
                difference = fingerprints.batch_difference(before, shapes)
        if difference := max(processes.gather(difference or "")):
            raise ShardingError(
                f"The run in out= began with another first batch: {difference}. Give it the data "
                "and the size of batch that it began with, or choose a new out=."
            )

    def _sharded(self, batch: PyTree, is_first: bool) -> PyTree:
        sharded = shard_batch(batch, self._plan)
        if is_first:
            self._first = fingerprints.of_batch(batch)
        return sharded


class _FunctionFeed(_Fingerprinted):
    def __init__(self, batch_at: Callable[[int], PyTree], plan: Plan) -> None:
        self._batch_at, self._plan = batch_at, plan

    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        if "grain" in position:
            raise ShardingError(
                "The run began with a dataset for its batches, whose order a function would not "
                "continue. Give it that dataset, or choose a new out=."
            )
        return (self._sharded(self._batch_at(i), i == 0) for i in range(step, sys.maxsize))

    def position(self) -> dict[str, Any]:
        return {"first_batch": self._first}

    def _first_batch(self) -> PyTree:
        return self._batch_at(0)


class _DatasetFeed(_Fingerprinted):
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
        return self._batches(step)

    def position(self) -> dict[str, Any]:
        state = json.loads(json.dumps(self._iterator.get_state(), default=_as_number))
        return {"grain": state, "first_batch": self._first}

    def _first_batch(self) -> PyTree:
        with contextlib.closing(iter(self._dataset)) as iterator:
            return next(iterator, None)

    def _batches(self, step: int) -> Generator[PyTree, None, None]:
        try:
            for number, batch in enumerate(self._iterator, step):
                yield self._sharded(batch, number == 0)
        finally:
            self._iterator.close()


def _as_number(x: Any) -> Any:
    if not hasattr(x, "tolist"):
        raise ShardingError(
            f"The dataset's state holds a {type(x).__name__}, which a checkpoint cannot. Have its "
            "get_state() return what JSON holds."
        )
    return x.tolist()
