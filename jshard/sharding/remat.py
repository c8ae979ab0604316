"""The policies of remat (activation checkpointing): what a layer saves for the backward pass."""

from typing import Any

import jax

from jshard.hardware.compile_only import STAND_IN_TARGET
from jshard.utils.errors import ShardingError

# Marks a matmul that is batched over devices, which JAX's policy would not take for a weight's.
MATMUL_NAME = "jshard.matmul"


def _is_attention(primitive: Any, *_: Any, **params: Any) -> bool:
    """Attention's results. With its output and statistics, cuDNN's kernel need not run again."""
    is_kernel = primitive.name.startswith("dot_product_attention_fwd")
    is_stand_in = params.get("target_name") == STAND_IN_TARGET
    return is_kernel or is_stand_in or params.get("name") == "jshard.attention"


_policies = jax.checkpoint_policies


REMAT_POLICIES = {
    "none": None,
    "matmuls": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(MATMUL_NAME)
    ),
    "attention": _is_attention,
    "full": _policies.nothing_saveable,
}


def check_remat(remat: str | None) -> None:
    if remat is not None and remat not in REMAT_POLICIES:
        raise ShardingError(f"remat={remat!r} is not one of {', '.join(REMAT_POLICIES)}.")
