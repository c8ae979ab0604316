"""A stack that is cut into runs of layers, as remat by layer does, stays a weight in each run."""

import functools
import itertools

import jax

from jshard.ir.program import Op, Program, single
from jshard.passes.signature import Signature

LAYER_RANGE = "layer_range"


def name_layer_ranges(program: Program, signature: Signature) -> Program:
    program = program.copy()
    stacks = {x for x, w in zip(program.inputs, signature.weights, strict=False) if w.layer}

    def ranges(op: Op) -> list[Op]:
        if op.name != "split" or op.params["axis"] or op.inputs[0] not in stacks:
            return [op]
        ends, found = itertools.accumulate(op.params["sizes"], initial=0), []
        for x, (start, stop) in zip(op.outputs, itertools.pairwise(map(int, ends)), strict=True):
            cut = functools.partial(jax.lax.slice_in_dim, start_index=start, limit_index=stop)
            found.append(single(LAYER_RANGE, op.inputs, x, cut))
            found[-1].params = {"layers": slice(start, stop)}
        return found

    program.ops = [new for op in program.ops for new in ranges(op)]
    return program
