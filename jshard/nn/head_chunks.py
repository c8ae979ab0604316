"""A head's matmul and cross-entropy, one chunk of positions at a time, and their gradients."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jshard.ir.on_stages import largest_on_any_stage
from jshard.nn.activations import activation_spec, constrain, split_sequence
from jshard.nn.logits import Losses, cross_entropy
from jshard.nn.manual_mode import is_sequence_parallel, manual_group
from jshard.nn.model_group import Group
from jshard.nn.targets_first import TargetsFirst
from jshard.sharding.scope import current_scope
from jshard.utils.partition_specs import dims_of

# Each chunk reads and writes the head's gradient, which a matmul of this many tokens hides.
_CHUNK_TOKENS = 4096
_CHUNK_LOGITS = 2**29
_FEWEST_CHUNKS = 4


class Chunk(NamedTuple):
    x: jax.Array  # batch, seq, width
    targets: jax.Array  # batch, seq
    weights: jax.Array


@dataclasses.dataclass(frozen=True)
class HeadLoss:
    """How a head's logits become losses."""

    vocabulary: int
    soft_cap: float | None = None
    z_loss: float = 0.0


@dataclasses.dataclass(frozen=True)
class _Form:
    loss: HeadLoss
    is_table: bool
    group: Group | None
    is_scattered: bool  # Each chunk is gathered, and its gradient reduce-scattered, by sequence.
    is_strided: bool  # A chunk takes every so-many-th position, so that each device keeps its own.
    logits_dtype: Any
    is_sorted: bool = False  # Targets come first, and the chunks after the last one are skipped.

    @property
    def subscripts(self) -> tuple[str, str, str]:
        """Of the input, the head and the logits. By hand, `m` is the dimension of devices."""
        m = "m" if self.group else ""
        return f"{m}btd", f"{m}vd" if self.is_table else f"{m}dv", f"{m}btv"


def in_chunks(
    whole: Chunk,
    head: jax.Array,
    loss: HeadLoss,
    is_table: bool,
    logits_dtype: Any = None,
    order: TargetsFirst | None = None,
) -> tuple[_Form, jax.Array, Chunk]:
    x, targets, weights = whole
    targets = jnp.where(weights == 0, jnp.clip(targets, 0, loss.vocabulary - 1), targets)
    dtype = jnp.result_type(x, head)
    if order:
        is_scattered = order.pieces > _sequence_shards()
        x = constrain(x, "residual" if is_scattered else "hidden").astype(dtype)
        form = _Form(loss, is_table, None, is_scattered, True, logits_dtype, True)
        return form, head.astype(dtype), Chunk(*map(order.split, (x, targets, weights)))
    (batch, length), logits = targets.shape, head.shape[not is_table]
    count, size = _chunk_shape(batch, length, logits)
    group = manual_group(logits)
    is_scattered = not group and count * size == length and _can_scatter(x.shape, size)
    is_strided = is_scattered or _sequence_shards() > 1

    def split(array: jax.Array) -> jax.Array:
        rest = array.shape[2:]
        if count * size > length:
            array = jnp.pad(array, [(0, 0), (0, count * size - length), *[(0, 0)] * len(rest)])
        if is_strided:
            return jnp.moveaxis(array.reshape(batch, size, count, *rest), 2, 0)
        return array.reshape(batch, count, size, *rest).swapaxes(0, 1)

    if group:
        x = split(group.spread(x, sequence_parallel=is_sequence_parallel(group, x.shape)))
        dim = int(not is_table)
        x, head = jnp.moveaxis(x, -2, 1), jnp.moveaxis(group.parts("the head", head, dim), dim, 0)
    else:
        x = split(x if is_scattered else constrain(x, "hidden"))
    chunks = Chunk(x.astype(dtype), split(targets), split(weights))
    form = _Form(loss, is_table, group, is_scattered, is_strided, logits_dtype)
    return form, head.astype(dtype), chunks


def targets_first(whole: Chunk, logits: int) -> TargetsFirst | None:
    """None where each device's positions are not known."""
    scope, (batch, length) = current_scope(), whole.targets.shape
    if scope is None or scope.for_solver or manual_group(logits):
        return None
    axes, spec = scope.axes, activation_spec(scope, "residual", whole.x.shape)
    pieces = axes.sequence_shards if spec is None else axes.size(dims_of(spec, 3)[1])
    if batch % axes.batch_shards or length % pieces or pieces % axes.sequence_shards:
        return None
    chunks = _chunk_shape(batch, length, logits)[0]
    return TargetsFirst.of(whole.weights, axes.batch_shards, pieces, chunks)


