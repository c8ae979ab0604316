"""Add each gradient up across devices when the ZeRO stage says, behind a matmul."""

import bisect
import collections
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jshard.ir.batch_dims import BatchDims
from jshard.ir.matmuls import end_of_kernel
from jshard.ir.program import Loop, Op, Program, Value, barrier, single
from jshard.passes.fallbacks import give_up
from jshard.passes.partial_sums import SumSplitter
from jshard.passes.weights import Weight


def place_reductions(
    program: Program,
    gradients: Mapping[int, Weight],
    batch_dims: BatchDims,
    deferred: Collection[int],
    *,
    overlap: bool,
) -> set[int]:
    """Rewrite `program` so that the outputs in `gradients` come out in their stored layouts.

    Those in `deferred` come out as partial sums instead, where they can. Returns which ones do.
    """
    splitter = SumSplitter(program, batch_dims)
    producers, uses, added = splitter.producers, splitter.uses, splitter.added
    in_loops: dict[int, dict[int, int]] = collections.defaultdict(dict)
    partial: set[int] = set()
    sums = []

    for index, weight in gradients.items():
        gradient = program.outputs[index]
        position = producers.get(gradient) if uses[gradient] == 1 else None
        if position is not None and isinstance(loop := program.ops[position].run, Loop):
            slot = program.ops[position].outputs.index(gradient)
            if slot >= loop.carry_count and weight.layer:
                in_loops[position][slot] = index
                continue
        is_partial = splitter.split(gradient, weight.axes.size(weight.summed))
        if is_partial and index in deferred:
            partial.add(index)
            continue
        stored = program.outputs[index] = Value(gradient.shape)
        after = producers.get(gradient, len(program.ops) - 1) + 1
        if is_partial:
            sums.append(_Sum(after, weight, gradient, stored))
        else:
            reduce = single("sum", [gradient], stored, weight.store)
            is_sent = weight.is_worth_hiding and gradient in producers
            added[after].append(give_up(reduce, "unsplit", weight.path) if is_sent else reduce)

    for position, slots in in_loops.items():
        op = program.ops[position]
        assert isinstance(op.run, Loop)
        layers = {slot: layer for slot, i in slots.items() if (layer := gradients[i].layer)}
        late = [slot for slot, index in slots.items() if index in deferred]
        for slot in place_reductions(op.run.body, layers, batch_dims, late, overlap=overlap):
            stack = op.outputs[slot]
            swap, weight = single("swap", [stack], stack, lambda x: x.swapaxes(0, 1)), layers[slot]
            swap = give_up(swap, "late", weight.path) if weight.is_worth_hiding else swap
            added[position + 1].append(swap)
            partial.add(slots[slot])

    _hide(program, sums, batch_dims, added, overlap)
    program.insert(added)
    return partial


class _Sum(NamedTuple):
    after: int  # the position from which `partial` is ready
    weight: Weight
    partial: Value
    stored: Value


def _hide(
    program: Program,
    sums: list[_Sum],
    batch_dims: BatchDims,
    added: dict[int, list[Op]],
    overlap: bool,
) -> None:
    """Put each reduce-scatter round the next matmul: as a rule, its weight's other one.

    Left free, XLA merges reductions, or puts them off and holds the gradients whole meanwhile.
    A sum's second hop, across replicas, has until the next sum begins.
    """
    ops = program.ops
    matmuls = [
        position
        for position, op in enumerate(ops)
        if op.name == "dot_general" and op.outputs[0] in batch_dims and not op.is_unreduced
    ]
    under_way: list[tuple[int, Value]] = []
    for after, weight, partial, stored in sorted(sums, key=lambda each: each.after):
        if not matmuls or matmuls[-1] < after:
            reduce = single("sum", [partial], stored, weight.reduce)
            added[after].append(give_up(reduce, "last", weight.path))
            continue
        position = matmuls[bisect.bisect_left(matmuls, after)]
        held = [x for x in ops[position].inputs if x in batch_dims][:1]
        if not overlap:
            reduce = single("sum", [partial], stored, weight.reduce)
            added[position] += [reduce, barrier([*held, stored])]
            continue
        # Gradients that share a matmul, as those of a fused weight's parts do, may travel together.
        earlier = [x for done, x in under_way if done <= position]
        end = end_of_kernel(ops, position) + 1
        added[position] += [
            barrier([*held, partial, *earlier]),
            single("start_sum", [partial], stored, weight.scatter),
        ]
        added[end] += [
            barrier([*ops[end - 1].outputs, stored]),
            single("finish_sum", [stored], stored, weight.finish),
        ]
        under_way = [(done, x) for done, x in under_way if done > position] + [(end, stored)]
