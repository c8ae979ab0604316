"""Path patterns: `*` matches within a segment, and `**` across any number of them."""

import fnmatch
import glob
import re

# Stands for the index that a stacked layer's path lacks, so that only a wildcard matches it.
_ANY_LAYER = "\0"


def matches(pattern: str, path: str, *, stacked: bool = False) -> bool:
    """Whether `pattern` matches the whole of `path`.

    >>> matches("layers/*/attn/**", "layers/3/attn/q/kernel")
    True
    >>> matches("layers/*/attn/**", "layers/attn/q/kernel", stacked=True)
    True
    """
    parts, segments = pattern.split("/"), path.split("/")
    if parts[-1] != "**" and not _fits(parts[-1], segments[-1]):
        return False
    readings = [segments]
    if stacked:
        readings += [[*segments[:i], _ANY_LAYER, *segments[i:]] for i in range(len(segments))]
    return any(_matches_segments(parts, reading) for reading in readings)


def _matches_segments(parts: list[str], segments: list[str]) -> bool:
    consumed = {0}
    for part in parts:
        if part == "**":
            consumed = set(range(min(consumed), len(segments) + 1))
            continue
        consumed = {i + 1 for i in consumed if i < len(segments) and _fits(part, segments[i])}
        if not consumed:
            return False
    return len(segments) in consumed


def _fits(part: str, segment: str) -> bool:
    if "*" not in part:
        return part == segment
    return fnmatch.fnmatchcase(segment, "*".join(map(glob.escape, part.split("*"))))


def fold(path: str) -> str:
    """`path` with its layer indices as wildcards.

    >>> fold("layers/3/Dense_0/w1")
    'layers/*/Dense_*/w1'
    """
    return re.sub(r"(?<![^/_])\d+(?=/)|(?<=/)\d+$", "*", path)


def in_any_stack(path: str) -> str:
    """`path` without the name that a stack has where a model's layers are of several kinds.

    >>> in_any_stack("layers/stack1/mlp/up/kernel")
    'layers/mlp/up/kernel'
    """
    return re.sub(r"/stack\d+(?=/)", "", path, count=1)
