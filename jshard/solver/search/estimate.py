"""Estimate any layout's time and memory from what one example costs.

The integer program chooses only what tensor parallelism does. Its cost of one example is scaled
here, and the other axes' traffic, the bubble and the host copies are added by formula.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from jshard.hardware.costs import HOST_SYNC_SECONDS, host_copy_seconds, kernel_seconds
from jshard.hardware.gpu import Hardware
from jshard.nn.mixture.layout import travels_in_chunks
from jshard.nn.self_attention.long import ROUND_ROWS
from jshard.passes.weights import weights_of
from jshard.sharding.context_method import choose_split, split_seconds
from jshard.sharding.plan import Plan
from jshard.sharding.plan.stages import on_one_stage
from jshard.sharding.specs import shard_size
from jshard.solver.ilp.costs import HOST_COPY, Charge, Stream, by_stream, step_seconds
from jshard.solver.ilp.layouts import Cluster, Move
from jshard.solver.ilp.options import UNDECIDED
from jshard.solver.ilp.report import Item, prediction_of
from jshard.solver.search.example_cost import ExampleCost, remat_of
from jshard.solver.search.request import Priced, Request
from jshard.step.batch import check_batch
from jshard.step.replicas import repeating_axes
from jshard.utils.patterns import fold

# The shares that replays hide: of attention's exchanges, and of the optimizer's copies to the host
# behind those from it.
_CONTEXT_SHARE, _HOST_SHARE = 0.65, 0.65
# And of the experts' all-to-alls: whole, in chunks, and in chunks of two half-batches.
_EXPERT_SHARES = 0.4, 0.65, 0.95
# The host asks whether each of a tick's five phases is due, and again after the usual two.
_TESTS_A_TICK = 7
_SEND_ROOM = 0.1  # the longest stretch between a layer's collectives, as a share of its two passes
_AWAITED_SCALES = 4  # in a layer's two passes, in replays of Llamas


def needs_estimate(plan: Plan) -> bool:
    """Whether it has something that the integer program cannot price."""
    return bool(plan.axes.stages or plan.axes.sequence or plan.axes.experts or plan.offload)


def price(request: Request, deadline: Callable[[], float]) -> Priced:
    plan = request.plan()
    if not needs_estimate(plan):
        return request.answer(deadline)
    check_batch(request.batch, plan.axes, plan.microbatches)
    cost = ExampleCost(request, plan, deadline)
    plan = request.plan(cost.table, quietly=True)
    return estimate(request, plan, cost, WeightCost(plan, request.hardware))


@dataclasses.dataclass(frozen=True)
class Estimate(Priced):
    cost: ExampleCost
    items: list[Item]
    host_bytes: int

    @property
    def gap(self) -> float | None:
        return self.cost.gap

    def plan(self, notes: tuple[str, ...] = ()) -> Plan:
        request = self.request.changed(zero=self.outline.zero)
        given = request.plan()
        is_open = [p.source == UNDECIDED for p in given.placements]
        plan = request.plan(self.cost.table if any(is_open) else {})
        placements = (
            dataclasses.replace(p, source="solver") if flag else p
            for p, flag in zip(plan.placements, is_open, strict=True)
        )
        if plan.axes.sequence and not self.cost.heads:
            notes += (
                "The model has attention of its own, whose traffic is not in the prediction.",
            )
        prediction = prediction_of(
            self.items,
            request.hardware,
            self.seconds,
            peak_bytes=self.peak,
            memory=tuple(self.memory.items()),
            memory_limit=request.memory,
            gap=self.gap,
            without_rule=self.cost.without_rule,
        )
        return dataclasses.replace(
            plan, placements=tuple(placements), notes=(*plan.notes, *notes), prediction=prediction
        )


class WeightCost:
    """What the weights cost on one mesh. Each is a pair: outside the layers, and in them all."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        self.cluster = Cluster(plan.axes, hardware)
        self.gathers, self.sums = ([collections.Counter[Move]() for _ in "ab"] for _ in "ab")
        self.repeated = collections.Counter[Move]()  # what keeps replicas equal
        # Elements on one device: of the trained weights as used and as stored, and of all as used.
        self.used, self.stored, self.read = [0, 0], [0, 0], [0, 0]
        own = [p for p in plan.placements if not p.tied_to]
        layers = (on_one_stage(p, plan.axes, one_layer=p.stacked) for p in own)
        weights = weights_of(dataclasses.replace(plan, placements=tuple(layers)))
        for p, weight in zip(own, weights, strict=True):
            is_layer, count = p.stacked or fold(p.path) != p.path, p.shape[0] if p.stacked else 1
            used, stored = (
                shard_size(weight.shape, x, plan.axes) for x in (weight.used, weight.stored)
            )
            self.read[is_layer] += count * used
            self.used[is_layer] += count * used * p.trainable
            self.stored[is_layer] += count * stored * p.trainable
            if weight.is_small:
                continue
            if p.trainable and (names := repeating_axes(plan.axes, weight.stored)):
                size = stored * weight.reduce_dtype.itemsize
                self.repeated[Move("all-reduce", names, size)] += count
            if weight.gathering.axes:
                size = used if weight.fp8 and not plan.axes.stages else weight.gathering.bytes
                self.gathers[is_layer][Move("all-gather", weight.gathering.axes, size)] += count
            for hop in filter(None, weight.hops if p.trainable else ()):
                self.sums[is_layer][Move(hop.kind, plan.axes.wide(hop.axes), hop.bytes)] += count
        self.largest = max(p.stored_bytes(plan.axes) for p in own)

    def sent(self, moves: dict[Move, int], stream: int, times: float) -> list[Charge]:
        return [
            Charge(self.cluster.time(move).seconds, stream, move, 1).times(count * times)
            for move, count in moves.items()
        ]


