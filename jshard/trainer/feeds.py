"""A run's batches, and the position in them that a checkpoint holds."""

import abc
import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import jax

from jshard.sharding.plan import Plan
from jshard.step.batch import check_batch, needed_rows, shard_batch, shard_needed_rows
from jshard.step.state import TrainState
from jshard.trainer import identity
from jshard.utils.errors import ShardingError
from jshard.utils.runtime import processes
from jshard.utils.trees import PyTree

_READING_THREADS, _BATCHES_AHEAD = 4, 8


class Feed(abc.ABC):
    reads_state = False
    state: TrainState | None = None  # that which the next batch is for

    @abc.abstractmethod
    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        """The sharded batches that follow `step` steps. `position` is empty for a new run."""

    @abc.abstractmethod
    def position(self) -> dict[str, Any]:
        """Where the last batch ended, as JSON holds it."""

    def largest(self, batch: PyTree) -> PyTree:
        """Given one batch, the one that will need the most memory."""
        return batch

    def require_same_data(self, position: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse a `position` that was reached in other data, unless the run's record tells."""


def feed_of(batches: Any, plan: Plan, steps: int, position: Mapping[str, Any]) -> Feed:
    grain = sys.modules.get("grain")  # It is slow to import, and a dataset's maker has done so.
    if grain and isinstance(batches, grain.MapDataset):
        if len(batches) < steps:
            raise ShardingError(
                f"The dataset has {len(batches):,} batches, fewer than steps={steps}. Lower "
                "steps=, or call .repeat() on it."
            )
        if are_own(batches) and (not position or "sequences" in position):
            return _SequenceFeed(batches, plan)
        batches = _read_ahead(batches)
    if grain and isinstance(batches, grain.IterDataset):
        return _DatasetFeed(batches, plan)
    if callable(batches):
        return _FunctionFeed(batches, plan)
    raise ShardingError(
        f"batches is a {type(batches).__name__}, in which a run cannot find its place again. Give "
        "a function from the step's number to its batch, such as `lambda step: data[step % "
        "len(data)]`, or a Grain MapDataset or IterDataset."
    )


def are_own(batches: Any) -> bool:
    """Whether they are just as a `jshard.data.Dataset` gave them."""
    module = sys.modules.get("jshard.data.batches")
    return module is not None and isinstance(batches, module.Batches)


def sharded(batches: Any, plan: Plan) -> Iterator[PyTree]:
    """Of jshard's own, each host reads only its rows."""
    if are_own(batches):
        return _SequenceFeed(batches, plan).start(0, {})
    return (shard_batch(batch, plan) for batch in batches)


def _read_ahead(batches: Any) -> Any:
    import grain

    return batches.to_iter_dataset(grain.ReadOptions(_READING_THREADS, _BATCHES_AHEAD))


class _SequenceFeed(Feed):
    """Its position counts sequences, so that a resumed run may change its batch's size."""

    def __init__(self, batches: Any, plan: Plan) -> None:
        self._batches, self._plan, self._step = batches, plan, 0
        self._sizes = {batches.sizes.last, *(size for size, _ in batches.sizes.ramp)}
        for size in self._sizes:
            check_batch(jax.ShapeDtypeStruct((size,), int), plan.axes, plan.microbatches)

    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        rows = {size: needed_rows(size, self._plan) for size in self._sizes}
        self._own, self._step = self._batches.part(rows.__getitem__, step, position), step
        for batch in _read_ahead(self._own):
            size, self._step = self._batches.sizes.at(self._step), self._step + 1
            yield shard_needed_rows(batch, size, self._plan)

    def position(self) -> dict[str, Any]:
        return dict(self._own.position(self._step))

    def largest(self, batch: PyTree) -> PyTree:
        shape, size = jax.ShapeDtypeStruct, max(self._sizes)
        return jax.tree.map(
            lambda x: shape((size, *x.shape[1:]), x.dtype, sharding=x.sharding), batch
        )


class _Fingerprinted(Feed):
    """A feed whose position also says what the run's first batch was."""

    _plan: Plan
    _first: dict[str, Any] | None = None

    @abc.abstractmethod
    def _first_batch(self) -> PyTree: ...

    def require_same_data(self, position: Mapping[str, Any]) -> None:
        self._first = before = position.get("first_batch")
        if before is None or self.reads_state:
            return
        now = identity.of_batch(self._first_batch())
        difference = identity.batch_difference(before, now)
        if difference:
            again = identity.of_batch(self._first_batch())
            if identity.batch_difference(now, again):  # It is drawn anew at each start.
                shapes = {
                    path: {"shape": x["shape"]}
                    for path, x in now.items()
                    if x["shape"] == again.get(path, {}).get("shape")
                }
                difference = identity.batch_difference(before, shapes)
        if difference := max(processes.gather(difference or "")):
            raise ShardingError(
                f"The run in out= began with another first batch: {difference}. Give it the data "
                "and the size of batch that it began with, or choose a new out=."
            )

    def _sharded(self, batch: PyTree, is_first: bool) -> PyTree:
        sharded = shard_batch(batch, self._plan)
        if is_first:
            self._first = identity.of_batch(batch)
        return sharded


class _FunctionFeed(_Fingerprinted):
    def __init__(self, function: Callable[..., PyTree], plan: Plan) -> None:
        self._function, self._plan, self.reads_state = function, plan, _needs_state(function)

    def _batch_at(self, step: int) -> PyTree:
        return self._function(step, self.state) if self.reads_state else self._function(step)

    def start(self, step: int, position: Mapping[str, Any]) -> Generator[PyTree, None, None]:
        if "grain" in position or "sequences" in position:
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
                "The run began with a function or other batches, so has no position in a dataset "
                "like this. Give it those, or choose a new out=."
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


def _needs_state(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(ValueError):  # It may have no signature to read.
        _, *others = inspect.signature(function).parameters.values()
        return any(x.name == "state" and x.default is x.empty for x in others[:1])
    return False


def _as_number(x: Any) -> Any:
    if not hasattr(x, "tolist"):
        raise ShardingError(
            f"The dataset's state holds a {type(x).__name__}, which a checkpoint cannot. Have its "
            "get_state() return what JSON holds."
        )
    return x.tolist()
