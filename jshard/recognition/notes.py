"""What was recognized, and what nearly was. It is kept in operations' names, for `inspect`."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax

from jshard.ir.program import Op
from jshard.utils.source_lines import users_line
from jshard.utils.text import format_bytes

_RECOGNIZED = {
    "layers": "The loop over layers at {} runs as jshard.run_layers.",
    "attention": "The attention at {} runs as jshard.nn.attention.",
    "head": "The head at {} and its loss run as jshard.nn.cross_entropy.",
    "experts": "The experts at {} run as jshard.nn.routed_experts.",
}
_COSTS = {
    "attention": "It gets no flash kernel, and makes {} of scores for a microbatch, in each call.",
    "head": "It makes {} of logits for a microbatch, all at once.",
    "experts": "XLA may compute every expert for every token, and gather {} of rows.",
}
_REASONS = {
    "axis": "its softmax is over another dimension",
    "bias": "something other than a mask is added to its scores",
    "mask": "its mask cannot be shown to be causal, a window, padding or documents",
    "fill": "its mask leaves a hidden score above -10,000",
    "empty": "a query may see no key, and what it then gets depends on its hidden scores",
    "changed": "its softmax, or what it is taken of, is changed on the way, as dropout does",
    "read": "something else reads its softmax, or what that is taken of",
    "precision": "it asks for a precision of its own",
    "layout": "its arrays are cut or joined in a way that jshard cannot follow",
    "kernel": "cuDNN takes only half precision, usual head sizes and no cap, and tiles are slower",
    "rule": "a rule of the plan lays out an array that it has, and jshard's operation lacks",
    "routing": "its rows cannot be shown to be sorted by a top_k's choices, and put back",
    "hidden": "what lies between its matmuls is not an elementwise function of their results",
}


class NearMiss(Exception):
    """A look-alike, which stays as it is written."""

    def __init__(self, reason: str) -> None:
        assert reason in _REASONS
        self.reason = reason


def label(kind: str, op: Op, reason: str = "", size: int = 0) -> str:
    """A name for `jax.named_scope`. `op` gives the source line."""
    frames = (frame for traceback in op.tracebacks if traceback for frame in traceback.frames)
    line = users_line((frame.file_name, frame.line_num) for frame in frames) or ""
    return "recognized[{},{},{},{}]".format(kind, reason, size, re.sub(r"[^\w./:-]", "_", line))


def labelled(op: Op, name: str) -> Any:
    """`op`'s origin, inside that scope."""
    origin = op.origin

    @contextlib.contextmanager
    def inside() -> Iterator[None]:
        with origin(), jax.named_scope(name):
            yield

    return inside


def read_recognized(lowered: jax.stages.Lowered) -> list[str]:
    """A sentence for each label."""
    text = lowered.as_text(debug_info=True)
    sizes: dict[tuple[str, str, str], int] = {}
    for kind, reason, size, line in re.findall(r"recognized\[(\w+),(\w*),(\d+),([^\]]*)", text):
        key = reason, kind, line or "an unknown line"
        sizes[key] = max(int(size), sizes.get(key, 0))
    return [_sentence(*key, size) for key, size in sorted(sizes.items())]


def _sentence(reason: str, kind: str, line: str, size: int) -> str:
    if not reason:
        return _RECOGNIZED[kind].format(line)
    cost = _COSTS[kind].format(format_bytes(size))
    return f"What looks like {kind} at {line} stays as written: {_REASONS[reason]}. {cost}"
