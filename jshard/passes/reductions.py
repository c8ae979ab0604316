"""Add each gradient up across devices when the ZeRO stage says."""

import collections
from collections.abc import Collection, Mapping

from jshard.ir.batch_dims import BatchDims
from jshard.ir.program import Loop, Op, Program, Value, single
from jshard.passes.fallbacks import give_up
from jshard.passes.partial_sums import SumSplitter
from jshard.passes.weights import Weight


def place_reductions(
    program: Program,
    gradients: Mapping[int, Weight],
    batch_dims: BatchDims,
    deferred: Collection[int],
) -> set[int]:
    """Rewrite `program` so that the outputs in `gradients` come out in their stored layouts.

    Those in `deferred` come out as partial sums instead, where they can. Returns which ones do.
    """
    splitter = SumSplitter(program, batch_dims)
    producers, uses, added = splitter.producers, splitter.uses, splitter.added
    in_loops: dict[int, dict[int, int]] = collections.defaultdict(dict)
    partial: set[int] = set()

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
            added[after] += _hops(weight, gradient, stored)
        else:
            reduce = single("sum", [gradient], stored, weight.store)
            is_sent = weight.is_worth_hiding and gradient in producers
            added[after].append(give_up(reduce, "unsplit", weight.path) if is_sent else reduce)

    for position, slots in in_loops.items():
        op = program.ops[position]
        assert isinstance(op.run, Loop)
        layers = {slot: layer for slot, i in slots.items() if (layer := gradients[i].layer)}
        late = [slot for slot, index in slots.items() if index in deferred]
        for slot in place_reductions(op.run.body, layers, batch_dims, late):
            stack = op.outputs[slot]
            swap, weight = single("swap", [stack], stack, lambda x: x.swapaxes(0, 1)), layers[slot]
            swap = give_up(swap, "late", weight.path) if weight.is_worth_hiding else swap
            added[position + 1].append(swap)
            partial.add(slots[slot])

    program.insert(added)
    return partial


def _hops(weight: Weight, partial: Value, stored: Value) -> list[Op]:
    scattered = Value(partial.shape)
    first = single("start_sum", [partial], scattered, weight.scatter)
    second = single("finish_sum", [scattered], stored, weight.finish)
    first.collective, second.collective = weight.hops
    return [first, second]
