"""Calls whose names let a pipeline find a loop over layers in the trace of a whole loss."""

import re
from collections.abc import Callable
from typing import Any

import jax

from jshard.ir.program import Op

LAYER, UNSTACK, RESTACK = "layer", "unstack", "restack"
_NAME = re.compile(r"jshard_(layer|unstack|restack)_(\d+)_\w*")


def marked(function: Callable[..., Any], role: str, carries: int = 0, kind: str = "") -> Any:
    """A layer's last `carries` operands, and its first results, are what passes between layers."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__name__ = f"jshard_{role}_{carries}_{kind}"
    return jax.jit(call)


def is_mark(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def role_of(op: Op | None) -> str | None:
    found = _NAME.fullmatch(op.params["name"]) if op and op.name == "jit" else None
    return found[1] if found else None


def carry_count(layer: Op) -> int:
    return int(layer.params["name"].split("_")[2])
