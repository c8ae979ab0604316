"""Signs that a step takes far longer than its work needs. Each check yields the places."""

import collections
import math
from collections.abc import Iterator, Mapping

from jshard.inspection.compiled.hlo import Instruction, origin
from jshard.inspection.evidence import Evidence
from jshard.sharding.plan.notes import LARGE_BYTES

# A wait is long past this share of the step, if it also takes so many seconds.
_LONG_SHARE, _LONG_SECONDS = 0.2, 1e-3
# Host synchronisations are many past this count, if they also come so often.
_MANY_SYNCS, _SECONDS_A_SYNC = 100, 2e-3
_WIDEST_HEAD = 512


def long_waits(e: Evidence) -> Iterator[str]:
    replay = e.replay
    if sum(replay.waits.values()) > max(_LONG_SHARE * replay.now, _LONG_SECONDS):
        for place, seconds in _by_place(e, replay.waits):
            yield f"{seconds * 1e3:.1f} ms ({seconds / replay.now:.0%} of the step) for {place}"


def host_synchronizations(e: Evidence) -> Iterator[str]:
    if sum(e.replay.syncs.values()) > max(_MANY_SYNCS, e.replay.now / _SECONDS_A_SYNC):
        for place, count in _by_place(e, e.replay.syncs):
            yield f"{count:,.0f} a step, for {place}"


def unfused_attention(e: Evidence) -> Iterator[str]:
    """A batch of thin matmuls that gives scores, which outgrow both operands and get a softmax."""
    instructions = (x for c in e.replay.module.computations.values() for x in c.instructions)
    softmaxes = {x.arrays[0].size for x in instructions if _is_exp(x)}
    for kernel in e.replay.kernels.values():
        if kernel.kind != "matmul" or not (x := kernel.hero) or len(x.operands) < 2:
            continue
        scores, (q, k) = x.arrays[0], (y.arrays[0] for y in x.operands[:2])
        is_batched = x.find(r'lhs_batch_dim\w*"?[=:]\s*[{\[]"?(\d)') is not None
        is_thin = kernel.flops <= 2 * _WIDEST_HEAD * scores.size
        is_large = scores.bytes >= LARGE_BYTES and scores.size > max(q.size, k.size)
        is_several = is_batched and math.prod(scores.shape[:-2]) > 1
        if is_several and is_thin and is_large and scores.size in softmaxes:
            yield e.at(x, f"scores {scores}")


def dense_ragged_dots(e: Evidence) -> Iterator[str]:
    for kernel in e.replay.kernels.values():
        x = kernel.hero
        if kernel.kind == "matmul" and x and "ragged_dot" in x.op_name.rpartition("/")[2]:
            yield e.at(x, x.arrays[0])


def unknown_times(e: Evidence) -> Iterator[str]:
    yield from (e.at(x, x.target or x.opcode) for x in e.replay.unpriced)
    yield from (f"the unread line {line}" for line in e.replay.module.unread)


def _is_exp(x: Instruction) -> bool:
    """As the program wrote it, and not as XLA expands a sigmoid."""
    return x.opcode == "exponential" and "logistic" not in x.op_name


def _by_place(e: Evidence, amounts: Mapping[Instruction, float]) -> list[tuple[str, float]]:
    """The largest first, without those that are lost in the total."""
    totals: dict[str, float] = collections.defaultdict(float)
    for x, amount in amounts.items():
        what = "a copy" if e.replay.host_copies.get(x) else x.opcode.removesuffix("-start")
        totals[f"{what} at {origin(e.replay.module, x)}"] += amount
    least = min(sum(totals.values()) / 100, max(totals.values()))
    return sorted((x for x in totals.items() if x[1] >= least), key=lambda x: -x[1])
