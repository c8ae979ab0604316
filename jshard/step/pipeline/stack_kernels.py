"""A layer's passes over its stage's stacks, as kernels that can hide its collectives.

Weights are copied out of stacks, activations are saved into others, and gradients are added into
more. Left to XLA, that is done while nothing travels.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jshard.ir.on_stages import update_in_place
from jshard.ir.primitives import IDENTITIES
from jshard.ir.program import Op, Program, Value, single
from jshard.passes.scheduling.work import READ_WEIGHT, TOUCHED
from jshard.passes.weights import Weight
from jshard.sharding.plan import Plan
from jshard.sharding.specs import shard_size
from jshard.utils.partition_specs import axes_in, spec_of

_FLOAT32_BYTES = 4
# Tensor parallelism cuts an activation into chunks of tokens with these.
_TAKING_TOKENS = (*IDENTITIES, "stop_gradient", "reshape", "slice", "squeeze")
_NEGLIGIBLE = 16  # times smaller than the largest write


def save_activations(program: Program, first: int, plan: Plan) -> None:
    """Its results from `first` on go into stacks. It comes to take those, a buffer and a slot."""
    axes = plan.axes

    def put(_: int, stack: jax.Array, x: jax.Array, *index: jax.Array) -> jax.Array:
        return update_in_place(stack, x, index, plan.mesh, axes.stages, add=False)

    touched = [2 * x.size * x.itemsize / axes.stage_devices for x in program.outputs[first:]]
    _into_stacks(program, dict(enumerate(touched, first)), put, 2)


def constrain_saved(forward: Program, backward: Program) -> None:
    """Repeat the constraint of each activation that `backward` is given.

    Or XLA may lay its stack out to suit the reader, and move all of that for every write.
    """
    constraints: dict[Value, Op] = {}
    for op in forward.ops:
        if op.name == "sharding_constraint":
            constraints[op.outputs[0]] = op
        elif op.name in _TAKING_TOKENS and op.inputs[0] in constraints:
            constraints[op.outputs[0]] = constraints[op.inputs[0]]
    for i, x in enumerate(backward.inputs):
        if x in constraints and _has_features_of(x, constraints[x].outputs[0]):
            backward.inputs[i] = read = dataclasses.replace(x)
            backward.ops.insert(0, dataclasses.replace(constraints[x], inputs=[read], outputs=[x]))


def _has_features_of(x: Value, whole: Value) -> bool:
    return len(x.shape) == len(whole.shape) > 2 and x.shape[2:] == whole.shape[2:]


def add_gradients(
    program: Program, weights: Sequence[Weight], partial: Collection[int], plan: Plan
) -> None:
    """Its first results are added into stacks. It comes to take those, and `add`'s last three."""

    def add(k: int, stack: jax.Array, x: jax.Array, weight: Any, is_real: Any, at: Any) -> Any:
        with jax.named_scope(f"reduce[{weights[k].path}]"):
            x = weighted(x, weight, is_real, stack.dtype)
            return update_in_place(stack, x, [at], plan.mesh, plan.axes.stages, add=True)

    touched = {}
    for k, weight in enumerate(weights):
        size = shard_size(weight.shape, weight.used if k in partial else weight.stored, plan.axes)
        touched[k] = size * (2 * _FLOAT32_BYTES + weight.dtype.itemsize)
    _into_stacks(program, touched, add, 3)


def weighted(gradient: jax.Array, weight: jax.Array, is_real: jax.Array, dtype: Any) -> jax.Array:
    """What one microbatch adds to a sum. An idle stage's may be NaN, which 0 would not clear."""
    return jnp.where(is_real, gradient.astype(dtype) * weight, 0)


def in_row_order(stack: jax.Array, spec: PartitionSpec, plan: Plan) -> jax.Array:
    """Or XLA lays it out to suit a later reduce-scatter, and then adds into it in two passes."""

    def on_shard(x: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)

    return jax.shard_map(on_shard, mesh=plan.mesh, in_specs=spec, out_specs=spec)(stack)


def _into_stacks(
    program: Program, touched: Mapping[int, float], write: Callable[..., jax.Array], others: int
) -> None:
    """`touched` has each write's bytes, by its result's position, which `write` takes first."""
    shared = [Value() for _ in range(others)]
    for k, size in touched.items():
        x = program.outputs[k]
        stack, new = (Value((1, *x.shape)) for _ in range(2))
        op = single("write", [stack, x, *shared], new, functools.partial(write, k))
        op.params = {TOUCHED: size} if size > max(touched.values()) / _NEGLIGIBLE else {}
        program.ops.append(op)
        program.inputs.append(stack)
        program.outputs[k] = new
    program.inputs += shared


def read_weights(program: Program, weights: Mapping[Value, Weight]) -> None:
    """Each of these inputs comes to its matmuls by one kernel, laid out as FP8's need it."""
    origins = {x: x for x in weights}
    copies: dict[tuple[Value, tuple[int, ...]], Value] = {}
    added: dict[int, list[Op]] = collections.defaultdict(list)
    for position, op in enumerate(program.ops):
        if op.name in (*IDENTITIES, "sharding_constraint") and op.inputs[0] in origins:
            origins[op.outputs[0]] = origins[op.inputs[0]]
        for side, x in enumerate(op.inputs[:2] if op.name == "dot_general" else ()):
            if x not in origins:
                continue
            summed = op.params["dimension_numbers"][0][side]
            order = (*(i for i in range(len(x.shape)) if i not in summed), *summed)
            if (key := (origins[x], order)) not in copies:
                copies[key] = Value(x.shape)
                added[position] += _read(x, copies[key], weights[origins[x]], order)
            op.inputs[side] = copies[key]
    program.insert(added)


def _read(x: Value, copy: Value, weight: Weight, order: tuple[int, ...]) -> list[Op]:
    """It is flat in between. With any other shape, XLA would transpose it for each matmul."""
    local = weight.axes.sharding(weight.used).shard_shape(weight.shape)
    flat, spec = Value((x.size,)), spec_of([axes_in(weight.used)])

    def on_shards(function: Callable[..., jax.Array], before: Any, after: Any) -> Any:
        return jax.shard_map(function, mesh=weight.axes.mesh, in_specs=before, out_specs=after)

    def shaped(own: jax.Array) -> jax.Array:
        return own.reshape([local[i] for i in order]).transpose(np.argsort(order))

    flatten = on_shards(lambda own: own.transpose(order).ravel(), weight.used, spec)
    read = single(READ_WEIGHT, [x], flat, flatten)
    read.params = {TOUCHED: 2 * math.prod(local)}
    return [read, single("shape", [flat], copy, on_shards(shaped, spec, weight.used))]
