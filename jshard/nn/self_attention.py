"""Attention, split by heads as the plan says, on cuDNN's kernel where there is one."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.hardware.compile_only import attention_stand_in, needs_stand_in
from jshard.nn.activations import activation_spec, constrain
from jshard.sharding.scope import Scope, current_scope
from jshard.sharding.specs import dims_of, spec_of

_attention: Any = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None = None,
    window: int | None = None,
) -> jax.Array:
    """Grouped-query attention over `[batch, seq, heads, head_dim]`, laid out as `"@heads"` says.

    In half precision on an NVIDIA GPU it is cuDNN's flash attention. With `documents`, of shape
    `[batch, seq]`, a position sees only those with its own number. With `window`, it sees only that
    many, itself included.
    """
    q, k, v = split_heads(q, k, v)
    scope = current_scope()
    device = scope.axes.device if scope else jax.devices()[0]
    reach = (window - 1, 0) if window and window < q.shape[1] else None
    plain = functools.partial(_plain_attention, reach=reach)
    is_flash = _has_flash_attention(device, q)
    attend = functools.partial(_flash_attention, reach=reach) if is_flash else plain
    if scope is None:
        return attend(q, k, v, documents)

    if scope.for_solver:  # Priced as on a GPU, in whichever layout the solver picks.
        sketched: Any = _stand_in if _suits_flash(q) else plain
        return constrain(sketched(q, k, v, documents), "heads")
    if not is_flash:
        return constrain(attend(q, k, v, documents), "heads")
    rows, heads = head_axes(scope, q.shape)
    local = spec_of([rows, (), heads, ()])
    kernel: Any = _stand_in if needs_stand_in(device) else attend
    specs = (local, local, local, spec_of([rows]))
    sharded = jax.shard_map(kernel, mesh=scope.axes.mesh, in_specs=specs, out_specs=local)
    return constrain(sharded(q, k, v, documents), "heads")


def split_heads(q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    """With fewer KV heads than devices, each device takes a copy of those that its queries read."""
    dtype = jnp.result_type(q, k, v)  # A frozen weight is not cast, and widens its projection.
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    if scope := current_scope():
        shards = scope.axes.size(head_axes(scope, q.shape)[1])
        k, v = (repeat_to_divide(x, 2, shards) for x in (k, v))
    return [constrain(x, "heads") for x in (q, k, v)]


def repeat_to_divide(x: jax.Array, dim: int, shards: int) -> jax.Array:
    copies = math.lcm(x.shape[dim], shards) // x.shape[dim]
    return jnp.repeat(x, copies, dim) if copies > 1 else x


def head_axes(scope: Scope, shape: tuple[int, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The mesh axes that split the rows, and the heads, of queries of this shape."""
    spec = activation_spec(scope, "heads", shape)
    if spec is None:
        return scope.axes.batch if shape[0] % scope.axes.batch_shards == 0 else (), ()
    rows, _, heads, _ = dims_of(spec, 4)
    return rows, heads


def _mask(documents: jax.Array | None) -> jax.Array | None:
    return None if documents is None else documents[:, None, :, None] == documents[:, None, None, :]


def _stand_in(q: jax.Array, k: jax.Array, v: jax.Array, documents: Any) -> jax.Array:
    return attention_stand_in(q, k, v, _mask(documents))


def _flash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: Any, reach: Any
) -> jax.Array:
    return _attention(
        q, k, v, mask=_mask(documents), local_window_size=reach, implementation="cudnn"
    )


def _plain_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: Any, reach: Any
) -> jax.Array:
    dtype = jnp.float32 if q.dtype == jnp.float16 else q.dtype  # The CPU lacks that matmul.
    wide_q, k, v = (x.astype(dtype) for x in (q, k, v))
    out = _attention(wide_q, k, v, mask=_mask(documents), local_window_size=reach)
    return checkpoint_name(out.astype(q.dtype), "jshard.attention")


def _has_flash_attention(device: Any, q: jax.Array) -> bool:
    if device is None or device.platform != "gpu" or "NVIDIA" not in device.device_kind:
        return False
    return float(device.compute_capability) >= 8 and _suits_flash(q)


def _suits_flash(q: jax.Array) -> bool:
    return q.dtype in (jnp.bfloat16, jnp.float16) and q.shape[-1] in range(8, 129, 8)
