"""Split the sequence of a model that says nothing of it, such as one with its own attention."""

import functools

import jax

from jshard.ir.batch_dims import constrained_over
from jshard.ir.program import Program, Value, single
from jshard.nn.activations import sequence_sharding
from jshard.passes.signature import Signature


def split_sequences(program: Program, signature: Signature) -> Program:
    """The second dimension of the batch's arrays is taken for it, and XLA carries that on."""
    axes = signature.plan.axes
    if not axes.sequence or any(constrained_over(program, axes.sequence)):
        return program
    program, first = program.copy(), len(signature.weights)
    for position in range(first, first + signature.batch_arrays):
        array = program.inputs[position]
        if len(array.shape) < 2 or array.shape[1] < axes.sequence_shards:
            continue
        sharding = sequence_sharding(axes, len(array.shape))
        constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=sharding)
        given = program.inputs[position] = Value(array.shape, array.dtype)
        program.ops.insert(0, single("sharding_constraint", [given], array, constrain))
        program.ops[0].params = {"sharding": sharding}
    return program
