"""Keep a backward loop over offloaded arrays from the index that XLA misreads on a GPU.

The loop takes each index from an array instead. XLA cannot tell ahead of time where that points, so
the GPU reads the index itself.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jshard.hardware import runtime
from jshard.ir.program import Loop, Op, Program, Value, single
from jshard.ir.tracing import inner_programs
from jshard.passes.signature import Signature
from jshard.sharding.axes import Axes
from jshard.utils.errors import ShardingError


def guard_host_slices(program: Program, signature: Signature) -> Program:
    if not _is_affected(signature.plan.axes):
        return program
    program = program.copy()
    _guard(program)
    return program


def refuse_unguarded_gradients(program: Program, axes: Axes, arguments: list[Any]) -> list[Any]:
    """For an offloading program that its caller may differentiate, after all passes have run."""
    has_scan = any(isinstance(op.run, Loop) for op in program.ops)
    if not (has_scan and _is_affected(axes)):
        return arguments
    identity = jax.custom_jvp(lambda x: x)

    @identity.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise _refusal("under jshard.apply, and not in make_train_step")

    return identity(arguments)


def _is_affected(axes: Axes) -> bool:
    return runtime.MISPLACES_HOST_SLICES and getattr(axes.device, "platform", None) == "gpu"


def _refusal(where: str) -> ShardingError:
    return ShardingError(
        f"With jax {jax.__version__}, a GPU would give wrong gradients for a scan that offloads "
        f"activations {where}. Install jax 0.11.1 or later, unroll the layers, or do not offload."
    )


def _guard(program: Program) -> None:
    added = {}
    for position, op in enumerate(program.ops):
        if not isinstance(loop := op.run, Loop):
            if any(map(_counts_down_through_host, _loops_inside(op))):
                raise _refusal(f"inside a {op.name}")
            continue
        _guard(loop.body)
        if not _counts_down_through_host(loop):
            continue
        if any(x.is_on_host for x in loop.body.outputs[loop.carry_count :]):
            raise _refusal("and has reverse=True")
        indices = Value((loop.length,), jnp.int32)
        added[position] = [single("iota", [], indices, functools.partial(_hidden_range, loop))]
        _read_by_index(op, loop, indices)
    program.insert(added)


def _counts_down_through_host(loop: Loop) -> bool:
    slices = *loop.body.inputs[loop.first_stack :], *loop.body.outputs[loop.carry_count :]
    return loop.reverse and any(x.is_on_host for x in slices)


def _loops_inside(op: Op) -> Iterator[Loop]:
    for inner in (x for body in inner_programs(op) for x in body.walk()):
        if isinstance(inner.run, Loop):
            yield inner.run
        else:
            yield from _loops_inside(inner)


def _hidden_range(loop: Loop) -> jax.Array:
    return jax.lax.optimization_barrier(jnp.arange(loop.length, dtype=jnp.int32))


def _read_by_index(op: Op, loop: Loop, indices: Value) -> None:
    """Make the stacks that are in host memory constants of the loop, which its body slices."""
    body, index = loop.body, Value((), jnp.int32)
    for slot in range(loop.first_stack, len(body.inputs)):
        if body.inputs[slot].is_on_host:
            layer = body.inputs.pop(slot)
            stack = dataclasses.replace(layer, shape=(loop.length, *layer.shape))
            body.inputs.insert(0, stack)
            op.inputs.insert(0, op.inputs.pop(slot))
            loop.constant_count += 1
            body.ops.insert(0, single("read", [stack, index], layer, _read))
    body.inputs.append(index)
    op.inputs.append(indices)


def _read(stack: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
