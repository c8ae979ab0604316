"""Attention, split by heads and sequence as the plan says, on cuDNN's kernel where there is one."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jshard.hardware.capabilities import (
    has_flash_attention,
    has_latent_attention,
    has_packed_attention,
    lacks_bfloat16,
    widest_flash_head,
)
from jshard.hardware.compile_only import attention_stand_in, needs_stand_in, stand_in_mask
from jshard.nn.activations import activation_spec, constrain_to
from jshard.nn.per_example import per_example
from jshard.nn.self_attention import tiles
from jshard.nn.self_attention.blocks import FlashKernel, Kernel, PlainKernel
from jshard.nn.self_attention.kernels import (
    Documents,
    Scoring,
    flash_attention,
    needs_mask,
    plain_attention,
    stand_in,
    suits_flash,
    visible,
    whole_attention,
)
from jshard.nn.self_attention.long import AttentionLayout, long_attention
from jshard.sharding.context_method import Heads, choose_split
from jshard.sharding.scope import Scope, current_scope
from jshard.utils.current_mesh import on_auto_axes
from jshard.utils.errors import ShardingError, require_count, require_positive
from jshard.utils.partition_specs import dims_of, spec_of


@on_auto_axes
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool = False,
    window: int | None = None,
    documents: jax.Array | tuple[jax.Array, jax.Array] | None = None,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """`softmax(scale * q @ k.T) @ v` for each head and query.

    Under a plan, tensor parallelism splits the heads, and the `context` axis the sequence. In half
    precision on an NVIDIA GPU since Ampere it is cuDNN's flash attention, if `head_dim` is a
    multiple of 8 up to 128, or up to 256 on Hopper, and there is no `soft_cap`. Its memory is
    always linear in the length.

    Args:
      q: `[batch, seq, heads, head_dim]`. Leave out `batch` for one example, as under `vmap`.
      k, v: the same, but they may have another length, and any number of heads that divides `q`'s.
        The values may have another `head_dim`, as in latent attention.
      causal: whether a query sees no later key. With more keys than queries, the queries are the
        last positions.
      window: a query sees only the keys fewer than this many positions away.
      documents: integers of shape `[batch, seq]`. A query sees only the keys with its own number.
        A pair gives the queries' and the keys' apart, and a query that sees no key gives zeros.
      scale: by default, `head_dim ** -0.5`.
      soft_cap: each score becomes `soft_cap * tanh(score / soft_cap)`, as in Gemma 2.
      sinks: `[heads]`, the score of one more key that every query sees, and whose value is zero.
    """
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    _check_shapes(q, k, v, is_ordered=causal or window is not None)
    pair = _read_documents(documents, q, k)
    if window is not None:
        require_count("window", window)
    if soft_cap is not None:
        soft_cap = require_positive("soft_cap", soft_cap)
    if sinks is not None:
        sinks = _read_sinks(sinks, q)
    if scale is not None and jnp.ndim(scale):
        raise ShardingError(f"scale must be one number, not of shape {jnp.shape(scale)}.")
    if isinstance(scale, jax.Array):  # The kernel takes only a constant.
        q, scale = (q * scale).astype(q.dtype), 1.0
    window = int(window) if window and window < k.shape[-3] else None
    scale = None if scale is None else float(scale)
    scoring = Scoring(bool(causal), window, scale, isinstance(documents, tuple), soft_cap)

    scope = current_scope()
    attend = functools.partial(_attend, scope, scoring)
    if q.ndim == 4:
        return attend((q, k, v, sinks), pair)
    if scope or has_flash_attention(jax.devices()[0]):
        return per_example(attend, (q, k, v, sinks), pair)
    return attend(*jax.tree.map(lambda x: x[None], ((q, k, v, sinks), pair)))[0]


def _attend(
    scope: Scope | None, scoring: Scoring, arrays: Any, documents: Documents | None
) -> jax.Array:
    (q, k, v), sinks = _split_heads(scope, *arrays[:3]), arrays[3]
    width, is_flash = v.shape[-1], _is_flash(scope, scoring, q, v)
    if is_flash and _needs_one_width(_device(scope), q.shape[-1], width, documents):
        scale = q.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
        scoring, widest = dataclasses.replace(scoring, scale=scale), max(q.shape[-1], width)
        q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, widest - x.shape[-1])]) for x in (q, k, v))
    # JAX's own function, which is the way to one call of cuDNN, takes no other kind.
    is_usual = sinks is None and not scoring.soft_cap and q.shape[-1] == v.shape[-1]
    if (is_flash and not is_usual) or _is_long(scope, scoring, q, k, documents, is_flash):
        out = _attend_long(scope, scoring, (q, k, v, sinks), documents, is_flash)
        return as_heads(scope, out[..., :width])
    if is_usual:
        out = _kernel(scope, scoring, q, is_flash)(q, k, v, documents)
    else:
        out = whole_attention(q, k, v, sinks, documents, scoring)
    if scoring.may_see_nothing:
        seen: Any = visible(q.shape[1], k.shape[1], documents, scoring)
        out = jnp.where(seen.any(-1)[..., None, None], out, 0)
    return as_heads(scope, out[..., :width])


def _device(scope: Scope | None) -> Any:
    return scope.axes.device if scope else jax.devices()[0]


def _is_flash(scope: Scope | None, scoring: Scoring, q: jax.Array, v: jax.Array) -> bool:
    device = _device(scope)
    is_latent = has_latent_attention(device, q.shape[-1], v.shape[-1])
    if max(q.shape[-1], v.shape[-1]) > widest_flash_head(device) and not is_latent:
        return False
    if scope and scope.for_solver:  # Priced as on a GPU.
        return suits_flash(q, v, scoring) and not lacks_bfloat16(device)
    return suits_flash(q, v, scoring) and has_flash_attention(device)


def takes_plain_tiles(scope: Scope, q: Any, k: Any, v: Any, soft_cap: float | None) -> bool:
    """Whether it would save memory at some cost in time, for want of cuDNN's kernel."""
    is_flash = _is_flash(scope, Scoring(False, None, None, soft_cap=soft_cap), q, v)
    return not is_flash and q.shape[1] * k.shape[1] > tiles.PLAIN_TILE**2


