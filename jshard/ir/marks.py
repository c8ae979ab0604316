"""Calls whose names let the passes find the layers in the trace of a whole loss."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jshard.ir.program import Op

LAYER, UNSTACK, RESTACK, RANGES = "layer", "unstack", "restack", "ranges"
_NAME = re.compile(r"jshard_(layer|unstack|restack|ranges)_(\d+)_\w*")


def marked(function: Callable[..., Any], role: str, carries: int = 0, kind: str = "") -> Any:
    """A layer's last `carries` operands, and its first results, are what passes between layers."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__name__ = f"jshard_{role}_{carries}_{kind}"
    return jax.jit(call)


def role_in(name: str) -> str | None:
    return found[1] if (found := _NAME.fullmatch(name)) else None


def role_of(op: Op | None) -> str | None:
    return role_in(op.params["name"]) if op and op.name == "jit" else None


def carry_count(layer: Op) -> int:
    return int(layer.params["name"].split("_")[2])


def cut_into_ranges(stack: jax.Array, ranges: Sequence[range]) -> list[jax.Array]:
    def cut(stack: jax.Array) -> list[jax.Array]:
        return [jax.lax.slice_in_dim(stack, x.start, x.stop, x.step) for x in ranges]

    return marked(cut, RANGES, 0, "_".join(f"{x.start}x{x.stop}x{x.step}" for x in ranges))(stack)


def ranges_of(cut: Op) -> list[range]:
    return [range(*map(int, text.split("x"))) for text in cut.params["name"].split("_")[3:]]
