"""The rows that have a slot: batched matmuls, with the all-to-alls of other chunks behind them.

The matmuls stay outside any `shard_map`. There ZeRO can hide a gather behind them and split their
gradients' sums, FP8 can quantize them, and remat can save them.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.nn.mixture.layout import ExpertLayout, Sizes
from jshard.nn.mixture.matrices import Activation, Matrices, project, weighted_hidden
from jshard.nn.mixture.slots import Sorted, combine, dispatch, exchange, send_weights
from jshard.sharding.remat import MATMUL_NAME


def in_slots(
    layout: ExpertLayout,
    sizes: Sizes,
    activation: Activation,
    own: Sorted,
    x: jax.Array,
    weights: jax.Array,
    matrices: Matrices,
) -> jax.Array:
    """Each chunk goes there and back alone, so the scheduler can hide it behind the others."""
    leaving, back = dispatch(layout, sizes, len(x), own, x), []
    for rows, each in zip(leaving, send_weights(layout, sizes, own, weights), strict=True):
        wide = _widen(layout, exchange(layout, rows), matrices)
        back.append(exchange(layout, _narrow(layout, activation, wide, each, matrices)))
    return combine(layout, sizes, len(x), own, back)


def _widen(layout: ExpertLayout, rows: jax.Array, matrices: Matrices) -> list[jax.Array]:
    """`[row, expert, width]` becomes `[expert, row, expert_width]`."""
    with jax.named_scope("experts"):
        rows = _as_whole(layout, rows)
        products = (project(matrix, rows, _by_expert) for matrix in matrices.widening)
        return [checkpoint_name(_as_wide(layout, x), MATMUL_NAME) for x in products]


def _by_expert(rows: jax.Array, stack: jax.Array) -> jax.Array:
    return jax.lax.dot_general(rows, stack, (((2,), (1,)), ((1,), (0,))))


def _narrow(
    layout: ExpertLayout,
    activation: Activation,
    wide: list[jax.Array],
    weights: jax.Array,
    matrices: Matrices,
) -> jax.Array:
    with jax.named_scope("experts"):
        weights = jnp.moveaxis(_as_whole(layout, weights), 1, 0)
        hidden = _as_wide(layout, weighted_hidden(activation, wide, weights))
        result = project(matrices.down, hidden)
        return _as_whole(layout, jnp.moveaxis(result, 0, 1))


def _as_whole(layout: ExpertLayout, x: jax.Array) -> jax.Array:
    """Devices that split an expert share their rows."""
    unshared = () if layout.features else layout.tensor
    return layout.constrain(x, (*layout.groups, *unshared), layout.expert)


def _as_wide(layout: ExpertLayout, x: jax.Array) -> jax.Array:
    unshared = () if layout.features else layout.tensor
    return layout.constrain(x, layout.expert, (*layout.groups, *unshared), layout.features)
