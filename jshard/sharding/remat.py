"""The policies of remat (activation checkpointing): what a layer saves for the backward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Offloadable, Recompute

from jshard.hardware.compile_only import STAND_IN_TARGET
from jshard.sharding.offload import HOST_MEMORY
from jshard.utils.errors import ShardingError

# Marks a matmul that is batched over devices, which JAX's policy would not take for a weight's.
MATMUL_NAME = "jshard.matmul"
INPUT_NAME = "jshard.input"
_policies = jax.checkpoint_policies


def _is_attention(primitive: Any, *_: Any, **params: Any) -> bool:
    """Attention's results. With its output and statistics, cuDNN's kernel need not run again."""
    is_kernel = primitive.name.startswith("dot_product_attention_fwd")
    is_stand_in = params.get("target_name") == STAND_IN_TARGET
    return is_kernel or is_stand_in or params.get("name") == "jshard.attention"


def _is_matmul(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A weight's matmul, unless it is complex, which JAX fails to save."""
    is_plain = _policies.dots_with_no_batch_dims_saveable(primitive, *avals, **params)
    if not (is_plain or _policies.save_only_these_names(MATMUL_NAME)(primitive, *avals, **params)):
        return False
    return not any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in avals)


REMAT_POLICIES = {
    "none": None,
    "minimal": _policies.save_from_both_policies(_is_matmul, _is_attention),
    "matmuls": _is_matmul,
    "attention": _is_attention,
    "full": _policies.nothing_saveable,
}


def check_remat(remat: str | None) -> None:
    if remat is not None:
        _read(remat)


def remat_by_layer(remat: str | None, default: str, layers: int) -> list[tuple[str, int]]:
    """Each run of layers' policy, and its length. `"full:20,matmuls"` has two runs."""
    runs = []
    for name, count in [*_read(remat or default), (default, None)]:
        count = layers if count is None else min(count, layers)
        if count > 0:
            runs.append((name, count))
        layers -= count
    return runs


def _read(remat: str) -> list[tuple[str, int | None]]:
    parts = [part.strip().partition(":") for part in str(remat).split(",")]
    for i, (name, colon, count) in enumerate(parts):
        is_counted = count.isdecimal() and len(count) < 9
        if name not in REMAT_POLICIES or not (is_counted if colon else i == len(parts) - 1):
            raise ShardingError(
                f"remat={remat!r} is not one of {', '.join(REMAT_POLICIES)}, or those with counts "
                "of layers, as in 'full:20,matmuls'."
            )
    return [(name, int(count) if count else None) for name, _, count in parts]


def offloading(policy: Callable[..., bool]) -> Callable[..., Any]:
    """`policy`, but that what it saves goes to host memory, and the layer's input with it."""

    def choose(primitive: Any, *avals: Any, **params: Any) -> Any:
        if params.get("name") == INPUT_NAME or policy(primitive, *avals, **params):
            return Offloadable(src="device", dst=HOST_MEMORY)
        return Recompute

    return choose
