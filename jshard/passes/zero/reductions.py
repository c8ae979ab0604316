"""Add each gradient up across devices when the ZeRO stage says."""

import collections
import dataclasses
from collections.abc import Collection, Mapping

import jax

from jshard.ir.batch_dims import BatchDims
from jshard.ir.program import Loop, Op, Program, Value, single
from jshard.passes.fallbacks import give_up
from jshard.passes.weights import Weight
from jshard.passes.zero.partial_sums import SumSplitter


def place_reductions(
    program: Program,
    gradients: Mapping[int, Weight],
    batch_dims: BatchDims,
    deferred: Collection[int],
) -> set[int]:
    """Rewrite `program` so that the outputs in `gradients` come out in their stored layouts.

    Those in `deferred` come out as partial sums instead, where they can. Returns which ones do.
    """
    joins = _joins_of_runs(program, gradients)
    if not joins:
        return _place(program, gradients, batch_dims, deferred)
    # For now, each run of layers' gradient is an output of its own.
    count, late = len(program.outputs), set(deferred)
    each = {index: weight for index, weight in gradients.items() if index not in joins}
    runs: dict[int, list[int]] = collections.defaultdict(list)
    for index, join in joins.items():
        program.ops.remove(join)
        for x in join.inputs:
            runs[index].append(position := len(program.outputs))
            each[position] = dataclasses.replace(gradients[index], shape=x.shape)
            if index in deferred:
                late.add(position)
            program.outputs.append(x)
    partial = _place(program, each, batch_dims, late)
    for index, positions in runs.items():
        if is_partial := partial.issuperset(positions):
            partial.add(index)
        parts = [program.outputs[i] for i in positions]
        for i, x in zip(positions, parts, strict=True):
            if i in partial and not is_partial:
                program.ops.append(single("sum", [x], x, each[i].reduce))
        run = jax.vmap(joins[index].run) if is_partial else joins[index].run
        program.ops.append(Op("concatenate", parts, [program.outputs[index]], run))
    del program.outputs[count:]
    return {index for index in partial if index < count}


def _joins_of_runs(program: Program, gradients: Mapping[int, Weight]) -> dict[int, Op]:
    """For each gradient that several scans make a run of layers of, what joins the runs."""
    producers = {x: op for op in program.ops for x in op.outputs}
    uses = collections.Counter([*program.outputs, *(x for op in program.ops for x in op.inputs)])
    joins: dict[int, Op] = {}
    for index, weight in gradients.items():
        op = producers.get(program.outputs[index])
        is_join = op and op.name == "concatenate" and not op.params["dimension"] and weight.layer
        if op and is_join and uses[op.outputs[0]] == 1:
            makers = (producers.get(x) for x in op.inputs)
            joins |= {index: op} if all(x and isinstance(x.run, Loop) for x in makers) else {}
    return joins


def _place(
    program: Program,
    gradients: Mapping[int, Weight],
    batch_dims: BatchDims,
    deferred: Collection[int],
) -> set[int]:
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
