"""Which keys each query sees, in memory that is linear in the length."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jshard.nn.self_attention.kernels import Documents, Scoring


class Reach(NamedTuple):
    """For each query, of the batch's rows laid end to end, the first and last key it may see."""

    first: Any
    last: Any
    sees_any: Any
    documents: Any  # the queries', or None


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Query `i` stands at key `start + stripe + i * stride`."""

    scoring: Scoring
    keys: int  # Any past these are padding.
    documents: Documents | None = None
    # Whether each document is one run of keys, and a query can see only the run where it stands.
    are_runs: jax.Array | bool = False
    start: int = 0
    stripe: jax.Array | int = 0  # which of `stride` devices this is
    stride: int = 1

    @property
    def is_aligned(self) -> bool:
        """Whether query `i` sees nothing past key `i`, as cuDNN's causal mask has it."""
        return self.scoring.causal and self.stride == 1 and self.start == 0

    def reach(self, batch: int, queries: int, keys: int) -> Reach:
        """`keys` counts the padding too."""
        position, first, last = self._by_position(jnp, self.stripe, queries)
        sees_any = jnp.ones((batch, queries), bool)
        own = None if self.documents is None else self.documents[0]
        if self.documents is not None and self.are_runs is not False:
            theirs = self.documents[1]
            starts, ends = (x[:, position] for x in _runs(theirs))
            first = jnp.where(self.are_runs, jnp.maximum(first, starts), first)
            last = jnp.where(self.are_runs, jnp.minimum(last, ends), last)
            sees_any = jnp.where(self.are_runs, own == theirs[:, position], True)
        rows = jnp.arange(batch)[:, None] * keys
        return jax.tree.map(jnp.ravel, Reach(first + rows, last + rows, sees_any, own))

    def widest_reach(self, batch: int, queries: int, keys: int) -> Reach:
        """In NumPy: what a query could see on any stripe, if each row were one document."""
        rows = np.arange(batch)[:, None] * keys
        first = (self._by_position(np, 0, queries)[1] + rows).ravel()
        last = (self._by_position(np, self.stride - 1, queries)[2] + rows).ravel()
        return Reach(first, last, np.ones(len(first), bool), None)

    def _by_position(self, xp: Any, stripe: Any, queries: int) -> tuple[Any, Any, Any]:
        position = xp.clip(self.start + stripe + xp.arange(queries) * self.stride, 0, self.keys - 1)
        window = self.scoring.window or self.keys
        last = position if self.scoring.causal else xp.minimum(position + window, self.keys) - 1
        return position, xp.maximum(position - window + 1, 0), last


def are_runs(documents: jax.Array) -> jax.Array:
    """Whether no document of any row stops and starts again."""

    def changes(x: jax.Array) -> jax.Array:
        return (x[:, 1:] != x[:, :-1]).sum()

    return changes(documents) == changes(jnp.sort(documents, stable=False))


def _runs(documents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where each token's run of equal numbers starts and ends."""
    index = jnp.arange(documents.shape[1])
    starts = jnp.where(documents != jnp.roll(documents, 1, 1), index, 0)
    ends = jnp.where(documents != jnp.roll(documents, -1, 1), index, len(index) - 1)
    return jax.lax.cummax(starts, axis=1), jax.lax.cummin(ends, axis=1, reverse=True)