def _chunk_shape(batch: int, length: int, logits: int) -> tuple[int, int]:
    """How many chunks, of how many positions. Each can be split as the whole sequence can."""
    scope = current_scope()
    shards, parts = (
        (scope.axes.batch_shards, scope.axes.size(scope.axes.tensor)) if scope else (1, 1)
    )
    pieces = _sequence_shards()
    length = math.ceil(length / pieces)  # on each device
    tokens, unit = math.ceil(batch / shards) * length, math.gcd(length, parts)
    needed = math.ceil(max(_FEWEST_CHUNKS, tokens / _CHUNK_TOKENS, tokens * logits / _CHUNK_LOGITS))
    even = (count for count in range(needed, 2 * needed) if length % (count * unit) == 0)
    size = math.ceil(length / unit / next(even, needed)) * unit
    return math.ceil(length / size), size * pieces


def _sequence_shards() -> int:
    scope = current_scope()
    return scope.axes.sequence_shards if scope else 1


def _can_scatter(shape: tuple[int, ...], size: int) -> bool:
    """Whether a chunk can have the stream's layout, which the solver may not have chosen yet."""
    scope = current_scope()
    if scope is None or not scope.axes.tensor:
        return False
    spec = activation_spec(scope, "residual", shape)
    return spec is None or size % scope.axes.size(dims_of(spec, 3)[1]) == 0


def _gathered(form: _Form, chunk: Chunk) -> Chunk:
    if not form.is_scattered:
        return chunk if form.group else chunk._replace(x=split_sequence(chunk.x))
    return chunk._replace(x=constrain(constrain(chunk.x, "residual"), "hidden"))


def _losses(form: _Form, head: jax.Array, chunk: Chunk) -> Losses:
    """Each position's loss, and the gradient of their weighted sum by the logits."""
    subscripts = "{},{}->{}".format(*form.subscripts)
    product = jnp.einsum(subscripts, chunk.x, head, preferred_element_type=form.logits_dtype)
    product = jnp.moveaxis(product, 0, 2) if form.group else product
    logits = constrain(product.reshape(*chunk.targets.shape, -1), "logits")
    loss = form.group.cross_entropy if form.group else cross_entropy
    losses = loss(logits, chunk.targets, **vars(form.loss))
    gradient = (losses.gradient * chunk.weights[..., None]).astype(head.dtype)
    gradient = constrain(gradient, "logits").reshape(product.shape)
    return losses._replace(gradient=jnp.moveaxis(gradient, 2, 0) if form.group else gradient)


def _terms(form: _Form, head: jax.Array, chunks: Chunk) -> tuple[jax.Array, jax.Array]:
    def iterate(head: jax.Array, _: None, chunk: Chunk) -> tuple[None, Any]:
        return None, _losses(form, head, _gathered(form, chunk))[:2]

    return _scan(form, iterate, head, None, chunks)[1]


def total_scores(form: _Form, head: jax.Array, chunks: Chunk) -> tuple[jax.Array, jax.Array]:
    """The weighted sums of the losses, and of the targets that are the likeliest token."""

    def iterate(head: jax.Array, _: None, chunk: Chunk) -> tuple[None, Any]:
        found = _losses(form, head, _gathered(form, chunk))
        return None, (found.each, found.is_best)

    losses, are_best = _scan(form, iterate, head, None, chunks)[1]
    return (losses * chunks.weights).sum(), (are_best * chunks.weights).sum()


def _scan(form: _Form, iterate: Any, head: jax.Array, start: Any, chunks: Chunk) -> Any:
    """`lax.scan`, but that the chunks which are skipped give zeros."""

    def over_all(head: jax.Array, start: Any, chunks: Chunk) -> Any:
        return jax.lax.scan(functools.partial(iterate, head), start, chunks)

    def over_targets(head: jax.Array, start: Any, chunks: Chunk) -> Any:
        def step(i: jax.Array, carry: Any) -> Any:
            total, new = iterate(head, carry[0], jax.tree.map(lambda x: x[i], chunks))
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
            return total, jax.tree.map(write, carry[1], new)

        shapes, count = jax.eval_shape(over_all, head, start, chunks)[1], len(chunks.x)
        used = jnp.where(chunks.weights.any((1, 2)), jnp.arange(count) + 1, 0).max()
        if (scope := current_scope()) and scope.axes.stages:
            used = largest_on_any_stage(used)
        with jax.named_scope(f"at_most[{count}]"):
            return jax.lax.fori_loop(0, used, step, (start, jax.tree.map(jnp.zeros_like, shapes)))

    if not form.is_sorted:
        return over_all(head, start, chunks)
    skipping = jax.custom_jvp(over_targets)  # A loop of unknown length has no second derivative.
    skipping.defjvp(functools.partial(jax.jvp, over_all))
    return skipping(head, start, chunks)


