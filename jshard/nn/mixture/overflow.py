"""The rows that found no slot, in as many rounds as they need. Even routing needs none.

In a round each device computes one of its experts, on a block of rows from each of its peers. So
the work follows the rows that are left, however few experts they want.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.hardware.overflow import OverflowLoop
from jshard.nn.mixture.layout import ExpertLayout, Sizes
from jshard.nn.mixture.matrices import Activation, Matrices, project, weighted_hidden
from jshard.nn.mixture.slots import Sorted, rows_at
from jshard.utils.partition_specs import axes_in, dims_of, spec_of


class _Round(NamedTuple):
    choices: jax.Array  # [destination, block]: those that this device sends
    tokens: jax.Array  # theirs
    expert: jax.Array  # which of its own this device computes
    is_first: jax.Array  # of that expert's rounds


def _run_rounds(
    layout: ExpertLayout, sizes: Sizes, own: Sorted, body: Callable[[_Round, Any], Any], start: Any
) -> Any:
    """Peers know the same `most`, so they agree on every round without a word."""
    devices = layout.size(layout.expert)
    counts = -(jnp.minimum(sizes.slots - own.most, 0) // sizes.block).reshape(devices, -1)
    ends, here = jnp.cumsum(counts, axis=1), counts.shape[1]

    def step(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        i, carry = state
        # A device that has finished goes on with its last expert, at ranks that nobody has.
        experts = jnp.minimum((ends <= i).sum(1, keepdims=True), here - 1)
        done = i - jnp.take_along_axis(ends - counts, experts, 1, mode="clip")
        ranks = sizes.slots + done * sizes.block + jnp.arange(sizes.block)
        choices = own.choices_at(here * jnp.arange(devices)[:, None] + experts, ranks)
        me = jax.lax.axis_index(layout.expert) if layout.expert else 0
        this = _Round(choices, choices // own.chosen.shape[1], experts[me, 0], done[me, 0] == 0)
        return i + 1, body(this, carry)

    last = ends.max()
    with jax.named_scope(OverflowLoop(sizes.mean, sizes.slots, sizes.block, here, sizes.most).name):
        return jax.lax.while_loop(lambda s: s[0] < last, step, (jnp.zeros_like(last), start))[1]


def _compute(
    layout: ExpertLayout,
    activation: Activation,
    rows: jax.Array,
    weights: jax.Array,
    matrices: Matrices,
) -> jax.Array:
    """`[destination, block, width]`, there and back."""
    rows, weights = layout.swap(rows), layout.swap(weights)
    if names := layout.features:
        rows, weights = (jax.lax.all_gather(x, names, tiled=True) for x in (rows, weights))
    wide = [project(matrix, rows) for matrix in matrices.widening]
    result = project(matrices.down, weighted_hidden(activation, wide, weights))
    return layout.swap(jax.lax.psum_scatter(result, names, tiled=True) if names else result)


def _operands(this: _Round, x: jax.Array, weights: jax.Array, matrices: Matrices) -> Any:
    rows = rows_at(x.reshape(-1, x.shape[-1]), this.tokens)
    one = jax.tree.map(lambda m: jax.lax.dynamic_index_in_dim(m, this.expert, 0, False), matrices)
    return rows, rows_at(weights.ravel(), this.choices), one


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def add_overflow(
    layout: ExpertLayout,
    sizes: Sizes,
    activation: Activation,
    y: jax.Array,
    own: Sorted,
    x: jax.Array,
    weights: jax.Array,
    matrices: Matrices,
) -> jax.Array:
    """`y` plus their results. The backward pass runs the rounds again, and saves none of them."""

    def on_shard(y: Any, own: Sorted, x: Any, weights: Any, matrices: Matrices) -> jax.Array:
        def body(this: _Round, y: jax.Array) -> jax.Array:
            result = _compute(layout, activation, *_operands(this, x, weights, matrices))
            return y.at[this.tokens].add(result, mode="drop")

        flat = y.reshape(-1, y.shape[-1])
        return _run_rounds(layout, sizes, own.local(), body, flat).reshape(y.shape)

    run = layout.on_shards(on_shard, _specs(layout, matrices), layout.tokens)
    return run(y, own, x, weights, matrices)


def _specs(layout: ExpertLayout, matrices: Matrices) -> Any:
    return layout.tokens, layout.own, layout.tokens, layout.tokens, matrices.specs(layout)


def _backward(
    layout: ExpertLayout, sizes: Sizes, activation: Activation, saved: Any, dy: Any
) -> Any:
    def on_shard(dy: Any, own: Sorted, x: Any, weights: Any, matrices: Matrices) -> Any:
        def body(this: _Round, carry: Any) -> Any:
            dx, dweights, stacks, sums = carry
            compute = functools.partial(_compute, layout, activation)
            pull = jax.vjp(compute, *_operands(this, x, weights, matrices))[1]
            drows, deach, dmatrices = pull(rows_at(dy.reshape(dx.shape), this.tokens))
            # One expert's rounds come together, so only its own gradient needs a wide sum.
            sums = [
                jnp.where(this.is_first, 0, s) + d
                for s, d in zip(sums, jax.tree.leaves(dmatrices), strict=True)
            ]
            stacks = [
                jax.lax.dynamic_update_index_in_dim(stack, s.astype(stack.dtype), this.expert, 0)
                for stack, s in zip(stacks, sums, strict=True)
            ]
            dx = dx.at[this.tokens].add(drows, mode="drop")
            return dx, dweights.at[this.choices].add(deach, mode="drop"), stacks, sums

        def zeros(shape: Sequence[int], dtype: Any) -> jax.Array:
            return jnp.zeros_like(x, dtype, shape)  # Like `x`, it differs between devices.

        start = (
            zeros((x.size // x.shape[-1], x.shape[-1]), x.dtype),
            zeros((weights.size,), weights.dtype),
            [zeros(m.shape, m.dtype) for m in jax.tree.leaves(matrices)],
            [zeros(m.shape[1:], weights.dtype) for m in jax.tree.leaves(matrices)],
        )
        dx, dweights, stacks, _ = _run_rounds(layout, sizes, own.local(), body, start)
        return dx.reshape(x.shape), dweights.reshape(weights.shape), tuple(s[None] for s in stacks)

    def partial(spec: PartitionSpec) -> PartitionSpec:
        repeating = (name for name in layout.tensor if name not in axes_in(spec))
        return spec_of([(*layout.groups, *repeating), *dims_of(spec)])

    matrices = saved[-1]
    specs, structure = jax.tree.flatten(matrices.specs(layout))
    after = layout.tokens, layout.tokens, tuple(map(partial, specs))
    dx, dweights, partials = layout.on_shards(on_shard, _specs(layout, matrices), after)(dy, *saved)
    totals = [x.sum(0, dtype=x.dtype) for x in partials]
    return dy, None, dx, dweights, jax.tree.unflatten(structure, totals)


add_overflow.defvjp(lambda *args: (add_overflow(*args), args[4:]), _backward)
