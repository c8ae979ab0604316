"""`jshard.nn.linear_attention`: the state's way through the chunks, and between devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.hardware.capabilities import lacks_bfloat16
from jshard.nn.recurrence.chunks import Chunks, in_chunks, product
from jshard.nn.recurrence.convolution import check_documents, delayed
from jshard.nn.self_attention import as_heads, head_axes
from jshard.sharding.scope import current_scope
from jshard.utils.current_mesh import on_auto_axes
from jshard.utils.errors import ShardingError
from jshard.utils.partition_specs import spec_of

CHUNK, _LEAST_CHUNK = 64, 4
# Nothing is left after such a decay, and a larger one would round away its neighbours' in a sum.
_LEAST_LOG_DECAY = -40.0


@on_auto_axes
def linear_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array | None = None,
    *,
    beta: jax.Array | None = None,
    documents: jax.Array | None = None,
    scale: float | None = None,
    state: jax.Array | None = None,
    return_state: bool = False,
) -> Any:
    """Gated linear attention or, with `beta`, the gated delta rule, in the shape of `v`.

    Each head has a state `S` of `[key_dim, value_dim]`, in float32 or wider. At each token:

        S = exp(log_decay) * S
        S = S + outer(k, v)                     # or with beta: S + outer(k, beta * (v - k @ S))
        out = scale * q @ S

    It runs as matmuls over chunks of tokens. Tensor parallelism splits the heads. Devices on the
    `context` axis keep their own tokens, and exchange only what their stretches do to a state.

    Args:
      q, k: `[batch, seq, heads, key_dim]`. Leave out `batch` for one example, as under `vmap`. The
        delta rule needs keys of length at most 1.
      v: `[batch, seq, heads, value_dim]`. It may have a multiple of their heads.
      log_decay: at most 0, for each of `v`'s heads, `[batch, seq, heads]`, or for each channel of
        the keys, `[batch, seq, heads, key_dim]`. By default nothing decays.
      beta: `[batch, seq, heads]`, from 0 to 1: how much of a key's old value is replaced.
      documents: integers of shape `[batch, seq]`. The state is cleared where the number changes.
      scale: by default, `key_dim ** -0.5`.
      state: `[batch, heads, key_dim, value_dim]`, to go on from. By default zeros.
      return_state: whether to return a pair, with the state after the last token.
    """
    arrays = jax.tree.map(jnp.asarray, (q, k, v, log_decay, beta, documents, state))
    _check(*arrays)
    is_single = arrays[0].ndim == 3
    if is_single:
        arrays = jax.tree.map(lambda x: x[None], arrays)
    with jax.named_scope("linear_attention"):
        found = _attend(arrays[0].shape[-1] ** -0.5 if scale is None else scale, *arrays)
    out, last = jax.tree.map(lambda x: x[0], found) if is_single else found
    return (out, last) if return_state else out


def _attend(
    scale: float,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array | None,
    beta: jax.Array | None,
    documents: jax.Array | None,
    state: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    scope, (batch, length, heads, width) = current_scope(), v.shape
    dtype, wide = jnp.result_type(q, k, v), jnp.result_type(q, k, v, jnp.float32)
    device = scope.axes.device if scope else jax.devices()[0]
    # A state can outgrow float16, and a CPU has no matmul from bfloat16 to float32.
    is_gpu = getattr(device, "platform", "gpu") == "gpu" and not lacks_bfloat16(device)
    operands = dtype if is_gpu and dtype == jnp.bfloat16 else wide
    q, k, v = (as_heads(scope, jnp.repeat(x, heads // x.shape[2], 2)) for x in (q, k, v))
    log_decay = jnp.zeros((batch, length, heads), wide) if log_decay is None else log_decay
    log_decay = jnp.maximum(log_decay.astype(wide), _LEAST_LOG_DECAY).reshape(*v.shape[:3], -1)
    beta = None if beta is None else beta.astype(wide)[..., None]
    is_start = jnp.zeros((batch, length), bool)
    if documents is not None:
        is_start = (documents != delayed(documents, 1)) & (jnp.arange(length) > 0)
    if state is None:
        state = jnp.zeros((batch, heads, q.shape[3], width), wide)

    stretches = scope.axes.sequence_shards if scope else 1
    stretches = stretches if length >= stretches else 1
    by_token = q, k, v, log_decay, beta, is_start[..., None, None]
    q, k, v, log_decay, beta, is_start = jax.tree.map(lambda x: _cut(x, stretches), by_token)
    chunks = in_chunks(q, k, v, log_decay, beta, is_start, operands)
    everywhere = functools.partial(_on_every_stretch, (batch, length, heads, width))
    states, written, last = _states(chunks, state.astype(wide), everywhere)
    out = product(chunks.queries, states, operands) + product(chunks.scores, written, operands)
    out = checkpoint_name(_joined((scale * out).astype(dtype), length), "jshard.attention")
    return as_heads(scope, out), last


def _cut(x: jax.Array, stretches: int) -> jax.Array:
    """`[batch, seq, heads, width]` as `[chunk, batch, stretch, heads, token, width]`.

    A stretch is one device's part of the sequence. Zeros fill it, and leave a state as it is.
    """
    x = _padded(x, 1, stretches)
    x = x.reshape(len(x), stretches, -1, *x.shape[2:])
    size = min(CHUNK, max(_LEAST_CHUNK, 1 << (x.shape[2] - 1).bit_length()))
    x = _padded(x, 2, size).reshape(len(x), stretches, -1, size, *x.shape[3:])
    return x.transpose(2, 0, 1, 4, 3, 5)


def _joined(x: jax.Array, length: int) -> jax.Array:
    x = jax.lax.collapse(x.transpose(1, 2, 0, 4, 3, 5), 2, 4)
    return jax.lax.collapse(x[:, :, : -(-length // x.shape[1])], 1, 3)[:, :length]


def _padded(x: jax.Array, dim: int, multiple: int) -> jax.Array:
    spare = -x.shape[dim] % multiple
    return jnp.pad(x, [(0, spare * (i == dim)) for i in range(x.ndim)]) if spare else x


def _states(
    chunks: Chunks, first: jax.Array, everywhere: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The state before each chunk, what its tokens write, and the state after them all."""
    stretches, (keys, width), dtype = chunks.keys.shape[2], first.shape[2:], chunks.keys.dtype
    if stretches == 1:
        states, written, last = _through_chunks(chunks, first[:, None])
        return states, written, last[:, 0]

    # A stretch maps a state S to A @ S + B. Run from the identity beside zeros, it gives both.
    shape = (*chunks.keys.shape[1:4], keys, keys + width)
    identity = jnp.broadcast_to(jnp.eye(keys, keys + width, dtype=first.dtype), shape)
    values = jnp.pad(chunks.values, [(0, 0)] * 5 + [(keys, 0)])
    states, written, maps = _through_chunks(chunks._replace(values=values), identity)

    def one_stretch(state: jax.Array, own: jax.Array) -> tuple[jax.Array, jax.Array]:
        return own[..., :keys] @ state + own[..., keys:], state

    last, firsts = jax.lax.scan(one_stretch, first, everywhere(maps).swapaxes(0, 1))
    firsts = everywhere(firsts.swapaxes(0, 1))
    states, written = (
        product(x[..., :keys], firsts, dtype) + x[..., keys:] for x in (states, written)
    )
    return states, written, last


