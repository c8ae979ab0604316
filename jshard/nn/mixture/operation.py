"""`jshard.nn.routed_experts`, and `experts`, which is a router over it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jshard.nn.mixture.layout import ExpertLayout, Sizes
from jshard.nn.mixture.matrices import Activation, ExpertMatrix, Matrices
from jshard.nn.mixture.overflow import add_overflow
from jshard.nn.mixture.pipeline import in_slots
from jshard.nn.mixture.routing import Routing, route, router_logits, within_capacity
from jshard.nn.mixture.slots import sort_choices
from jshard.sharding.scope import current_scope
from jshard.utils.current_mesh import on_auto_axes
from jshard.utils.errors import ShardingError, require_positive

HEADROOM = 1.125
Stack = jax.Array | ExpertMatrix


@on_auto_axes
def experts(
    x: jax.Array,
    router: jax.Array,
    gate: Stack | None,
    up: Stack,
    down: Stack,
    *,
    top_k: int,
    normalize: bool = True,
    activation: Activation = jax.nn.silu,
    mask: jax.Array | None = None,
    capacity: float | None = None,
    headroom: float = HEADROOM,
    gating: Activation | None = None,
    shared: Sequence[jax.Array | None] | None = None,
    **routing: Any,
) -> tuple[jax.Array, Routing]:
    """A mixture of experts, and what its router did. No token is dropped, on any mesh.

    It is `route(x @ router)` and then `routed_experts`, and takes the keywords of both. By default
    a token goes to the `top_k` experts with the largest softmax, weighted by those probabilities.
    `router` is `[width, experts]`, and is applied in float32 or wider.
    """
    x, router, matrices = jnp.asarray(x), jnp.asarray(router), _read_matrices(x, gate, up, down)
    if router.shape != (x.shape[-1], len(matrices.down.kernel)) or not _are_floating(router):
        raise ShardingError(
            f"experts got x {x.shape} and router {router.dtype} {router.shape}. router must be "
            "[width, experts], of a real floating type."
        )
    indices, weights, done = route(
        router_logits(x, router), top_k=top_k, normalize=normalize, mask=mask, **routing
    )
    hidden = _Hidden(activation, gating)
    y = _run(x, indices, weights, matrices, hidden, capacity, headroom)
    return _with_shared(y, x, shared, hidden, mask), done


@on_auto_axes
def routed_experts(
    x: jax.Array,
    indices: jax.Array,
    weights: jax.Array,
    gate: Stack | None,
    up: Stack,
    down: Stack,
    *,
    activation: Activation = jax.nn.silu,
    gating: Activation | None = None,
    shared: Sequence[jax.Array | None] | None = None,
    capacity: float | None = None,
    headroom: float = HEADROOM,
) -> jax.Array:
    """Experts under your own routing. No token is dropped, on any mesh.

    Each token gets `(activation(x @ gate[e]) * (x @ up[e])) @ down[e]` from each expert `e` among
    its `indices`, times its weight. For biases or LoRA, give a matrix as an `ExpertMatrix`.

    Args:
      x: `[batch, seq, width]` or `[seq, width]`.
      indices: `[batch, seq, top_k]`. A number that is no expert's, such as -1, stands for none.
      weights: of the same shape.
      gate, up: `[experts, width, expert_width]`, with the rule `P("expert", None, "model")`. With
        None for `gate`, an expert is `activation(x @ up[e]) @ down[e]`.
      down: `[experts, expert_width, width]`, with the rule `P("expert", "model", None)`.
      activation: an elementwise function.
      gating: an elementwise function of the gate's result and up's, in place of their product.
      shared: the `gate`, `up` and `down` of one more expert, which every token gets with weight 1.
      capacity: if given, an expert takes at most this many times its even share of each example's
        tokens, the first ones, and drops the rest.
      headroom: how many times its even share each expert computes in one batched matmul. Further
        rows take slower rounds. This changes the speed, and never the result.
    """
    x, indices, weights = (jnp.asarray(array) for array in (x, indices, weights))
    matrices, hidden = _read_matrices(x, gate, up, down), _Hidden(activation, gating)
    is_shaped = indices.shape == weights.shape and indices.shape[:-1] == x.shape[:-1]
    if not (is_shaped and indices.size and jnp.issubdtype(indices.dtype, jnp.integer)):
        raise ShardingError(
            f"routed_experts got x {x.shape}, indices {indices.dtype} {indices.shape} and weights "
            f"{weights.shape}. Give each token top_k integers, and as many weights."
        )
    indices, weights = _each_once(indices, weights, len(matrices.down.kernel))
    y = _run(x, indices, weights, matrices, hidden, capacity, headroom)
    return _with_shared(y, x, shared, hidden, None)


@dataclasses.dataclass(frozen=True)
class _Hidden:
    activation: Activation
    gating: Activation | None

    def __call__(self, *wide: jax.Array) -> jax.Array:
        if self.gating and (len(wide) == 1 or self.activation is not jax.nn.silu):
            raise ShardingError("gating= needs a gate, and takes the place of activation=.")
        if self.gating:
            return self.gating(*wide)
        return self.activation(wide[0]) if len(wide) == 1 else self.activation(wide[0]) * wide[1]


def _run(
    x: jax.Array,
    chosen: jax.Array,
    weights: jax.Array,
    matrices: Matrices,
    hidden: Activation,
    capacity: float | None,
    headroom: float,
) -> jax.Array:
    """A token chooses an expert at most once. The number after the last one's stands for none."""
    for name, factor in (("headroom", headroom), ("capacity", 1 if capacity is None else capacity)):
        require_positive(name, factor)
    shape, stack, top_k = x.shape, matrices.widening[0].kernel.shape, chosen.shape[-1]
    x, chosen, weights = (y.reshape(-1, *y.shape[-2:]) for y in (x, chosen, weights))
    layout, count, limit = ExpertLayout.current(stack[0], stack[2]), stack[0], shape[-2]
    if capacity is not None:
        limit = min(limit, math.ceil(min(capacity, count) * limit * top_k / count))
        chosen = within_capacity(chosen, count, limit)

    dtype = jnp.result_type(x, *(m.kernel for m in (*matrices.widening, matrices.down)))
    x, matrices = jax.tree.map(lambda y: y.astype(dtype), (x, matrices))
    weights = weights.astype(jnp.promote_types(dtype, jnp.float32))
    biases = None
    if matrices.down.bias is not None:
        by_expert = jnp.where(chosen[..., None] == jnp.arange(count), weights[..., None], 0).sum(-2)
        biases = (layout.as_tokens(by_expert.astype(dtype)) @ matrices.down.bias).reshape(shape)
        matrices = matrices._replace(down=matrices.down._replace(bias=None))

    batch, seq = layout.size(layout.batch), layout.size(layout.sequence)
    is_even = len(x) % batch == 0 and shape[-2] % seq == 0
    if not is_even:
        x, weights = _dealt(x, batch, seq, 0), _dealt(weights, batch, seq, 0)
        chosen = _dealt(chosen, batch, seq, count)
    tokens = math.prod(x.shape[:2]) // (batch * seq)
    sizes = Sizes.of(layout, stack, tokens, top_k, max(headroom, capacity or 0))
    if is_even and capacity is not None and seq == 1:  # Then the slots can hold all that is kept.
        most = len(x) // batch * limit
        sizes = dataclasses.replace(sizes, most=most, slots=most, chunks=min(most, sizes.chunks))

    own = sort_choices(layout, chosen, count)
    y = jnp.zeros_like(x)
    if sizes.slots:
        y = in_slots(layout, sizes, hidden, own, x, weights, matrices)
    is_priced = sizes.slots and (scope := current_scope()) and scope.for_solver  # at even routing
    if sizes.slots < sizes.most and not is_priced:
        y = add_overflow(layout, sizes, hidden, y, own, x, weights, matrices)
    if not is_even:
        y = y.reshape(-1, shape[-1])[: math.prod(shape[:-1])]
    return y.reshape(shape) if biases is None else y.reshape(shape) + biases


