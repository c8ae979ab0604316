"""Megatron's operations, on whole arrays, and differentiable.

They split over the model axis of `mesh`, or else of the plan that they run under. Where there is
no such axis they are the plain operations, so that a model written with them runs on one device.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jshard.nn.embedding import embed
from jshard.nn.logits import cross_entropy
from jshard.nn.model_group import Group
from jshard.sharding.axes import Axes
from jshard.sharding.remat import MATMUL_NAME
from jshard.sharding.scope import current_scope
from jshard.utils.errors import ShardingError


def column_parallel(
    x: jax.Array,
    kernels: jax.Array | Sequence[jax.Array],
    *,
    sequence_parallel: bool = False,
    mesh: Mesh | None = None,
) -> Any:
    """`x @ kernel`, split by the kernel's second dimension, as the result's features are.

    `x` is `[batch, ..., width]`, and a kernel `[width, features]` or `[width, heads, head_dim]`.
    With `sequence_parallel`, `x` is split by sequence and is all-gathered first. A list of kernels
    gives a list of results, and shares that gather and the backward pass's one reduction.
    """
    if not isinstance(kernels, Sequence):
        return column_parallel(x, [kernels], sequence_parallel=sequence_parallel, mesh=mesh)[0]
    for kernel in kernels:
        _check(x, kernel, contracted=1)
    group, lead = _group(mesh), x.ndim - 1
    if group is None:
        return [jnp.tensordot(x, kernel, 1) for kernel in kernels]
    order = group.token_order(x.shape[:-1], sequence_parallel)
    copies = group.spread(x, sequence_parallel=sequence_parallel, as_sent=bool(order))
    results = []
    for kernel in kernels:
        y = _local_matmul(group, copies, group.parts("a kernel", kernel, 1), lead, kernel_device=1)
        y = group.constrain(order.from_travel(y), lead) if order else y
        results.append(checkpoint_name(y.reshape(*x.shape[:-1], *kernel.shape[1:]), MATMUL_NAME))
    return results


def row_parallel(
    x: jax.Array, kernel: jax.Array, *, sequence_parallel: bool = False, mesh: Mesh | None = None
) -> jax.Array:
    """`x @ kernel`, where the kernel's first dimension is split, as `x`'s features are.

    The kernel is `[features, width]` or `[heads, head_dim, width]`. The devices' products are
    all-reduced or, with `sequence_parallel`, reduce-scattered by sequence. Add a bias afterwards.
    """
    _check(x, kernel, contracted=kernel.ndim - 1)
    group, lead = _group(mesh), x.ndim - kernel.ndim + 1
    if group is None:
        return jnp.tensordot(x, kernel, kernel.ndim - 1)
    kernel, x = group.parts("a kernel", kernel, 0), group.parts("the input", x, lead)
    x = group.constrain(x, lead)
    if order := group.token_order(x.shape[:lead], sequence_parallel):
        x = group.constrain(order.to_travel(x), lead)
    partials = _local_matmul(group, x, kernel, lead, kernel_device=0)
    total = group.add_up(partials, sequence_parallel=sequence_parallel, as_sent=bool(order))
    return checkpoint_name(total, MATMUL_NAME)


def vocab_parallel_embed(
    table: jax.Array,
    tokens: jax.Array,
    *,
    sequence_parallel: bool = False,
    mesh: Mesh | None = None,
) -> jax.Array:
    """The rows of `table` at `tokens`. A token outside the table gives NaN.

    Each device looks up the rows that it holds, and these are added as `row_parallel` adds.
    """
    table, tokens, group = jnp.asarray(table), jnp.asarray(tokens), _group(mesh)
    is_unknown = ((tokens < 0) | (tokens >= len(table)))[..., None]
    if group is None:
        return jnp.where(is_unknown, jnp.nan, embed(table, tokens))
    parts = group.parts("the table", table, 0)
    places = group.constrain(
        tokens[..., None] - parts.shape[1] * jnp.arange(group.size), tokens.ndim
    )
    found = jax.vmap(embed, (0, -1), -2)(parts, places)
    is_held = ((places >= 0) & (places < parts.shape[1]))[..., None]
    partials = jnp.where(is_unknown[..., None], jnp.nan, jnp.where(is_held, found, 0))
    return group.add_up(partials, sequence_parallel=sequence_parallel)


def vocab_parallel_cross_entropy(
    logits: jax.Array,
    targets: jax.Array,
    *,
    vocabulary: int | None = None,
    mesh: Mesh | None = None,
) -> jax.Array:
    """Each position's loss, from logits split by vocabulary. Those past `vocabulary` are padding.

    Three numbers a position are all-reduced, and the logits stay where they are.
    """
    if logits.ndim < 2 or logits.shape[:-1] != targets.shape:
        raise ShardingError(
            f"Logits {logits.shape} must be [batch, ..., vocabulary] for targets {targets.shape}."
        )
    group = _group(mesh)
    loss = group.cross_entropy if group else cross_entropy
    return loss(jnp.asarray(logits), jnp.asarray(targets), vocabulary or logits.shape[-1])[0]


def _group(mesh: Mesh | None) -> Group | None:
    if mesh is not None:
        return Group.of(Axes.of(mesh))
    scope = current_scope()
    return Group.of(scope.axes) if scope else None


def _check(x: jax.Array, kernel: jax.Array, contracted: int) -> None:
    if (
        kernel.ndim < 2
        or x.ndim <= contracted
        or x.shape[-contracted:] != kernel.shape[:contracted]
    ):
        raise ShardingError(
            f"The input {x.shape} does not fit the kernel {kernel.shape}. It needs a batch "
            f"dimension, and must end in {kernel.shape[: max(1, contracted)]}."
        )


def _local_matmul(
    group: Group, x: jax.Array, kernel: jax.Array, lead: int, kernel_device: int
) -> jax.Array:
    """`[..., device, inputs]` times each device's kernel -> `[..., device, outputs]`."""
    inputs = range(lead + 1, x.ndim)
    kernel_inputs = [dim for dim in range(kernel.ndim) if dim != kernel_device][: len(inputs)]
    dtype = jnp.result_type(x, kernel)
    numbers = (list(inputs), kernel_inputs), ([lead], [kernel_device])
    y = jax.lax.dot_general(x.astype(dtype), kernel.astype(dtype), numbers)
    return group.constrain(jnp.moveaxis(y, 0, lead), lead)
