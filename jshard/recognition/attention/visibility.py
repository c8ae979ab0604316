"""From the masks on some scores to what `jshard.nn.attention` takes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jshard.ir.program import Value
from jshard.nn.self_attention import attention, repeat_to_divide
from jshard.recognition.attention.masks import (
    AGE,
    BATCH,
    KEY,
    OTHER,
    QUERY,
    At,
    Condition,
    Data,
    Known,
    MaskReader,
    as_choice,
)
from jshard.recognition.constants import number_of
from jshard.recognition.graph import Graph
from jshard.recognition.notes import NearMiss
from jshard.recognition.scores import Change, Scores
from jshard.recognition.views import Dim, size_of

# The mildest that models use, as GPT-2 and BERT do. In bfloat16, -10,000 is -9,984.
_HIDING = -9984
# No score that is added to this changes it.
_ABSORBING = -1e30
_NO_DOCUMENT = np.iinfo(np.int32).min


@dataclasses.dataclass(frozen=True)
class Visibility:
    causal: bool
    window: int | None
    documents: tuple[Data, ...]  # the queries' and the keys', or one that is both
    kept: tuple[Data, ...]
    # What a query that sees no key has as its scores, and whether that was added to its own.
    fill: float = 0
    is_added: bool = False

    @property
    def sources(self) -> list[Value]:
        return [x.source for x in (*self.documents, *self.kept)]

    @property
    def may_see_nothing(self) -> bool:
        return bool(self.kept) or len(self.documents) > 1

    def attend(
        self, q: Any, k: Any, v: Any, arrays: Sequence[Any], scale: float, soft_cap: float | None
    ) -> jax.Array:
        """`arrays` are the values of `sources`."""
        sizes = {BATCH: len(q), QUERY: q.shape[1], KEY: k.shape[1]}
        read = [
            x.read(y, sizes) for x, y in zip((*self.documents, *self.kept), arrays, strict=True)
        ]
        ids = [x.astype(jnp.int32) for x in read[: len(self.documents)]]
        attend = functools.partial(attention, causal=self.causal, window=self.window)
        if not self.may_see_nothing:
            return attend(q, k, v, documents=next(iter(ids), None), scale=scale, soft_cap=soft_cap)

        ids = ids or [jnp.zeros(x.shape[:2], jnp.int32) for x in (q, k)]
        of_queries, of_keys, is_kept = ids[0], ids[-1], jnp.ones(q.shape[:2], bool)
        for data, mask in zip(self.kept, read[len(self.documents) :], strict=True):
            if data.axis == QUERY:
                is_kept &= mask
            else:
                of_keys = jnp.where(mask, of_keys, _NO_DOCUMENT)
        out = attend(q, k, v, documents=(of_queries, of_keys), scale=scale, soft_cap=soft_cap)
        # With one narrow head of ones, a query gets 1 if it sees any key, and otherwise 0.
        a, b = (jnp.ones((*x.shape[:2], 1, 8), out.dtype) for x in (q, k))
        sees = attend(a, b, b, documents=(of_queries, of_keys))[..., :1] > 0.5
        blind = self._seeing_nothing(q, k, v, scale).astype(out.dtype)
        return jnp.where(sees & is_kept[..., None, None], out, blind)

    def _seeing_nothing(self, q: Any, k: Any, v: Any, scale: float) -> jax.Array:
        """As it is written, such a query's scores are all equal, so it gets the mean value."""
        if self.fill == -math.inf:
            return jnp.asarray(jnp.nan)
        mean = v.mean(1, keepdims=True, dtype=jnp.float32)
        out = repeat_to_divide(mean, 2, q.shape[2])
        if not self.is_added:
            return out
        # An addition rounds the scores away, and yet passes their gradient.
        slopes = jnp.einsum("bkhd,bkhe->bhde", k, jax.lax.stop_gradient(v - mean)) / k.shape[1]
        linear = scale * jnp.einsum("bqhd,bhde->bqhe", q, repeat_to_divide(slopes, 1, q.shape[2]))
        return out + (linear - jax.lax.stop_gradient(linear))