def _each_once(indices: jax.Array, weights: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Where a token names an expert again, the first choice takes both weights."""
    indices = indices.astype(jnp.int32)
    is_same = indices[..., :, None] == indices[..., None, :]
    is_first = ~jnp.tril(is_same, -1).any(-1) & (indices >= 0) & (indices < count)
    wide = weights.astype(jnp.promote_types(weights.dtype, jnp.float32))
    return jnp.where(is_first, indices, count), jnp.where(is_same, wide[..., None, :], 0).sum(-1)


def _with_shared(
    y: jax.Array, x: jax.Array, shared: Any, hidden: Callable[..., jax.Array], mask: Any
) -> jax.Array:
    if shared is None:
        return y
    *widening, down = [jnp.asarray(m) for m in shared if m is not None]
    wanted = (x.shape[-1], len(down))
    if len(shared) != 3 or {m.shape for m in widening} != {wanted} or down.shape != wanted[::-1]:
        raise ShardingError(
            "shared= must be gate and up, [width, shared_width], and down, [shared_width, width]."
        )
    own = hidden(*(x @ m for m in widening)) @ down
    return y + (own if mask is None else jnp.where(jnp.asarray(mask)[..., None], own, 0))


def _dealt(x: jax.Array, batch: int, seq: int, filler: int) -> jax.Array:
    """The same tokens and some more, in a shape that `batch` x `seq` devices divide."""
    flat = x.reshape(-1, x.shape[-1])
    padded = jnp.pad(flat, ((0, -len(flat) % (batch * seq)), (0, 0)), constant_values=filler)
    return padded.reshape(batch, -1, x.shape[-1])


def _read_matrices(x: jax.Array, gate: Stack | None, up: Stack, down: Stack) -> Matrices:
    given = {"gate": gate, "up": up, "down": down}
    named = {
        name: jax.tree.map(jnp.asarray, m if isinstance(m, ExpertMatrix) else ExpertMatrix(m))
        for name, m in given.items()
        if m is not None
    }
    *widening, last = named.values()
    shape, stack = jnp.shape(x), widening[0].kernel.shape
    if len(shape) not in (2, 3) or 0 in (*shape, *stack):
        fix = "x must be [batch, seq, width] or [seq, width], and nothing may be empty."
    elif not _are_floating(x, *jax.tree.leaves(named)):
        fix = "All must be of real floating types."
    elif len(stack) != 3 or stack[1] != shape[-1] or widening[-1].kernel.shape != stack:
        fix = "gate and up must both be [experts, width, expert_width]."
    elif last.kernel.shape != (stack[0], stack[2], stack[1]):
        fix = "down must be [experts, expert_width, width]."
    elif not all(map(_has_fitting_parts, named.values())):
        fix = (
            "A bias must be [experts, outputs], and LoRA [experts, inputs, rank] and "
            "[experts, rank, outputs]."
        )
    else:
        return Matrices(tuple(widening), last)
    shapes = ", ".join(f"{name} {m.kernel.shape}" for name, m in named.items())
    raise ShardingError(f"The experts got x {shape}, {shapes}. {fix}")


def _has_fitting_parts(matrix: ExpertMatrix) -> bool:
    count, inputs, outputs = matrix.kernel.shape
    if matrix.bias is not None and matrix.bias.shape != (count, outputs):
        return False
    if matrix.lora is None:
        return True
    a, b = (factor.shape for factor in matrix.lora)
    return a[:-1] == (count, inputs) and b == (count, a[-1], outputs)


def _are_floating(*arrays: jax.Array) -> bool:
    return all(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in arrays)
