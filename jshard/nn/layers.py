"""The loop over a model's layers, unrolled or scanned, with the plan's remat policy."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jshard.sharding.microbatches import microbatch
from jshard.sharding.remat import REMAT_POLICIES, check_remat
from jshard.sharding.scope import Scope, current_scope
from jshard.utils.trees import PyTree, is_variable

Carry = TypeVar("Carry")


def run_layers(
    block: Callable[[Any, Carry], Carry],
    layers: PyTree,
    x: Carry,
    *,
    remat: str | None = None,
    independent_rows: bool = False,
    trace_once: bool = False,
) -> Carry:
    """Compute `x = block(layer, x)` for each layer in turn.

    A list of layers is unrolled. Anything else is a stack, a pytree whose leaves have a leading
    layer axis, and is scanned. Under a plan, weights are gathered ahead of their layer either way.

    `remat` (activation checkpointing) defaults to the plan's. Failing that a list saves everything,
    and a stack its matmuls' outputs, since a scan has to copy all that it saves. What `block`
    writes to a layer's NNX variables is kept.

    `independent_rows` promises that the first dimension of `x` is the batch, and that `block`
    treats each example alone. Under tensor parallelism two half-batches are then interleaved, so
    that one's collectives hide behind the other's matmuls.

    `trace_once` promises that `block` has no Python side effects. Like layers of a list then share
    one trace, as a stack's do, which shortens every start.
    """
    check_remat(remat)
    scope = current_scope()
    if independent_rows and scope and _gains_from_interleaving(scope, x):
        half_batches = [microbatch(x, i, 2) for i in range(2)]
        half_batches = run_layers(
            lambda layer, xs: [block(layer, x) for x in xs],
            layers,
            half_batches,
            remat=remat,
            trace_once=trace_once,
        )
        return jax.tree.map(
            lambda *xs: jnp.stack(xs, 1).reshape(-1, *xs[0].shape[1:]), *half_batches
        )
    is_list = isinstance(layers, list | nnx.List)
    policy = REMAT_POLICIES[remat or (scope and scope.remat) or ("none" if is_list else "matmuls")]

    def body(x: Carry, layer: PyTree) -> tuple[Carry, dict[int, jax.Array]]:
        variables = _variables(layer)
        before = [variable.get_raw_value() for variable in variables]
        x = block(layer, x)
        after = [variable.get_raw_value() for variable in variables]
        return x, {i: value for i, value in enumerate(after) if value is not before[i]}

    step = body if policy is None else jax.checkpoint(body, policy=policy, prevent_cse=is_list)
    if is_list and scope and (trace_once or scope.for_solver):
        step = jax.jit(step)
    if not is_list:
        x, written = jax.lax.scan(step, x, layers)
        _write(layers, written)
        return x
    for layer in layers:
        x, written = step(x, layer)
        _write(layer, written)
    return x


def _gains_from_interleaving(scope: Scope, x: PyTree) -> bool:
    axes = scope.axes
    divides = all(len(y) % (2 * axes.batch_shards) == 0 for y in jax.tree.leaves(x))
    return scope.overlap and bool(axes.tensor) and divides


def _variables(tree: PyTree) -> list[nnx.Variable]:
    return [node for node in jax.tree.leaves(tree, is_variable) if is_variable(node)]


def _write(tree: PyTree, values: dict[int, jax.Array]) -> None:
    variables = _variables(tree)
    for i, value in values.items():
        variables[i].set_raw_value(value)
