"""What jshard raises and warns of."""

import difflib
import math
import numbers
from collections.abc import Iterable


class ShardingError(ValueError):
    """A mistake that the caller can fix. The message names its cause and a fix."""


class ShardingWarning(UserWarning):
    """A layout that works, but wastes memory or devices."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The few known names most like `word`, listed for a message."""
    return ", ".join(difflib.get_close_matches(word, sorted(set(known)), n=3, cutoff=0))


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1:
        raise ShardingError(f"{name}={value!r} is not a whole number of at least 1.")


def require_positive(name: str, value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ShardingError(f"{name}={value!r} must be a positive number.")
    return float(value)
