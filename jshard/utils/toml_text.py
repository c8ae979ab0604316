"""TOML from a user's file. Python's parser takes time or stack without bound on deep nesting."""

import itertools
import re
import tomllib
from typing import Any

MAX_DEPTH = 32

_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^"\\]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:\\.|[^"\\\n])*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)


def parse_toml(text: str) -> dict[str, Any]:
    """It raises ValueError for what is not TOML, or has brackets or dotted keys past MAX_DEPTH."""
    bare = _STRING_OR_COMMENT.sub("", text)
    brackets = itertools.accumulate(1 if x in "[{" else -1 for x in re.findall(r"[][{}]", bare))
    dots = (part.count(".") for part in re.split(r"[=,\n]", bare))
    if any(depth > MAX_DEPTH for depth in itertools.chain(brackets, dots)):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return tomllib.loads(text)
