"""The rows that have a slot: batched matmuls, with the all-to-alls of other chunks behind them.

The matmuls stay outside any `shard_map`. There ZeRO can hide a gather behind them and split their
gradients' sums, FP8 can quantize them, and remat can save them.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.nn.mixture.layout import Layout, Sizes
from jshard.nn.mixture.slots import Sorted, combine, dispatch, exchange, send_weights
from jshard.sharding.remat import MATMUL_NAME

Activation = Callable[[jax.Array], jax.Array]


def gated(activation: Activation, gate: jax.Array, up: jax.Array, weights: jax.Array) -> jax.Array:
    """Weighted here, a row's result is not needed again by the backward pass."""
    hidden = activation(gate.astype(weights.dtype)) * up.astype(weights.dtype)
    return (hidden * weights[..., None]).astype(up.dtype)


def in_slots(
    layout: Layout,
    sizes: Sizes,
    activation: Activation,
    own: Sorted,
    x: jax.Array,
    weights: jax.Array,
    matrices: Sequence[jax.Array],
) -> jax.Array:
    """While a chunk is computed, the next is on its way there and the last on its way back."""
    leaving = dispatch(layout, sizes, len(x), own, x)
    row_weights = send_weights(layout, sizes, own, weights)
    arrived, done, back = exchange(layout, leaving[0]), list[jax.Array](), list[jax.Array]()
    for i, each in enumerate(row_weights):
        coming = leaving[i + 1 : i + 2]
        if sizes.chunks > 1:  # Its transpose holds the backward pass to the same pipeline.
            arrived, coming, done, back[-1:] = jax.lax.optimization_barrier(
                (arrived, coming, done, back[-1:])
            )
        back += [exchange(layout, rows) for rows in done]
        coming = [exchange(layout, rows) for rows in coming]
        done = [_compute(layout, activation, arrived, each, *matrices)]
        arrived = coming[0] if coming else arrived
    return combine(layout, sizes, len(x), own, [*back, exchange(layout, done[0])])


def _compute(
    layout: Layout,
    activation: Activation,
    rows: jax.Array,
    weights: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
) -> jax.Array:
    """`[group, row, expert, width]` both ways. Devices that split an expert share their rows."""
    unshared = () if layout.features else layout.tensor

    def whole(x: jax.Array) -> jax.Array:
        return layout.constrain(x, layout.groups, unshared, layout.expert)

    def wide(x: jax.Array) -> jax.Array:
        return layout.constrain(x, layout.expert, layout.groups, unshared, layout.features)

    def widen(matrix: jax.Array) -> jax.Array:
        product = jax.lax.dot_general(rows, matrix, (((3,), (1,)), ((2,), (0,))))
        return checkpoint_name(wide(product), MATMUL_NAME)

    with jax.named_scope("experts"):
        rows, weights = whole(rows), jnp.moveaxis(whole(weights), 2, 0)
        hidden = wide(gated(activation, widen(gate), widen(up), weights))
        result = jax.lax.dot_general(hidden, down, (((3,), (1,)), ((0,), (0,))))
        return whole(jnp.moveaxis(result, 0, 2))