def read_visibility(graph: Graph, scores: Scores, axes: dict[str, Dim]) -> Visibility:
    """`axes` says which of the scores' dimensions are the batch, the queries and the keys."""
    sizes = {name: size_of(dim) for name, dim in axes.items()}
    reader, names = MaskReader(graph, sizes), {dim: name for name, dim in axes.items() if dim}
    conditions: list[Condition] = []
    fills = []
    for change in scores.changes:
        index = tuple(At(names.get(dim, OTHER)) for dim in change.dims)
        own, fill = _read_change(graph, reader, change, index)
        if not own:
            continue
        if scores.cap and not change.is_capped:
            raise NearMiss("changed")
        if not (fill := fill * scores.factor / change.factor) <= _HIDING:
            raise NearMiss("fill")
        conditions += own
        fills.append((fill, change.op.name != "select_n"))

    ages = [x for x in conditions if isinstance(x, np.ndarray)]
    pairs = [x for x in conditions if isinstance(x, tuple)]
    if len(pairs) > 1:
        raise NearMiss("mask")
    causal, window = _read_ages(np.all(ages, 0), sizes) if ages else (False, None)
    documents: tuple[Data, ...] = pairs[0] if pairs else ()
    if pairs and _are_same(*pairs[0]) and sizes[QUERY] == sizes[KEY]:
        documents = documents[:1]
    kept = tuple(x for x in conditions if isinstance(x, Data))
    found = Visibility(causal, window, documents, kept)
    if not found.may_see_nothing:
        return found
    fill, is_added = fills[0]
    is_absorbed = fill == -math.inf or (fill < _ABSORBING and not scores.cap)
    if len(set(fills)) > 1 or (is_added and (len(fills) > 1 or not is_absorbed)):
        raise NearMiss("empty")
    return dataclasses.replace(found, fill=fill, is_added=is_added)


def _read_change(
    graph: Graph, reader: MaskReader, change: Change, index: tuple[At, ...]
) -> tuple[tuple[Condition, ...], float]:
    """Where it leaves a score as it is, and what it puts or adds elsewhere."""
    op, position = change.op, change.position
    if op.name == "select_n":
        fill = number_of(graph, op.inputs[3 - position]) if op.inputs[0].dtype == bool else None
        if fill is None:
            raise NearMiss("changed")
        choice = as_choice(reader.read(op.inputs[0], index))
        is_kept = [bool(x) == (position == 2) for x in (choice.yes, choice.no)]
        if not any(is_kept):
            raise NearMiss("mask")
        return choice.where(is_kept[0]), fill

    sign = -1 if op.name == "sub" else 1
    try:
        term = reader.read(op.inputs[1 - position], index)
        if isinstance(term, Known) and term.axis == AGE:  # It may be a sum of several masks.
            values = sign * term.values.astype(np.float64)
            conditions, fill = (values == 0,), values[values != 0].max()
            is_exact = len(np.unique(values)) == 2
            fill = float(fill if is_exact else max(fill, _HIDING))
        else:
            choice = as_choice(term)
            if choice.yes and choice.no:
                raise NearMiss("bias")
            conditions = choice.where(not choice.yes)  # type: ignore[assignment]
            fill = sign * float(choice.yes or choice.no)
    except NearMiss:
        raise NearMiss("bias") from None
    if conditions and fill > -100:
        raise NearMiss("bias")
    return conditions, fill


def _read_ages(is_seen: np.ndarray, sizes: dict[str, int]) -> tuple[bool, int | None]:
    """`jshard.nn.attention` has the last query at the last key."""
    if is_seen.all():
        return False, None
    ages = np.arange(1 - sizes[QUERY], sizes[KEY])
    window = int(np.abs(ages[is_seen]).max(initial=0)) + 1
    for causal in (True, False) if sizes[QUERY] <= sizes[KEY] else ():
        if np.array_equal(is_seen, (np.abs(ages) < window) & ((ages >= 0) | (not causal))):
            return causal, window if window < sizes[KEY] else None
    raise NearMiss("mask")


def _are_same(query: Data, key: Data) -> bool:
    index = tuple(at._replace(axis=KEY) if at.axis == QUERY else at for at in query.index)
    return query.source is key.source and dataclasses.replace(query, index=index) == key
