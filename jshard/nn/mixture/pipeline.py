"""The rows that have a slot: batched matmuls, with the all-to-alls of other chunks behind them.

The matmuls stay outside any `shard_map`. There ZeRO can hide a gather behind them and split their
gradients' sums, FP8 can quantize them, and remat can save them.
"""

from collections.abc import Callable, Sequence
from typing import Any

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
    """While a chunk is widened the next is on its way there, and then the last on its way back."""

    def tied(*arrays: Any) -> Any:
        # Its transpose holds the backward pass to the same pipeline.
        return jax.lax.optimization_barrier(arrays) if sizes.chunks > 1 else arrays

    gate, up, down = matrices
    leaving = dispatch(layout, sizes, len(x), own, x)
    row_weights = send_weights(layout, sizes, own, weights)
    arrived, done, back = [exchange(layout, leaving[0])], list[jax.Array](), list[jax.Array]()
    for i, each in enumerate(row_weights):
        [rows], coming, done, back[-1:] = tied(arrived, leaving[i + 1 : i + 2], done, back[-1:])
        arrived = [exchange(layout, x) for x in coming]
        wide, arrived, done = tied(_widen(layout, rows, gate, up), arrived, done)
        back += [exchange(layout, x) for x in done]
        done = [_narrow(layout, activation, wide, each, down)]
    return combine(layout, sizes, len(x), own, [*back, exchange(layout, done[0])])


def _widen(layout: Layout, rows: jax.Array, *matrices: jax.Array) -> list[jax.Array]:
    """`[group, row, expert, width]` becomes `[expert, group, row, expert_width]`."""
    with jax.named_scope("experts"):
        rows = _as_whole(layout, rows)
        products = (jax.lax.dot_general(rows, m, (((3,), (1,)), ((2,), (0,)))) for m in matrices)
        return [checkpoint_name(_as_wide(layout, x), MATMUL_NAME) for x in products]


def _narrow(
    layout: Layout,
    activation: Activation,
    wide: Sequence[jax.Array],
    weights: jax.Array,
    down: jax.Array,
) -> jax.Array:
    with jax.named_scope("experts"):
        weights = jnp.moveaxis(_as_whole(layout, weights), 2, 0)
        hidden = _as_wide(layout, gated(activation, wide[0], wide[1], weights))
        result = jax.lax.dot_general(hidden, down, (((3,), (1,)), ((0,), (0,))))
        return _as_whole(layout, jnp.moveaxis(result, 0, 2))


def _as_whole(layout: Layout, x: jax.Array) -> jax.Array:
    """Devices that split an expert share their rows."""
    unshared = () if layout.features else layout.tensor
    return layout.constrain(x, layout.groups, unshared, layout.expert)


def _as_wide(layout: Layout, x: jax.Array) -> jax.Array:
    unshared = () if layout.features else layout.tensor
    return layout.constrain(x, layout.expert, layout.groups, unshared, layout.features)
