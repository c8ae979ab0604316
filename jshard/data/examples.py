"""Records that each take a row of their own, with their prompt in it once."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jshard.data import loading
from jshard.data.dataset import Dataset, check_weights
from jshard.data.reader import Reader
from jshard.data.sequences import Batch
from jshard.data.sources.files import DataFile
from jshard.sharding.axes import Axes
from jshard.utils.errors import ShardingError

_ALIGNMENT = 32


class Shape(NamedTuple):
    width: int  # of a row
    texts: int
    length: int  # of a text

    def rounded(self, axes: Axes) -> "Shape":
        """So that it splits over a mesh. Attention cuts a device's share of a text in two."""
        sizes = axes.mesh.shape
        unit = math.lcm(_ALIGNMENT, 2 * sizes.get("context", 1) * sizes.get("model", 1))
        return Shape(-(-self.width // unit) * unit, self.texts, -(-self.length // unit) * unit)


def shared_row(shared: Any, rests: Sequence[Any], shape: Shape) -> Batch:
    """Texts that all begin with `shared`, for `jshard.models.log_probs`. The rests are targets."""
    tokens, branches = np.zeros(shape.width, np.int32), np.full(shape[1:], -1, np.int32)
    tokens[: (end := len(shared))] = shared
    for places, rest in zip(branches, rests, strict=False):
        start, end = end, end + len(rest)
        tokens[start:end] = rest
        places[: len(shared) + len(rest)] = np.r_[: len(shared), start:end]
    columns = np.arange(shape.width)
    mask = (len(shared) <= columns) & (columns < end)
    return {"tokens": tokens, "mask": mask, "branches": branches}


@dataclasses.dataclass(frozen=True)
class Examples(Dataset):
    """Each has a `size` and a `digest`. A batch has their `number`s, and -1 for padding."""

    sources: tuple[Any, ...] = dataclasses.field(repr=False)

    @functools.cached_property
    def examples(self) -> list[Any]:
        return list(itertools.chain(*self.sources))

    @property
    def has_chats(self) -> bool:
        return True

    @property
    def has_only_chats(self) -> bool:
        return False  # A text among them ends as --end-of-text says.

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(x.digest for x in self.examples)).hexdigest()

    @property
    def _is_sampled(self) -> bool:
        return False

    @property
    def _digests(self) -> list[str]:
        joined = (b"".join(x.digest for x in source) for source in self.sources)
        return [hashlib.sha256(each).hexdigest()[:16] for each in joined]

    def _keys(self, is_padded: bool) -> list[str]:
        return list(self._sequence(None))

    def _sequence(self, index: int | None) -> Batch:
        return {"number": np.array(-1 if index is None else index, np.int32)}


def read_examples(
    data: Sequence[str],
    reader: Reader,
    load: Callable[[Sequence[DataFile]], tuple[list[Any], dict[str, int]]],
    make: Callable[..., Examples],
    *,
    seq: int,
    held_out: float = 0.0,
    weights: Sequence[float] | None = None,
    validation_data: Sequence[str] | None = None,
    split: Any = "train",
) -> Any:
    """`load` gives some files' examples, and counts of them. The rest is as for `read`."""
    groups = [reader.find([x], split) for x in data] if weights else [reader.find(data, split)]
    others = reader.find(validation_data, "validation") if validation_data else []
    found = [*itertools.chain(*groups)]
    loading.require_use(reader, [*found, *others])
    lists, counts = zip(*map(load, groups), strict=True)
    cuts = [len(own) - math.ceil(held_out * len(own)) for own in lists]
    if not all(cuts):
        raise ShardingError(f"--held-out leaves nothing of {loading.name_of(found)} to train on.")
    kept = tuple(own[:cut] for own, cut in zip(lists, cuts, strict=True))
    held = [x for own, cut in zip(lists, cuts, strict=True) for x in own[cut:]]
    held = load(others)[0] if others else held
    if weights:
        check_weights(weights, len(kept))
    totals = {key: sum(own[key] for own in counts) for key in counts[0]}
    return make(
        loading.name_of(found),
        seq,
        kept,
        weights=tuple(x / sum(weights) for x in weights) if weights else None,
        parts=((1,),) * len(kept),
        held_out=make(loading.name_of(others or found), seq, (held,)) if held else None,
        counts={"tokens": sum(x.size for own in kept for x in own), **totals},
        notes=loading.notes_of(reader, found),
    )


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `read`, as `make_reader`'s and as `read_examples`'s."""
    own = ("seq", "held_out", "weights", "validation_data", "split")
    later = {name: x for name, x in options.items() if name in own}
    return {name: x for name, x in options.items() if name not in own}, later