def estimate(request: Request, plan: Plan, cost: ExampleCost, weights: WeightCost) -> Estimate:
    step = _Step(request, plan, cost, weights)
    items = [Item(name, "", charge) for name, charges in step.charges() for charge in charges]
    seconds = step_seconds(by_stream(item.charge for item in items), plan.microbatches)
    return Estimate(request, plan, seconds, step.memory, cost, items, step.host_bytes)


def memory_of(request: Request, plan: Plan, cost: ExampleCost, weights: WeightCost) -> int:
    return sum(_Step(request, plan, cost, weights).memory.values())


class _Step:
    def __init__(
        self, request: Request, plan: Plan, cost: ExampleCost, weights: WeightCost
    ) -> None:
        self._plan, self._cost, self._weights = plan, cost, weights
        self._hardware = request.hardware
        axes, schedule, rows = plan.axes, plan.schedule, request.batch_size
        # A device's part of a microbatch, in examples, and a chunk's share of the layers.
        self._examples = rows / plan.microbatches / axes.batch_shards / axes.sequence_shards
        self._chunk = len(schedule.layers_by_chunk(cost.layers)[0]) / cost.layers
        self._saved = cost.saved * self._examples
        self._itemsize = getattr(plan.compute_dtype, "itemsize", 4)

    @functools.cached_property
    def _state_bytes(self) -> int:
        return dataclasses.replace(self._plan, offload=()).bytes_per_device["optimizer_state"]

    @property
    def host_bytes(self) -> int:
        sizes = {"optimizer": self._state_bytes, "activations": self._saved}
        return round(sum(sizes[name] for name in self._plan.offload))

    @functools.cached_property
    def memory(self) -> dict[str, int]:
        plan, cost, weights = self._plan, self._cost, self._weights
        held: dict[str, float] = {**plan.bytes_per_device}
        is_late = plan.zero < 2 and plan.microbatches > 1
        if not plan.axes.stages:  # A microbatch's gradients, beside their float32 sums.
            own = (weights.used if is_late or not plan.zero else weights.stored)[1] * self._itemsize
            is_summed = plan.microbatches > 1
            held["gradients"] = held["gradients"] * is_summed + own * (
                not (is_summed and cost.is_unrolled)
            )
        if plan.zero == 3:
            held["compute_weights"] += (
                weights.read[0] / 2 + weights.read[1] / cost.layers
            ) * self._itemsize
        kept = self._chunk * plan.schedule.buffers if plan.axes.stages else 1
        kept = 2 / cost.layers if "activations" in plan.offload else kept
        working = (cost.growing - cost.saved).clip(0) * self._examples + cost.fixed
        held["activations"] = self._saved * kept + working.max()
        if "optimizer" in plan.offload:  # The update holds three arrays, and no activation.
            held["optimizer_state"] = max(0, 3 * weights.largest - held["activations"])
        return {kind: math.ceil(size) for kind, size in held.items()}

    def charges(self) -> Iterator[tuple[str, list[Charge]]]:
        plan, cost, weights, schedule = self._plan, self._cost, self._weights, self._plan.schedule
        # How many times a device runs all the layers, idle ticks included, and what is outside.
        runs = len(schedule.busy_ticks(backward=False)) * self._chunk, schedule.rounds
        work = [*map(self._scaled, cost.in_layers), *self._attention(), *self._experts()]
        work += self._scales()
        real = plan.microbatches / schedule.stages
        yield "the layers", [x.times(real) for x in work]
        yield "the pipeline's bubble", [x.times(runs[0] - real) for x in work if plan.axes.stages]
        yield "outside the layers", [self._scaled(x).times(runs[1]) for x in cost.outside]
        yield "the pipeline's sends", [*self._sends()]
        yield "ZeRO", [*self._zero(1, runs[0]), *self._zero(0, runs[1])]
        yield "equal replicas", weights.sent(weights.repeated, Stream.SERIAL, 1 / schedule.stages)
        summed = weights.used if plan.zero < 2 else weights.stored
        touched = (summed[1] * runs[0] + summed[0] * runs[1]) * (8 + self._itemsize)
        yield "adding up gradients", [self._touch(touched * (plan.microbatches > 1))]
        yield (
            "the update",
            [self._touch(2 * self._state_bytes + 16 * sum(weights.stored) / schedule.stages)],
        )
        # Each pass copies a layer's weights out of their stack, and a pipeline what it saves too.
        has_stages = bool(plan.axes.stages)
        is_held = plan.zero < 3 or not plan.axes.storage
        is_quantized = has_stages and is_held and any(p.fp8 for p in plan.placements)
        copied = (
            4
            * (1 if is_quantized else self._itemsize)
            * weights.read[1]
            * (has_stages or not cost.is_unrolled)
        )
        saved = 4 * self._saved * (has_stages and cost.is_unrolled)
        yield "copies", [self._touch((copied + saved) * runs[0])]
        yield "offloading", [*self._offloading()]

    def _scaled(self, charge: Charge) -> Charge:
        move = charge.move and charge.move._replace(bytes=charge.move.bytes * self._examples / 2)
        return Charge(charge.seconds * self._examples, charge.stream, move, 2 * charge.calls)

    def _touch(self, size: float) -> Charge:
        return Charge(kernel_seconds(self._hardware, size))

    def _zero(self, is_layer: int, runs: float) -> Iterator[Charge]:
        plan, weights = self._plan, self._weights
        gathers, sums = weights.gathers[is_layer], weights.sums[is_layer]
        once = self._chunk * plan.virtual_stages if is_layer else 1
        can_hide = plan.overlap and is_layer
        each, first = (Stream.HIDDEN, Stream.HIDDEN_ONCE) if can_hide else (None, None)
        first = None if plan.axes.stages else first

        def stream(kind: Stream | None, is_backward: bool) -> int:
            return Stream.SERIAL if kind is None else kind + is_backward

        if plan.zero == 3:
            yield from weights.sent(gathers, stream(each, False), runs)
            yield from weights.sent(gathers, stream(each, True), runs * is_layer)
        else:
            yield from weights.sent(gathers, stream(first, False), once)
        if plan.zero >= 2 or plan.microbatches == 1:
            yield from weights.sent(sums, stream(each, True), runs)
        else:
            yield from weights.sent(
                sums, stream(first if self._cost.is_unrolled else None, True), once
            )
        is_own = (
            is_layer and plan.virtual_stages == 1 and self._cost.layers % plan.schedule.stages == 0
        )
        if plan.axes.stages and not (is_own and not self._cost.is_unrolled):
            size = weights.stored[is_layer] * once * self._itemsize
            move = Move("all-to-all" if is_layer else "all-gather", plan.axes.stages, size)
            yield from weights.sent({move: 2}, Stream.SERIAL, 1)

    def _partly_hidden(
        self, move: Move, seconds: float, calls: int, share: float
    ) -> Iterator[Charge]:
        share *= self._plan.overlap
        yield Charge(seconds * (1 - share), Stream.SERIAL, move, calls)
        yield Charge(seconds * share / 3, Stream.HIDDEN, move)
        yield Charge(seconds * share * 2 / 3, Stream.HIDDEN + 1, move)

    def _sends(self) -> Iterator[Charge]:
        """Arrays travel between chunks, and to or from the ends, each way."""
        plan, axes, schedule = self._plan, self._plan.axes, self._plan.schedule
        if not axes.stages:
            return
        size = self._cost.stream_bytes * self._examples / axes.size(axes.tensor)
        move = Move("collective-permute", axes.stages, size)
        seconds = self._weights.cluster.time(move).seconds
        # Tensor parallelism's collectives wait behind a whole one, on the one stream.
        calls, share = 4 * schedule.ticks, 0.0 if axes.tensor else 1.0
        if axes.tensor and plan.virtual_stages > 1 and plan.overlap:
            # Those beside a chunk go in parts, which hide if they fit between those collectives.
            in_parts = 2 * len(schedule.busy_ticks(backward=False))
            calls = in_parts + 2 * (schedule.crossing + (schedule.rounds + 1) * schedule.stages)
            computing = sum(self._scaled(x).seconds for x in self._cost.in_layers if not x.move)
            share = in_parts / calls * (seconds < _SEND_ROOM * computing * self._chunk)
        yield from self._partly_hidden(move, seconds * calls, calls, share)
        yield Charge(_TESTS_A_TICK * schedule.ticks * HOST_SYNC_SECONDS)

    def _scales(self) -> list[Charge]:
        """The all-reduces of FP8's magnitudes that a pipeline's layers wait for."""
        axes = self._plan.axes
        if not (axes.stages and axes.tensor and any(p.fp8 for p in self._plan.placements)):
            return []
        move = Move("all-reduce", axes.wide(dict.fromkeys([*axes.gradient, *axes.tensor])), 4)
        return self._weights.sent({move: _AWAITED_SCALES}, Stream.SERIAL, self._cost.layers)

    def _attention(self) -> Iterator[Charge]:
        axes, cost = self._plan.axes, self._cost
        if axes.sequence and (heads := cost.heads):
            tensor = axes.size(axes.tensor)
            shards, tokens = (
                1 if heads.queries % tensor else tensor,
                round(cost.seq * self._examples),
            )
            split = choose_split(axes, self._plan.context_method, heads, shards)
            seconds = (
                split_seconds(axes, split, heads, shards, tokens, self._hardware)
                * cost.attention_layers
            )
            kind = "all-to-all" if split.head_groups > 1 else "all-gather"
            move = Move(kind, axes.sequence, 2 * tokens * heads.queries * heads.dim / shards)
            # Only another round of heads can hide them.
            has_rounds = tokens * heads.queries / shards >= 2 * ROUND_ROWS
            calls = round(6 * cost.attention_layers)
            yield from self._partly_hidden(move, seconds, calls, _CONTEXT_SHARE * has_rounds)

    def _experts(self) -> Iterator[Charge]:
        axes, cost = self._plan.axes, self._cost
        if axes.experts and cost.expert_shape:
            tensor = axes.size(axes.tensor)
            move = Move("all-to-all", axes.experts, cost.expert_bytes * self._examples / tensor)
            calls = cost.layers * (4 + (remat_of(self._plan) != "none"))
            is_halved = self._examples * axes.sequence_shards % 2 == 0
            is_chunked = travels_in_chunks(cost.expert_shape[2] // tensor)
            share = _EXPERT_SHARES[is_chunked * (1 + is_halved)]
            seconds = self._weights.cluster.time(move).seconds * calls
            yield from self._partly_hidden(move, seconds, calls, share)

    def _offloading(self) -> Iterator[Charge]:
        def copy(size: float, stream: int, times: float) -> Charge:
            move = Move(HOST_COPY, (), size)
            return Charge(host_copy_seconds(self._hardware, size), stream, move, 1).times(times)

        if "optimizer" in self._plan.offload:
            yield copy(self._state_bytes, Stream.SERIAL, 2 - _HOST_SHARE)
        if "activations" in self._plan.offload:
            for stream in (Stream.HIDDEN, Stream.HIDDEN + 1):
                yield copy(self._saved, stream, self._plan.microbatches)
