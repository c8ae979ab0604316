"""cuDNN's forward and backward attention kernels, called apart. This rests on JAX's private API.

The public call will not do for attention in blocks. It rounds the log-sum-exp to 16 bits and drops
its gradient, it takes no offsets, and its backward pass cannot be given another block's results.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from jshard.hardware.compile_only import opaque_attention, stand_in_mask


class Call(NamedTuple):
    """What the kernel is told beside its arrays. Its causal mask starts at the top left."""

    scale: float
    causal: bool = False
    window: int | None = None
    bias: jax.Array | None = None  # [1, 1, queries, keys]
    lengths: tuple[jax.Array, ...] = ()  # of the queries and the keys: [batch], or [1, segments]
    offsets: tuple[jax.Array, ...] = ()  # [1, segments + 1], counted in each array's elements


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, call: Call, *, stand_in: bool
) -> Sequence[jax.Array]:
    """The output, and the log-sum-exp as `[batch or segments, heads, queries]`.

    Both are left unwritten past a length.
    """
    if stand_in:
        rows = call.lengths[0].size if call.offsets else len(q)
        statistics = jax.ShapeDtypeStruct((rows, q.shape[2], q.shape[1]), jnp.float32)
        out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
        with _standing_in(call) as others:
            return opaque_attention("forward", [out, statistics], q, k, v, *others)
    return fused._dot_product_attention_fwd_p.bind(
        q, k, v, *_operands(q, call), **_parameters(call), is_training=True
    )


def backward(
    q: jax.Array, k: jax.Array, v: jax.Array, *saved: jax.Array, call: Call, stand_in: bool
) -> Sequence[jax.Array]:
    """The gradients of `q`, `k` and `v`, from the log-sum-exp, the output and its gradient."""
    if stand_in:
        with _standing_in(call) as others:
            return opaque_attention("backward", [q, k, v], q, k, v, *saved, *others)
    return fused._dot_product_attention_bwd_p.bind(
        q, k, v, *_operands(q, call), *saved, **_parameters(call)
    )


def as_bias(mask: jax.Array, dtype: Any) -> jax.Array:
    return jnp.where(mask, jnp.zeros((), dtype), fused.get_large_negative_number(dtype))[None, None]


def _operands(q: jax.Array, call: Call) -> list[jax.Array]:
    unused = [jnp.zeros(0, q.dtype)] * 2
    bias = unused[0] if call.bias is None else call.bias
    return [bias, *(call.lengths or unused), *(call.offsets or unused), *unused]


def _parameters(call: Call) -> dict[str, Any]:
    mask = "_".join(["PADDING"] * bool(call.lengths) + ["CAUSAL"] * call.causal) or "NO_MASK"
    newer = {"score_mod_name": None, "score_mod_jaxpr": None}
    return {
        "scale": call.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (call.bias is not None, False),  # A bias, and no gradient of it.
        "mask_type": fused.MaskType[mask],
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": call.window,
        **(newer if jax.__version_info__ >= (0, 12) else {}),
    }


@contextlib.contextmanager
def _standing_in(call: Call) -> Iterator[list[jax.Array]]:
    with stand_in_mask(call.causal, call.window):
        yield [*([] if call.bias is None else [call.bias]), *call.lengths, *call.offsets]
