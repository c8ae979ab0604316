"""A transformer's operations that need care to shard. Outside a plan they are the plain ones."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jshard.absent import attention_stand_in, needs_stand_in
from jshard.activations import activation_spec, constrain
from jshard.scope import current_scope
from jshard.specs import dims_of, spec_of


@jax.custom_jvp
def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """The rows of `table` at `tokens`, which must be in range.

    Where the vocabulary is split, each device looks up the rows that it has and the results are
    added; the table itself does not move.
    """
    return jnp.take(table, tokens, axis=0, mode="clip")


@embed.defjvp
def _embed_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # A common token's many gradients are summed in float32, where bfloat16 would stop counting.
    table, tokens = primals
    wide = tangents[0].astype(jnp.promote_types(table.dtype, jnp.float32))
    return embed(table, tokens), jnp.take(wide, tokens, axis=0, mode="clip").astype(table.dtype)


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array | None = None
) -> jax.Array:
    """Grouped-query attention over `[batch, seq, heads, head_dim]`, laid out as `"@heads"` says.

    In half precision on an NVIDIA GPU it is cuDNN's flash attention. With `documents`, of shape
    `[batch, seq]`, a position sees only those with its own number.
    """
    dtype = jnp.result_type(q, k, v)  # A frozen weight is not cast, and widens its projection.
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    scope = current_scope()
    device = scope.axes.device if scope else jax.devices()[0]
    attend = _flash_attention if _has_flash_attention(device, q) else _plain_attention
    if scope is None:
        return attend(q, k, v, documents)

    axes = scope.axes
    spec = activation_spec(scope, "heads", q.shape)
    if spec is None:
        spec = spec_of([axes.batch if len(q) % axes.batch_shards == 0 else ()])
    rows, _, heads, _ = dims_of(spec, 4)
    # With fewer KV heads than devices, each device takes a copy of those that its queries read.
    copies = math.lcm(k.shape[2], axes.size(heads)) // k.shape[2]
    if copies > 1:
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    q, k, v = (constrain(x, "heads") for x in (q, k, v))
    if scope.is_sketch:  # Priced as on a GPU, in whichever layout the solver picks.
        sketched = _stand_in if _suits_flash(q) else _plain_attention
        return constrain(sketched(q, k, v, documents), "heads")
    if attend is _plain_attention:
        return constrain(attend(q, k, v, documents), "heads")
    local = spec_of([rows, (), heads, ()])
    kernel: Any = _stand_in if needs_stand_in(device) else attend
    specs = (local, local, local, spec_of([rows]))
    out = jax.shard_map(kernel, mesh=axes.mesh, in_specs=specs, out_specs=local)(q, k, v, documents)
    return constrain(out, "heads")


def _mask(documents: jax.Array | None) -> jax.Array | None:
    return None if documents is None else documents[:, None, :, None] == documents[:, None, None, :]


def _stand_in(q: jax.Array, k: jax.Array, v: jax.Array, documents: Any) -> jax.Array:
    return attention_stand_in(q, k, v, _mask(documents))


def _flash_attention(q: jax.Array, k: jax.Array, v: jax.Array, documents: Any) -> jax.Array:
    mask = _mask(documents)
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")


def _plain_attention(q: jax.Array, k: jax.Array, v: jax.Array, documents: Any) -> jax.Array:
    dtype = jnp.float32 if q.dtype == jnp.float16 else q.dtype  # The CPU lacks that matmul.
    wide_q, k, v = (x.astype(dtype) for x in (q, k, v))
    out = jax.nn.dot_product_attention(wide_q, k, v, mask=_mask(documents), is_causal=True)
    return checkpoint_name(out.astype(q.dtype), "jshard.attention")


def _has_flash_attention(device: Any, q: jax.Array) -> bool:
    if device is None or device.platform != "gpu" or "NVIDIA" not in device.device_kind:
        return False
    return float(device.compute_capability) >= 8 and _suits_flash(q)


def _suits_flash(q: jax.Array) -> bool:
    return q.dtype in (jnp.bfloat16, jnp.float16) and q.shape[-1] in range(8, 129, 8)
