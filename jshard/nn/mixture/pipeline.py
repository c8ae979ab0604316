"""The rows that have a slot: batched matmuls, with the all-to-alls of other chunks behind them.

The matmuls stay outside any `shard_map`. There ZeRO can hide a gather behind them and split their
gradients' sums, FP8 can quantize them, and remat can save them.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.nn.mixture.layout import ExpertLayout, Sizes
from jshard.nn.mixture.slots import Sorted, combine, dispatch, exchange, send_weights
from jshard.sharding.remat import MATMUL_NAME

Activation = Callable[[jax.Array], jax.Array]


def gated(activation: Activation, gate: jax.Array, up: jax.Array, weights: jax.Array) -> jax.Array:
    """Weighted here, a row's result is not needed again by the backward pass."""
    hidden = activation(gate.astype(weights.dtype)) * up.astype(weights.dtype)
    return (hidden * weights[..., None]).astype(up.dtype)


def in_slots(
    layout: ExpertLayout,
    sizes: Sizes,
    activation: Activation,
    own: Sorted,
    x: jax.Array,
    weights: jax.Array,
    matrices: Sequence[jax.Array],
) -> jax.Array:
    """Each chunk goes there and back alone, so the scheduler can hide it behind the others."""
    gate, up, down = matrices
    leaving, back = dispatch(layout, sizes, len(x), own, x), []
    for rows, each in zip(leaving, send_weights(layout, sizes, own, weights), strict=True):
        wide = _widen(layout, exchange(layout, rows), gate, up)
        back.append(exchange(layout, _narrow(layout, activation, wide, each, down)))
    return combine(layout, sizes, len(x), own, back)


def _widen(layout: ExpertLayout, rows: jax.Array, *matrices: jax.Array) -> list[jax.Array]:
    """`[row, expert, width]` becomes `[expert, row, expert_width]`."""
    with jax.named_scope("experts"):
        rows = _as_whole(layout, rows)
        products = (jax.lax.dot_general(rows, m, (((2,), (1,)), ((1,), (0,)))) for m in matrices)
        return [checkpoint_name(_as_wide(layout, x), MATMUL_NAME) for x in products]


def _narrow(
    layout: ExpertLayout,
    activation: Activation,
    wide: Sequence[jax.Array],
    weights: jax.Array,
    down: jax.Array,
) -> jax.Array:
    with jax.named_scope("experts"):
        weights = jnp.moveaxis(_as_whole(layout, weights), 1, 0)
        hidden = _as_wide(layout, gated(activation, wide[0], wide[1], weights))
        result = jax.lax.dot_general(hidden, down, (((2,), (1,)), ((0,), (0,))))
        return _as_whole(layout, jnp.moveaxis(result, 0, 1))


def _as_whole(layout: ExpertLayout, x: jax.Array) -> jax.Array:
    """Devices that split an expert share their rows."""
    unshared = () if layout.features else layout.tensor
    return layout.constrain(x, (*layout.groups, *unshared), layout.expert)


def _as_wide(layout: ExpertLayout, x: jax.Array) -> jax.Array:
    unshared = () if layout.features else layout.tensor
    return layout.constrain(x, layout.expert, (*layout.groups, *unshared), layout.features)
