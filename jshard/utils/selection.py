"""The leaves that an argument's patterns name."""

from collections.abc import Iterable, Sequence

from jshard.utils.errors import ShardingError, nearest
from jshard.utils.patterns import fold, matches
from jshard.utils.trees import Leaf

Patterns = str | Iterable[str]


def select(what: str, patterns: Patterns, leaves: Sequence[Leaf]) -> set[str]:
    """Their paths, with one for tied weights. Every pattern must match something."""
    selected: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [leaf for leaf in leaves if matches(pattern, leaf.path, stacked=leaf.stacked)]
        if not found:
            raise no_match(what, pattern, leaves)
        selected.update(leaf.tied_to or leaf.path for leaf in found)
    return selected


def no_match(what: str, pattern: str, leaves: Sequence[Leaf]) -> ShardingError:
    hint = ""
    if any(leaf.stacked for leaf in leaves):
        hint = " Stacked layers share one layout, so only * stands for their index."
    return ShardingError(
        f"{what} {pattern!r} matches no parameter. The nearest paths are "
        f"{nearest(pattern, (fold(leaf.path) for leaf in leaves))}. A pattern must match a whole "
        f"path; ** stands for any number of segments.{hint}"
    )