def _needs_one_width(device: Any, keys: int, values: int, documents: Documents | None) -> bool:
    """Whether cuDNN's call has its narrower heads padded with zeros."""
    if has_latent_attention(device, keys, values):  # Packed keys and values share their offsets.
        return documents is not None and keys <= widest_flash_head(device)
    return keys != values


def _is_long(
    scope: Scope | None,
    scoring: Scoring,
    q: jax.Array,
    k: jax.Array,
    documents: Documents | None,
    is_flash: bool,
) -> bool:
    """Whether it crosses devices, or one call would need a large array of queries x keys."""
    if scope and scope.axes.sequence:
        return True
    if is_flash and not needs_mask(q.shape[1], k.shape[1], documents, scoring):
        return False
    # With no plan, XLA can split one call of cuDNN over devices, but not a loop of them.
    tile = tiles.FLASH_TILE if scope is None and is_flash else tiles.PLAIN_TILE
    return q.shape[1] * k.shape[1] > tile**2


def _attend_long(
    scope: Scope | None, scoring: Scoring, arrays: Any, documents: Documents | None, is_flash: bool
) -> jax.Array:
    (q, k, v, sinks), device, layout = arrays, _device(scope), AttentionLayout()
    if scope and scope.for_solver:  # In whichever layout the solver picks.
        with stand_in_mask(scoring.causal, scoring.window):
            return attention_stand_in(q, k, v, None)
    if scope:
        batch, heads = head_axes(scope, q.shape)
        shards, shape = scope.axes.size(heads), Heads(q.shape[2], *k.shape[2:])
        split = choose_split(scope.axes, scope.context_method, shape, shards)
        k, v = (repeat_to_divide(x, 2, shards * split.head_groups) for x in (k, v))
        layout = AttentionLayout(scope.axes, batch, heads, split, scope.overlap)
    scale = q.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
    is_native = getattr(device, "platform", None) == "gpu" and not (
        q.dtype == jnp.bfloat16 and lacks_bfloat16(device)
    )
    dtype = q.dtype if is_native else jnp.promote_types(q.dtype, jnp.float32)
    kernel: Kernel = PlainKernel(scale, dtype, scoring.soft_cap)
    if is_flash:
        is_stand_in = needs_stand_in(device, q.shape[-1])
        takes_offsets = has_packed_attention(device) and q.shape[-1] == v.shape[-1]
        kernel = FlashKernel(scale, takes_offsets, is_stand_in)
    return long_attention(q, k, v, sinks, documents, scoring, kernel, layout)


def _kernel(scope: Scope | None, scoring: Scoring, q: jax.Array, is_flash: bool) -> Any:
    """A function of `q, k, v, documents`, that is one call."""
    device = _device(scope)
    if not is_flash:
        return functools.partial(plain_attention, scoring=scoring, device=device)
    if scope and scope.for_solver:
        return functools.partial(stand_in, scoring=scoring)
    if scope is None:
        return functools.partial(flash_attention, scoring=scoring)
    batch, heads = head_axes(scope, q.shape)
    local = spec_of([batch, (), heads, ()])
    call = stand_in if needs_stand_in(device, q.shape[-1]) else flash_attention
    return jax.shard_map(
        functools.partial(call, scoring=scoring),
        mesh=scope.axes.mesh,
        in_specs=(local, local, local, spec_of([batch])),
        out_specs=local,
    )


