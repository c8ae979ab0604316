"""Make a program take its weights as they are stored, and fetch each just ahead of its use."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jshard.ir.primitives import IDENTITIES
from jshard.ir.program import Loop, Op, Program, Value
from jshard.passes.layer_ranges import LAYER_RANGE
from jshard.passes.scheduling.work import Prices
from jshard.passes.views import Views, lift_views, origin
from jshard.passes.weights import Weight
from jshard.passes.zero.prefetch import Prefetcher, Source


def place_gathers(program: Program, weights: Mapping[int, Weight], overlap: Prices | None) -> None:
    """Rewrite `program` to take the inputs in `weights` as they are stored.

    A weight that `is_freed` and lies unused for long is dropped, and gathered a second time.
    `overlap` times the work that gathers hide behind, or is None if they are not to hide.
    """
    sources, preamble = {}, []
    for index, weight in weights.items():
        value = program.inputs[index]
        source = Source(weight, Value(value.shape))
        program.inputs[index] = source.master
        if weight.is_gathered and not weight.is_small:
            sources[value] = source
        else:
            preamble.append(source.fetch(value))

    for op in [x for x in program.ops if x.name == LAYER_RANGE and x.inputs[0] in sources]:
        sources[op.outputs[0]] = sources[op.inputs[0]].part(op.params["layers"])
        program.ops.remove(op)
    views = lift_views(program, sources)
    preamble += _enter_loops(program, sources, views, overlap)
    prefetcher = Prefetcher(program, sources, views)
    for position, value in prefetcher.residencies(may_free=True):
        prefetcher.gather(position, sources[value], value)
    prefetcher.finish()
    program.ops[:0] = preamble


def _enter_loops(
    program: Program, sources: dict[Value, Source], views: Views, overlap: Prices | None
) -> list[Op]:
    """Have each scan over stored stacks gather their layers itself. Returns what must run first."""
    preamble = []
    stored = {value for value, source in sources.items() if source.weight.layer}
    for op in program.ops:
        origins = [origin(x, views) for x in op.inputs]
        if isinstance(op.run, Loop) and op.run.length:
            stacks = {
                slot: value
                for slot, (value, steps) in enumerate(origins)
                if slot >= op.run.first_stack
                and value in stored
                and all(step.name in IDENTITIES for step in steps)
            }
            if stacks:
                preamble += _gather_in_loop(op, stacks, sources, overlap)
        # Once gathered, by whatever use, a stack that is not freed stays so.
        stored -= {x for x, _ in origins if x in stored and not sources[x].weight.is_freed}
    return preamble


def _gather_in_loop(
    op: Op, stacks: Mapping[int, Value], sources: dict[Value, Source], overlap: Prices | None
) -> list[Op]:
    """Rewrite the loop `op`, whose inputs at `stacks` are weights. Returns what must precede it.

    The stored stacks become constants, indexed by the iteration. A weight that is needed before
    there is enough to hide behind is gathered by the iteration before, and carried.
    """
    loop = op.run
    assert isinstance(loop, Loop)
    body = loop.body
    index, next_index, indices, next_indices, first_index = (Value() for _ in range(5))
    layers, masters = {}, {}
    for slot, stack in stacks.items():
        weight = sources[stack].weight.layer
        assert weight is not None
        layers[body.inputs[slot]] = Source(weight, Value(), index, sources[stack].layers)
        masters[body.inputs[slot]] = sources[stack].master
        if not weight.is_freed:
            body.outputs.append(body.inputs[slot])
            op.outputs.append(stack)

    prefetcher = Prefetcher(body, layers, lift_views(body, layers))
    firsts, currents, nexts = [], [], []
    residencies = prefetcher.residencies(may_free=False)
    early = prefetcher.needed_early(residencies, overlap) if overlap else ()
    for position, value in residencies:
        if value not in early:
            prefetcher.gather(position, layers[value], value)
            continue
        firsts.append(Value(value.shape))
        currents.append(value)
        nexts.append(Value(value.shape))
        sources[firsts[-1]] = dataclasses.replace(
            layers[value], master=masters[value], index=first_index
        )
        ahead = dataclasses.replace(layers[value], index=next_index)
        prefetcher.gather(len(body.ops), ahead, nexts[-1])
    prefetcher.finish()

    def rewire(old: list[Value], *added: list[Value]) -> list[Value]:
        constants, carries, slices = added
        rest = [x for slot, x in enumerate(old) if slot >= loop.first_stack and slot not in stacks]
        return [*constants, *old[: loop.first_stack], *carries, *rest, *slices]

    inner_masters = [source.master for source in layers.values()]
    op.inputs = rewire(op.inputs, list(masters.values()), firsts, [indices, next_indices])
    body.inputs = rewire(body.inputs, inner_masters, currents, [index, next_index])
    body.outputs[loop.carry_count : loop.carry_count] = nexts
    op.outputs[loop.carry_count : loop.carry_count] = [Value() for _ in nexts]
    loop.constant_count += len(layers)
    loop.carry_count += len(nexts)

    def count() -> list[jax.Array]:
        iterations = jnp.arange(loop.length, dtype=jnp.uint32)
        return [
            iterations,
            jnp.roll(iterations, 1 if loop.reverse else -1),
            iterations[-1 if loop.reverse else 0],
        ]

    return [Op("indices", [], [indices, next_indices, first_index], count)]
