"""Where a pass falls back on something slower, it says why in the operation's name.

A name outlives JAX's caches of traces, so `inspect` finds it in any lowered step.
"""

import collections
import re
from typing import Any

import jax

from jshard.ir.program import Op
from jshard.utils.patterns import fold
from jshard.utils.text import some_of

_REASONS = {
    "first": "No matmul comes before the first use of {}, so compute waits for the gather.",
    "last": "No matmul follows the gradient of {}, so compute waits for its sum.",
    "stack": "The stack {} is not a plain input of a scan, so all its layers are gathered at once.",
    "unsplit": (
        "The gradient of {} does not come by linear steps from a matmul, a sum or a lookup over "
        "the batch. XLA chooses its collective, in every microbatch, and may not hide it."
    ),
    "late": (
        "At ZeRO stages 0 and 1 with microbatches, the gradient of the scanned {} is summed after "
        "the last backward pass, so compute waits for it."
    ),
    "unpipelined": (
        "The loss has more than one loop over layers. The largest is pipelined, and every stage "
        "holds all the weights of the others."
    ),
    "unstreamed": (
        "The optimizer reads all of its state in one operation, so that comes from host memory all "
        "at once, and offloading it saves little."
    ),
    "complex": "An FP8 weight meets complex numbers, so those matmuls do not run in FP8.",
}


def fallback(reason: str, path: str = "") -> Any:
    """A context, or a decorator, that marks the operations that are traced in it."""
    assert reason in _REASONS
    return jax.named_scope(f"unhidden[{reason}:{fold(path)}]")


def give_up(op: Op, reason: str, path: str) -> Op:
    """`op`, which moves the weight at `path` with no matmul to hide behind."""
    op.run = fallback(reason, path)(op.run)
    return op


def read_fallbacks(lowered: jax.stages.Lowered) -> list[str]:
    """A sentence for each reason that occurs."""
    paths = collections.defaultdict(set)
    for reason, path in re.findall(r"unhidden\[(\w+):([^\]]*)", lowered.as_text(debug_info=True)):
        paths[reason].add(path or "the weight")
    return [text.format(some_of(sorted(paths[x]))) for x, text in _REASONS.items() if x in paths]
