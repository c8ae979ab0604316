"""Run one stage's program on all the stages of a pipeline, as a map over a dimension of them.

A `shard_map` over the stage axis alone would be plainer, but in one XLA's partitioner stops the
process at a lookup in a split table (jax 0.10.2 and 0.12.1).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.ir.program import Op, Program
from jshard.ir.substitution import Substitution
from jshard.ir.tracing import body_of_shard_map
from jshard.utils.partition_specs import dims_of, without


def for_each_stage(function: Callable[..., Any], axes: tuple[str, ...], in_axes: Any = 0) -> Any:
    return jax.vmap(function, in_axes, spmd_axis_name=axes)


def update_in_place(
    stack: jax.Array,
    x: jax.Array,
    index: Sequence[Any],
    mesh: Any,
    axes: tuple[str, ...],
    add: bool,
) -> jax.Array:
    """`stack.at[*index].set(x)` or `.add(x)`. Mapped, JAX's own takes XLA three passes."""

    def update(stack: jax.Array, x: jax.Array, index: Sequence[Any]) -> jax.Array:
        starts = [jnp.asarray(i, jnp.uint32) for i in (*index, *[0] * (stack.ndim - len(index)))]
        # XLA adds in one pass only if it can see that both slices start at one place. Without the
        # stack, it would try to work them out from a loop's counter, and fail at the barrier.
        if add:
            stack, starts[: len(index)] = jax.lax.optimization_barrier(
                (stack, starts[: len(index)])
            )
        x = jnp.expand_dims(x, range(stack.ndim - x.ndim))
        x = x + jax.lax.dynamic_slice(stack, starts, x.shape) if add else x
        return jax.lax.dynamic_update_slice(stack, x, starts)

    def on_stage(stack: jax.Array, x: jax.Array, index: Sequence[Any]) -> jax.Array:
        return update(stack, x[0], [0, *(i[0] for i in index)])

    mapped = jax.custom_batching.custom_vmap(update)

    @mapped.def_vmap
    def rule(size: int, are_mapped: Any, *arrays: Any) -> Any:
        whole = jax.tree.map(functools.partial(_by_stage, size), [*arrays], are_mapped)
        own = PartitionSpec(axes)
        on_all = jax.shard_map(on_stage, mesh=mesh, in_specs=own, out_specs=own, axis_names={*axes})
        return on_all(*whole), True

    return mapped(stack, x, [*index])


def from_stage_map(function: Callable[[list[jax.Array]], list[jax.Array]]) -> Any:
    """For one stage's program to call. `function` gets every stage's arrays, and keeps shapes."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: [*arrays])

    @mapped.def_vmap
    def rule(size: int, are_mapped: list[bool], *arrays: jax.Array) -> Any:
        whole = [_by_stage(size, *pair) for pair in zip(arrays, are_mapped, strict=True)]
        return function(whole), [True] * len(whole)

    return mapped


@jax.custom_batching.custom_vmap
def largest_on_any_stage(x: jax.Array) -> jax.Array:
    """For a loop's length. With one for each stage, JAX would select among all that it carries."""
    return x


@largest_on_any_stage.def_vmap
def _largest_rule(_: int, __: list[bool], x: jax.Array) -> tuple[jax.Array, bool]:
    return largest_on_any_stage(x.max(0)), False


def _by_stage(stages: int, x: jax.Array, is_mapped: bool) -> jax.Array:
    return x if is_mapped else jnp.broadcast_to(x, (stages, *jnp.shape(x)))


def keep_shard_maps_local(program: Program, mesh: Any, axes: tuple[str, ...]) -> Program:
    """Have each device of a `shard_map` run its body as written, once the stages are mapped.

    JAX would map the body too, and then run both sides of every branch in it.
    """
    for op in program.walk():
        if op.name == "shard_map":
            op.run = _staged(op, op.run, mesh, axes)
    return program


def _staged(op: Op, run: Callable[..., Sequence[Any]], mesh: Any, axes: tuple[str, ...]) -> Any:
    """Unless its types were checked, JAX differentiated it as if each stage ran a copy of it.

    So its transpose sums over the stages, and its residuals have a part for each.
    """
    stages = math.prod(mesh.shape[name] for name in axes)
    sums = Substitution({"psum": functools.partial(_sum_of_copies, axes, stages)})
    body, specs = body_of_shard_map(op), (op.params["in_specs"], op.params["out_specs"])
    body = body if op.params["check_vma"] else sums(body)
    in_dims, out_dims = ([_dim_split_by(spec, axes) for spec in own] for own in specs)
    in_specs, out_specs = (
        [PartitionSpec(axes, *without(spec, axes)) for spec in own] for own in specs
    )

    def on_shard(arrays: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(arrays, in_dims, strict=True)
        results = body(*(x[0] if i is None else jnp.split(x[0], stages, i)[0] for x, i in pairs))
        pairs = zip(results, out_dims, strict=True)
        return [(y if i is None else jnp.concatenate([y] * stages, i))[None] for y, i in pairs]

    # The body was checked when it was traced, and its types know nothing of the stages.
    on_all = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: list(run(*arrays)))

    @mapped.def_vmap
    def rule(size: int, are_mapped: list[bool], *arrays: jax.Array) -> Any:
        whole = [_by_stage(size, *pair) for pair in zip(arrays, are_mapped, strict=True)]
        results = on_all(on_shard, in_specs=(in_specs,), out_specs=out_specs)(whole)
        return results, [True] * len(results)

    return mapped


def _sum_of_copies(axes: tuple[str, ...], stages: int, params: Any, x: jax.Array) -> jax.Array:
    others = tuple(name for name in params["axes"] if name not in axes)
    total = jax.lax.psum(x, others, axis_index_groups=params["axis_index_groups"]) if others else x
    return total if len(others) == len(params["axes"]) else total * stages


def _dim_split_by(spec: PartitionSpec, axes: tuple[str, ...]) -> int | None:
    return next((i for i, names in enumerate(dims_of(spec)) if {*names} & {*axes}), None)
