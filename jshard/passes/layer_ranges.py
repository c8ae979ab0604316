"""A stack that is cut into ranges of layers, for several scans, stays a weight in each range."""

import functools
import itertools

import jax

from jshard.ir.marks import RANGES, ranges_of, role_of
from jshard.ir.program import Op, Program, single
from jshard.passes.signature import Signature

LAYER_RANGE = "layer_range"


def name_layer_ranges(program: Program, signature: Signature) -> Program:
    program = program.copy()
    stacks = {x for x, w in zip(program.inputs, signature.weights, strict=False) if w.layer}

    def ranges(op: Op) -> list[Op]:
        if role_of(op) == RANGES and op.is_backward:  # It interleaves the ranges' gradients.
            op.name, op.params = "concatenate", {"dimension": 0}
        if not (cuts := _ranges_cut_by(op)) or op.inputs[0] not in stacks:
            return [op]
        found = []
        for x, own in zip(op.outputs, cuts, strict=True):
            found.append(single(LAYER_RANGE, op.inputs, x, functools.partial(take_layers, own)))
            found[-1].params = {"layers": own}
        return found

    program.ops = [new for op in program.ops for new in ranges(op)]
    return program


def take_layers(layers: range, stack: jax.Array) -> jax.Array:
    return jax.lax.slice_in_dim(stack, layers.start, layers.stop, layers.step)


def _ranges_cut_by(op: Op) -> list[range]:
    if role_of(op) == RANGES:
        return ranges_of(op)
    if op.name != "split" or op.params["axis"]:
        return []
    ends = itertools.accumulate(map(int, op.params["sizes"]), initial=0)
    return [range(*pair) for pair in itertools.pairwise(ends)]
