"""`jshard.nn.experts`."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp

from jshard.nn.mixture.layout import ExpertLayout, Sizes
from jshard.nn.mixture.overflow import add_overflow
from jshard.nn.mixture.pipeline import Activation, in_slots
from jshard.nn.mixture.routing import Routing, route, within_capacity
from jshard.nn.mixture.slots import sort_choices
from jshard.sharding.scope import current_scope
from jshard.utils.current_mesh import on_auto_axes
from jshard.utils.errors import ShardingError, require_count

HEADROOM = 1.125


@on_auto_axes
def experts(
    x: jax.Array,
    router: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    *,
    top_k: int,
    normalize: bool = True,
    activation: Activation = jax.nn.silu,
    mask: jax.Array | None = None,
    capacity: float | None = None,
    headroom: float = HEADROOM,
) -> tuple[jax.Array, Routing]:
    """A mixture of gated experts, and what its router did. No token is dropped, on any mesh.

    Each token gets `(activation(x @ gate[e]) * (x @ up[e])) @ down[e]` from the `top_k` experts
    with the largest `softmax(x @ router)`, weighted by those probabilities.

    Args:
      x: `[batch, seq, width]` or `[seq, width]`.
      router: `[width, experts]`. It is applied in float32 or wider.
      gate, up: `[experts, width, expert_width]`, with the rule `P("expert", None, "model")`.
      down: `[experts, expert_width, width]`, with the rule `P("expert", "model", None)`.
      top_k: how many experts a token goes to.
      normalize: whether a token's `top_k` weights are scaled to add up to 1.
      activation: an elementwise function.
      mask: false for padding, which goes to no expert, gives zeros, and is left out of the losses.
      capacity: if given, an expert takes at most this many times its even share of each example's
        tokens, the first ones, and drops the rest.
      headroom: how many times its even share each expert computes in one batched matmul. Further
        rows take slower rounds. This changes the speed, and never the result.
    """
    x, router, gate, up, down = (jnp.asarray(array) for array in (x, router, gate, up, down))
    mask = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask) != 0
    _check(x, router, gate, up, down, mask, top_k)
    for name, factor in (("headroom", headroom), ("capacity", 1 if capacity is None else capacity)):
        if not isinstance(factor, numbers.Real) or not 0 < factor < math.inf:
            raise ShardingError(f"{name}={factor!r} must be a positive number, such as 1.25.")
    shape, count = x.shape, len(gate)
    x, mask = x.reshape(-1, *shape[-2:]), mask.reshape(-1, shape[-2])
    layout = ExpertLayout.current(count, gate.shape[2])
    chosen, weights, routing = route(x, router, mask, top_k, normalize)
    limit = shape[-2]
    if capacity is not None:
        limit = min(limit, math.ceil(min(capacity, count) * limit * top_k / count))
        chosen = within_capacity(chosen, count, limit)
    if len(shape) == 2:
        routing = Routing(*(sums[0] for sums in routing))

    dtype = jnp.result_type(x, gate, up, down)
    matrices = tuple(m.astype(dtype) for m in (gate, up, down))
    weights = weights.astype(jnp.promote_types(dtype, jnp.float32))
    batch, seq = layout.size(layout.batch), layout.size(layout.sequence)
    is_even = len(x) % batch == 0 and shape[-2] % seq == 0
    x = x.astype(dtype)
    if not is_even:
        x, weights = _dealt(x, batch, seq, 0), _dealt(weights, batch, seq, 0)
        chosen = _dealt(chosen, batch, seq, count)
    tokens = math.prod(x.shape[:2]) // (batch * seq)
    sizes = Sizes.of(layout, gate.shape, tokens, top_k, max(headroom, capacity or 0))
    if is_even and capacity is not None and seq == 1:  # Then the slots can hold all that is kept.
        most = len(x) // batch * limit
        sizes = dataclasses.replace(sizes, most=most, slots=most, chunks=min(most, sizes.chunks))

    own = sort_choices(layout, chosen, count)
    y = jnp.zeros_like(x)
    if sizes.slots:
        y = in_slots(layout, sizes, activation, own, x, weights, matrices)
    is_priced = sizes.slots and (scope := current_scope()) and scope.for_solver  # at even routing
    if sizes.slots < sizes.most and not is_priced:
        y = add_overflow(layout, sizes, activation, y, own, x, weights, matrices)
    if not is_even:
        y = y.reshape(-1, shape[-1])[: math.prod(shape[:-1])]
    return y.reshape(shape), routing


def _dealt(x: jax.Array, batch: int, seq: int, filler: int) -> jax.Array:
    """The same tokens and some more, in a shape that `batch` x `seq` devices divide."""
    flat = x.reshape(-1, x.shape[-1])
    padded = jnp.pad(flat, ((0, -len(flat) % (batch * seq)), (0, 0)), constant_values=filler)
    return padded.reshape(batch, -1, x.shape[-1])


def _check(
    x: jax.Array,
    router: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    mask: jax.Array,
    top_k: int,
) -> None:
    require_count("top_k", top_k)
    if x.ndim not in (2, 3) or 0 in (*x.shape, *gate.shape):
        fix = "x must be [batch, seq, width] or [seq, width], and nothing may be empty."
    elif not all(jnp.issubdtype(a.dtype, jnp.floating) for a in (x, router, gate, up, down)):
        fix = "All five must be of real floating types."
    elif gate.ndim != 3 or gate.shape[1] != x.shape[-1] or up.shape != gate.shape:
        fix = "gate and up must both be [experts, width, expert_width]."
    elif down.shape != (len(gate), gate.shape[2], gate.shape[1]):
        fix = "down must be [experts, expert_width, width]."
    elif router.shape != (x.shape[-1], len(gate)):
        fix = "router must be [width, experts]."
    elif mask.shape != x.shape[:-1]:
        fix = f"mask must have the shape {x.shape[:-1]}, and not {mask.shape}."
    elif top_k > len(gate):
        fix = f"top_k={top_k} is more than the {len(gate)} experts."
    else:
        return
    raise ShardingError(
        f"experts got x {x.shape}, router {router.shape}, gate {gate.shape}, up {up.shape} and "
        f"down {down.shape}. {fix}"
    )