def split_heads(q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    """With fewer KV heads than devices, each device takes a copy of those that its queries read."""
    return _split_heads(current_scope(), q, k, v)


def _split_heads(scope: Scope | None, q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    dtype = jnp.result_type(q, k, v)  # A frozen weight is not cast, and widens its projection.
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    if scope:
        shards = scope.axes.size(head_axes(scope, q.shape)[1])
        k, v = (repeat_to_divide(x, 2, shards) for x in (k, v))
    return [as_heads(scope, x) for x in (q, k, v)]


def repeat_to_divide(x: jax.Array, dim: int, shards: int) -> jax.Array:
    copies = math.lcm(x.shape[dim], shards) // x.shape[dim]
    return jnp.repeat(x, copies, dim) if copies > 1 else x


def head_axes(scope: Scope, shape: tuple[int, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The mesh axes that split the batch, and the heads, of queries of this shape."""
    spec = _heads_spec(scope, shape)
    if spec is None:
        return scope.axes.batch_for(shape[0]), ()
    batch, _, heads, _ = dims_of(spec, 4)
    kept = [tuple(x for x in names if x not in scope.axes.sequence) for names in (batch, heads)]
    return kept[0], kept[1]


def _heads_spec(scope: Scope, shape: tuple[int, ...]) -> PartitionSpec | None:
    """What `"@heads"` says. With no such rule, tensor parallelism splits heads that it divides."""
    spec, axis = activation_spec(scope, "heads", shape), scope.axes.tensor_group
    is_solvers = any(rule.kind == "solver" for rule in scope.activations)
    if spec is not None or scope.for_solver:
        return spec
    heads = [axis] if axis and not is_solvers and shape[2] % scope.axes.size([axis]) == 0 else []
    sequence = scope.axes.sequence if shape[1] >= scope.axes.sequence_shards else ()
    batch = scope.axes.batch_for(shape[0])
    return spec_of([batch, sequence, heads, ()]) if heads or sequence else None


def as_heads(scope: Scope | None, x: jax.Array) -> jax.Array:
    return constrain_to(scope, "heads", x, _heads_spec(scope, x.shape)) if scope else x


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array, *, is_ordered: bool) -> None:
    if q.ndim not in (3, 4) or k.ndim != q.ndim or 0 in (*q.shape, *k.shape, *v.shape):
        fix = "Each must be [batch, seq, heads, head_dim], or that without batch, and not empty."
    elif k.shape[:-1] != v.shape[:-1]:
        fix = "k and v must have one shape, but for head_dim."
    elif (q.shape[:-3], q.shape[-1]) != (k.shape[:-3], k.shape[-1]):
        fix = "They must agree in batch and head_dim."
    elif q.shape[-2] % k.shape[-2]:
        fix = f"The {k.shape[-2]} heads of k must divide the {q.shape[-2]} of q. Heads follow seq."
    elif is_ordered and q.shape[-3] > k.shape[-3]:
        fix = "causal= and window= need at least as many keys as queries."
    elif not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (q, k, v)):
        fix = f"They must be floating, and not {q.dtype}, {k.dtype} and {v.dtype}."
    else:
        return
    raise ShardingError(f"attention got q {q.shape}, k {k.shape} and v {v.shape}. {fix}")


def _read_sinks(sinks: jax.Array, q: jax.Array) -> jax.Array:
    """With a row for each example, as every other operand has."""
    if jnp.shape(sinks) != (heads := q.shape[-2],):
        raise ShardingError(
            f"sinks must be one number for each of {heads} heads, not {jnp.shape(sinks)}."
        )
    wide = jnp.asarray(sinks, jnp.promote_types(q.dtype, jnp.float32))
    return jnp.broadcast_to(wide, (*q.shape[:-3], heads))


def _read_documents(documents: Any, q: jax.Array, k: jax.Array) -> Documents | None:
    if documents is None:
        return None
    given = documents if isinstance(documents, tuple) else (documents, documents)
    pair = [jnp.asarray(x) for x in given]
    if [x.shape for x in pair] != [q.shape[:-2], k.shape[:-2]]:
        raise ShardingError(
            f"documents must number the queries {q.shape[:-2]} and the keys {k.shape[:-2]}, but "
            f"has {' and '.join(str(x.shape) for x in pair)}. For two lengths, give a pair."
        )
    return pair[0], pair[1]


causal_attention = functools.partial(attention, causal=True)
