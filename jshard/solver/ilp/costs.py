"""The time in a step of each operation, each change of layout and each weight's update."""

import enum
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jshard.hardware.costs import kernel_seconds
from jshard.passes.weights import Weight
from jshard.sharding.plan import Plan
from jshard.solver.graph.fusion import size_of
from jshard.solver.graph.nodes import Node, Tensor
from jshard.solver.graph.usage import Usage
from jshard.solver.ilp.layouts import Cluster, Layout, Move
from jshard.solver.ilp.options import Option

# A hidden collective still takes cores and memory bandwidth from the kernel that hides it.
CONTENTION = 0.02
# Of tensor parallelism's collectives, the share that the scheduler hides in replays of Llamas: with
# half-batches to interleave, and with only chunks of the sequence or the weights' gradients.
_INTERLEAVED_SHARE, _PLAIN_SHARE = 0.85, 0.55
# What quantizing adds for each number that an FP8 matmul reads, in replays. Matmuls share it.
_QUANTIZING_BYTES = 2.5
# Plans that won narrowly by an all-to-all have replayed slower, so one must win by this much more.
_ALL_TO_ALL_PENALTY = 3


class Stream(enum.IntEnum):
    """What a time can overlap with. Those that can have a backward twin, one higher."""

    SERIAL = 0  # nothing
    COVER = 1  # a matmul or attention, which collectives can hide behind
    HIDDEN = 3  # a collective that can hide in any microbatch
    HIDDEN_ONCE = 5  # one that has only the first forward pass, or the last backward one
    PENALTY = 7  # no time at all, but it counts against a choice


STREAMS = 8
HOST_COPY = "host copy"  # listed with the collectives


class Anchor(float, enum.Enum):
    """What makes the compiler change a layout at a given place, and the penalty a second."""

    NAME = 0  # a name or a constraint in the model
    WEIGHT = 0.01  # a key like "kernel:in"
    NOTHING = 30  # the partitioner picks its own place, so a plan leans on this only if it must


class Charge(NamedTuple):
    seconds: float
    stream: int = Stream.SERIAL
    move: Move | None = None  # None for compute
    calls: float = 0

    def times(self, count: float) -> "Charge":
        return Charge(self.seconds * count, self.stream, self.move, self.calls * count)

    @property
    def is_compute(self) -> bool:
        return self.move is None and self.stream != Stream.PENALTY


class ReshardPoint(NamedTuple):
    """Where in the computation an array changes its layout."""

    is_stored: bool  # in memory, rather than inside a fused kernel
    is_backward: bool
    anchor: Anchor
    is_weight: bool  # or a weight's gradient


def by_stream(charges: Iterable[Charge]) -> np.ndarray:
    totals = np.zeros(STREAMS)
    for charge in charges:
        totals[charge.stream] += charge.seconds
    return totals


def overlap_terms(microbatches: int) -> tuple[np.ndarray, np.ndarray]:
    """A step takes `base @ t + sum(max(0, *(rows @ t)) for rows in excess)`, for times `t`.

    A pass hides as much as it has compute, and what is sent once a step gets one microbatch's rest.
    Collectives follow one another on one stream, whichever links they use.
    """
    base, excess = np.ones(STREAMS), np.zeros((2, 2, STREAMS))
    base[Stream.HIDDEN : Stream.PENALTY] = CONTENTION
    for phase in range(2):
        for row, share in zip(excess[phase], (1, 1 / microbatches), strict=True):
            row[Stream.COVER + phase], row[Stream.HIDDEN + phase] = -share, share
            row[Stream.HIDDEN_ONCE + phase] = 1
    return base, excess


def step_seconds(times: np.ndarray, microbatches: int, *, with_penalty: bool = False) -> float:
    base, excess = overlap_terms(microbatches)
    base[Stream.PENALTY] = with_penalty
    return float(base @ times + np.maximum(0, (excess @ times).max(axis=1)).sum())