def _through_chunks(chunks: Chunks, first: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    dtype = chunks.keys.dtype

    def one_chunk(state: jax.Array, own: Any) -> tuple[jax.Array, Any]:
        keys, kept, written, erased = own
        narrow = state.astype(dtype)
        if erased is not None:
            written = (written - product(erased, narrow, dtype)).astype(dtype)
        return kept * state + product(keys.mT, written, dtype), (narrow, written)

    # Inside a caller's own shard_map, a loop's carry must vary as its inputs do.
    first = (
        first
        + jnp.zeros_like(chunks.scores, first.dtype, ())
        + jnp.zeros_like(chunks.values, first.dtype, ())
    )
    own = chunks.keys, chunks.kept, chunks.values, chunks.erased
    last, (states, written) = jax.lax.scan(one_chunk, first, own)
    return states, written, last


def _on_every_stretch(shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    """`[batch, stretch, heads, ...]`, gathered over the context axis."""
    scope = current_scope()
    assert scope
    batch, heads = head_axes(scope, shape)
    return scope.axes.constrain(x, spec_of([batch, (), heads]))


def _check(
    q: jax.Array, k: jax.Array, v: jax.Array, log_decay: Any, beta: Any, documents: Any, state: Any
) -> None:
    heads = v.shape[:-1]
    if q.ndim not in (3, 4) or v.ndim != q.ndim or 0 in (*q.shape, *v.shape):
        fix = "Each must be [batch, seq, heads, width], or that without batch, and not empty."
    elif q.shape != k.shape or q.shape[:-2] != v.shape[:-2] or v.shape[-2] % q.shape[-2]:
        fix = "q and k must have one shape, with the tokens of v, and heads that divide its own."
    elif not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (q, k, v)):
        fix = f"They must be floating, and not {q.dtype}, {k.dtype} and {v.dtype}."
    elif log_decay is not None and log_decay.shape not in (heads, (*heads, k.shape[-1])):
        fix = f"log_decay must be {heads} or {(*heads, k.shape[-1])}, and not {log_decay.shape}."
    elif beta is not None and beta.shape != heads:
        fix = f"beta must be {heads}, and not {beta.shape}."
    elif state is not None and state.shape != (*heads[:-2], heads[-1], k.shape[-1], v.shape[-1]):
        fix = f"state must be [batch, heads, key_dim, value_dim], and not {state.shape}."
    else:
        return check_documents(documents, q.shape[:-2])
    raise ShardingError(f"linear_attention got q {q.shape}, k {k.shape} and v {v.shape}. {fix}")