def _unweighted(form: _Form, head: jax.Array, chunks: Chunk) -> jax.Array:
    return _terms(form, head, chunks)[0]


def _each_backward(form: _Form, inputs: Any, cotangent: jax.Array) -> tuple[jax.Array, Any]:
    """The gradient of a total whose weights are the cotangent."""
    head, chunks = inputs
    by_head, by_x = jax.grad(
        lambda head, x: total_loss(form, head, Chunk(x, chunks.targets, cotangent))[0], (0, 1)
    )(head, chunks.x)
    return by_head, chunks._make([by_x, None, None])


each_loss = jax.custom_vjp(_unweighted, nondiff_argnums=(0,))
each_loss.defvjp(lambda form, *inputs: (_unweighted(form, *inputs), inputs), _each_backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def total_loss(form: _Form, head: jax.Array, chunks: Chunk) -> tuple[jax.Array, jax.Array]:
    """And the z-loss's part in that, which is only to report, and has no gradient."""
    losses, z = _terms(form, head, chunks)
    return (losses * chunks.weights).sum(), (z * chunks.weights).sum()


@functools.partial(total_loss.defjvp, symbolic_zeros=True)
def _total_jvp(form: _Form, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The total is a scalar, so its gradients can be taken at once, while a chunk's logits last."""
    (head, chunks), (head_tangent, chunk_tangents) = primals, tangents
    wide = jnp.promote_types(head.dtype, jnp.float32)
    of_x, of_head, of_logits = form.subscripts

    # The passes cannot split a sum in a loop of unknown length, so each device keeps its own.
    parts = (_sequence_shards(), chunks.x.shape[1]) if form.is_sorted else ()

    def by_parts(x: jax.Array) -> jax.Array:
        return x.reshape(*parts[::-1], -1, x.shape[-1])

    def iterate(head: jax.Array, by_head: Any, chunk: Chunk) -> tuple[jax.Array | None, Any]:
        chunk = _gathered(form, chunk)
        losses, z, by_logits, _ = _losses(form, head, chunk)
        product = functools.partial(jnp.einsum, preferred_element_type=wide)
        if by_head is not None and parts:
            by_head += product(f"bptd,bptv->pb{of_head}", by_parts(chunk.x), by_parts(by_logits))
        elif by_head is not None:
            by_head += product(f"{of_x},{of_logits}->{of_head}", chunk.x, by_logits)
        by_x = jnp.einsum(f"{of_logits},{of_head}->{of_x}", by_logits, head)
        return by_head, (losses, z, constrain(by_x, "residual") if form.is_scattered else by_x)

    start = (
        None
        if _is_zero(head_tangent)
        else _on_its_devices(jnp.zeros(parts + head.shape, wide), parts)
    )
    # A weight's gradient is its position's loss, even where the weight is 0.
    how = form if _is_zero(chunk_tangents.weights) else dataclasses.replace(form, is_sorted=False)
    by_head, (losses, z, by_x) = _scan(how, iterate, head, start, chunks)
    if parts and by_head is not None:
        by_head = _on_its_devices(by_head, parts).sum((0, 1))
    total = (losses * chunks.weights).sum()
    pairs: Any = (by_head, head_tangent), (by_x, chunk_tangents.x), (losses, chunk_tangents.weights)
    terms = [jnp.sum(g.astype(wide) * t.astype(wide)) for g, t in pairs if not _is_zero(t)]
    zero = jnp.zeros_like(total)
    return (total, (z * chunks.weights).sum()), (sum(terms, zero), zero)


def _on_its_devices(sums: jax.Array, parts: tuple[int, ...]) -> jax.Array:
    if not parts or (scope := current_scope()) is None:
        return sums
    axes, rest = scope.axes, [PartitionSpec.UNCONSTRAINED] * 2
    spec = PartitionSpec(axes.sequence or None, axes.batch or None, *rest)
    return jax.lax.with_sharding_constraint(sums, NamedSharding(axes.mesh, spec))


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)
