"""Attention, split by heads as the plan says, on cuDNN's kernel where there is one."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.hardware.capabilities import has_flash_attention, lacks_bfloat16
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

    In half precision on an NVIDIA GPU since Ampere it is cuDNN's flash attention. With `documents`,
    of shape `[batch, seq]`, a position sees only those with its own number. With `window`, it sees
    only that many, itself included.
    """
    q, k, v = split_heads(q, k, v)
    scope = current_scope()
    device = scope.axes.device if scope else jax.devices()[0]
    reach = (window - 1, 0) if window and window < q.shape[1] else None
    plain = functools.partial(_plain_attention, reach=reach, device=device)
    is_flash = has_flash_attention(device) and _suits_flash(q)
    attend = functools.partial(_flash_attention, reach=reach) if is_flash else plain
    if scope is None:
        return attend(q, k, v, documents)

    if scope.for_solver:  # Priced as on a GPU, in whichever layout the solver picks.
        priced: Any = _stand_in if _suits_flash(q) and not lacks_bfloat16(device) else plain
        return constrain(priced(q, k, v, documents), "heads")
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
    """The mesh axes that split the batch, and the heads, of queries of this shape."""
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
    length = q.shape[1]
    if documents is not None and length % 2:  # cuDNN takes a mask only at an even length.
        q, k, v = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in (q, k, v))
        documents = jnp.pad(documents, ((0, 0), (0, 1)))
    mask = _mask(documents)
    out = _attention(q, k, v, mask=mask, local_window_size=reach, implementation="cudnn")
    return out[:, :length] if out.shape[1] > length else out


def _plain_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: Any, reach: Any, device: Any
) -> jax.Array:
    # JAX names the matmul's algorithm, and XLA refuses one that the device lacks.
    is_gpu = device is not None and device.platform == "gpu"
    lacks_dtype = not is_gpu if q.dtype == jnp.float16 else lacks_bfloat16(device)
    dtype = jnp.promote_types(q.dtype, jnp.float32) if lacks_dtype else q.dtype
    wide_q, k, v = (x.astype(dtype) for x in (q, k, v))
    out = _attention(wide_q, k, v, mask=_mask(documents), local_window_size=reach)
    return checkpoint_name(out.astype(q.dtype), "jshard.attention")


def _suits_flash(q: jax.Array) -> bool:
    return q.dtype in (jnp.bfloat16, jnp.float16) and q.shape[-1] in range(8, 129, 8)