class Prices:
    def __init__(self, plan: Plan, cluster: Cluster, is_interleaved: bool) -> None:
        self._plan, self._cluster, self._hardware = plan, cluster, cluster.hardware
        self._hidden_share = (_INTERLEAVED_SHARE if is_interleaved else _PLAIN_SHARE) * plan.overlap
        masters = sum(plan.placements[i].stored_bytes(plan.axes) for i in plan.trained)
        self.state_ratio = plan.bytes_per_device["optimizer_state"] / max(1, masters)

    def _touch(self, count: float) -> Charge:
        return Charge(kernel_seconds(self._hardware, count))

    def operation(
        self, node: Node, traffic: int, is_backward: bool, is_fp8: bool, option: Option
    ) -> Iterator[Charge]:
        """The slower of its arithmetic and its memory traffic."""
        hardware, kind = self._hardware, node.factors.kind
        runs = node.span.repeat * self._plan.microbatches
        arrays = [*node.inputs, *node.outputs]
        sizes = [
            size_of(x) / self._cluster.size(layout.split)
            for x, layout in zip(arrays, (*option.operands, *option.results), strict=True)
        ]
        if node.joins_gradients:
            return
        if kind in ("fused", "reduce"):
            flops: float = max(math.prod(x.shape) for x in arrays)
            yield Charge(kernel_seconds(hardware, traffic, kind, flops) / option.shards * runs)
        elif kind == "boundary":
            yield self._touch(2 * min(sizes) * runs * _is_copied(node))
        elif kind == "lookup":
            yield self._touch(2 * sizes[-1] * runs)
        elif kind == "update":
            written = sizes[2 if node.name.startswith("scatter") else 1]
            yield self._touch((3 * written + sizes[-1] * (not node.inputs[0].producer)) * runs)
        elif kind != "view":
            width = 1 if is_fp8 else max((x.itemsize for x in node.inputs[:2]), default=2)
            flops = node.factors.flops / option.shards
            kind = "attention" if kind == "attention" else "matmul"
            seconds = kernel_seconds(hardware, sum(sizes), kind, flops, 8 * width)
            yield Charge(seconds * runs, Stream.COVER + is_backward)
            if is_fp8:
                # What is gathered for it is quantized first, by parts.
                elements = sum(math.prod(x.shape) for x in node.inputs if x.weight is None)
                yield self._touch(_QUANTIZING_BYTES * elements / option.shards * runs)

    def reshard(
        self, x: Tensor, point: ReshardPoint, source: Layout, target: Layout
    ) -> Iterator[Charge]:
        runs = x.span.repeat * self._plan.microbatches
        moves = list(self._cluster.moves(x.shape, x.itemsize, source, target))
        if moves and not point.is_stored:  # A collective ends the kernel that was computing it.
            yield self._touch(2 * size_of(x) / self._cluster.size(source.split) * runs)
        for move in moves:
            seconds = self._cluster.time(move).seconds * runs
            share = 0 if move.kind == "all-to-all" or point.is_weight else self._hidden_share
            is_sum = move.kind == "reduce-scatter" and not point.is_weight
            if (
                move.kind != "all-reduce"
                and not is_sum
                and not set(move.axes) <= set(self._cluster.batch)
            ):
                anchor = Anchor.NOTHING if point.is_weight else point.anchor
                yield Charge(seconds * anchor.value, Stream.PENALTY)
            if move.kind == "all-to-all":
                yield Charge(seconds * _ALL_TO_ALL_PENALTY, Stream.PENALTY)
            yield Charge(seconds * (1 - share), Stream.SERIAL, move, runs)
            yield Charge(seconds * share, Stream.HIDDEN + point.is_backward, move)
            # The matmuls beside a hidden collective take the sequence in the order that it travels.
            sequence = {name for end in (source, target) for dim in end.dims[1:2] for name in dim}
            is_reordered = share and len(x.shape) > 2 and sequence.issuperset(move.axes)
            yield self._touch(2 * move.bytes * runs * (move.is_strided and not is_reordered))

    def weight_costs(
        self, i: int, weight: Weight, usage: Usage, cover: np.ndarray, option: Option
    ) -> Iterator[Charge]:
        """ZeRO's gathers and sums, the casts, and the optimizer's update.

        ZeRO hides a collective behind the matmuls next to it, so a weight gets only its own share
        of each pass's `cover`, however idle the links are elsewhere.
        """
        plan, cluster, p = self._plan, self._cluster, self._plan.placements[i]
        assert option.stored
        used, stored = (cluster.elements(p.shape, x) for x in (option.results[0], option.stored))
        spread = tuple(name for name in option.stored.split if name in cluster.batch)
        many = plan.microbatches
        room = list(cover * usage.share / many)  # in one microbatch

        def send(move: Move, times: int, is_backward: bool, is_exposed: bool) -> Iterator[Charge]:
            # Small arrays all travel together, at the start or the end of the step.
            iterations = 1 if weight.is_small else usage.iterations
            move, count = move._replace(bytes=move.bytes / iterations), times * iterations
            time = cluster.time(move)
            seconds = (time.transfer if weight.is_small else time.seconds) * count
            stream = Stream.HIDDEN if times == many else Stream.HIDDEN_ONCE
            is_exposed |= weight.is_small or not plan.overlap
            hidden = 0 if is_exposed else min(seconds, room[is_backward] * times)
            room[is_backward] -= hidden / times
            yield Charge(seconds - hidden, Stream.SERIAL, move, count)
            yield Charge(hidden, stream + is_backward, move)

        is_freed = (plan.zero == 3 if spread else weight.is_freed) and not weight.is_small
        for n, residency in enumerate(usage.residencies if is_freed else usage.residencies[:1]):
            times = many if is_freed else 1
            if weight.dtype != p.dtype or usage.iterations > 1:
                yield self._touch(stored * (p.dtype.itemsize + weight.dtype.itemsize) * times)
            if spread:
                gather = Move("all-gather", spread, used * weight.dtype.itemsize)
                yield from send(gather, times, not residency.is_forward, usage.leads and n == 0)
        if not p.trainable:
            return

        is_late = plan.zero < 2 or weight.is_small
        times, itemsize = 1 if is_late else many, weight.reduce_dtype.itemsize
        is_exposed = usage.trails or (is_late and many > 1 and usage.iterations > 1)
        if spread:
            yield from send(
                Move("reduce-scatter", spread, used * itemsize), times, True, is_exposed
            )
        if rest := tuple(name for name in cluster.batch if name not in spread):
            yield from send(Move("all-reduce", rest, stored * itemsize), times, True, is_exposed)
        if repeating := tuple(x for x in plan.axes.tensor if x not in option.stored.split):
            move = Move("all-reduce", repeating, stored * itemsize)
            time = cluster.time(move)  # XLA merges these, so their latency is shared.
            yield Charge(time.transfer, Stream.SERIAL, move, 1)
        if many > 1:
            yield self._touch((used if is_late else stored) * (8 + itemsize) * many)
        yield self._touch(stored * 2 * (p.dtype.itemsize * (1 + self.state_ratio) + itemsize))


def _is_copied(node: Node) -> bool:
    """A scan copies what it saves into a stack, and out again for a kernel that cannot slice."""
    if node.name == "stack":
        return not node.sums_batch and node.inputs[0].weight is None
    if node.name != "unstack" or node.inputs[0].weight is not None:
        return False
    return any(r.factors.kind in ("matmul", "attention") for r, _ in node.outputs[0].readers)
