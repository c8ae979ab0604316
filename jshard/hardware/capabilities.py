"""What a card can compute in. A card is a profile, or a device: attached or compile-only."""

import re
import warnings
from typing import Any

import jax.numpy as jnp

from jshard.hardware import runtime
from jshard.hardware.gpu import BFLOAT16_CAPABILITY, FP8_CAPABILITY, Hardware
from jshard.hardware.topology import is_compile_only
from jshard.utils.errors import ShardingError, ShardingWarning


def compute_capability(card: Any) -> tuple[int, int] | None:
    """None for all but NVIDIA's GPUs. Their names need not say NVIDIA, but AMD's read "gfx942"."""
    if isinstance(card, Hardware):
        return card.chip.compute_capability
    found = re.match(r"(\d+)\.(\d+)", str(getattr(card, "compute_capability", "")))
    return (int(found[1]), int(found[2])) if found else None


def lacks_bfloat16(card: Any) -> bool:
    return (compute_capability(card) or BFLOAT16_CAPABILITY) < BFLOAT16_CAPABILITY


def lacks_fp8(card: Any) -> bool:
    return (compute_capability(card) or FP8_CAPABILITY) < FP8_CAPABILITY


def has_flash_attention(card: Any) -> bool:
    """cuDNN's kernel needs the same tensor cores as bfloat16 does."""
    return compute_capability(card) is not None and not lacks_bfloat16(card)


def widest_flash_head(card: Any) -> int:
    """The largest `head_dim` that the kernel trains with. No card stands for Hopper."""
    return 256 if (compute_capability(card) or (9, 0))[0] == 9 else 128


def has_latent_attention(card: Any, key_width: int, value_width: int) -> bool:
    """Whether the kernel trains with two widths. It has DeepSeek's, on Hopper and Blackwell."""
    return (compute_capability(card) or (9, 0))[0] in (9, 10) and (key_width, value_width) == (
        192,
        128,
    )


def has_packed_attention(card: Any) -> bool:
    """Whether the kernel takes documents as offsets, as it does from Hopper on."""
    if not (9, 0) <= (compute_capability(card) or (0, 0)) < (12, 0):
        return False
    return (runtime.cudnn_version() or runtime.PACKING_CUDNN) >= runtime.PACKING_CUDNN


def default_dtype(card: Any) -> str:
    """The compute dtype that suits `card`. None stands for a GPU of no stated kind."""
    if getattr(card, "platform", None) == "cpu":
        return "float32"
    return "float16" if lacks_bfloat16(card) else "bfloat16"


def check_card(card: Any, compute_dtype: Any, fp8: bool = False) -> list[str]:
    """Refuse a dtype that `card` lacks, and give a note on each thing that it runs slowly."""
    notes = []
    if lacks_bfloat16(card):
        if compute_dtype is not None and jnp.dtype(compute_dtype) == jnp.bfloat16:
            raise ShardingError(
                f"The {card.device_kind} has no bfloat16. Use --dtype float16 (in Python, "
                "compute_dtype='float16'), whose loss jshard scales, or float32."
            )
        notes.append(
            f"The {card.device_kind} cannot run cuDNN's attention, so XLA's slower one runs, in "
            "blocks where the sequence is long."
        )
    if fp8 and lacks_fp8(card):
        notes.append(
            f"The {card.device_kind} has no FP8, so its matmuls are rounded to FP8 and run more "
            "slowly than without. Leave out --fp8 (in Python, fp8=)."
        )
        if not isinstance(card, Hardware) and not is_compile_only(card):
            warnings.warn(notes[-1], ShardingWarning, stacklevel=3)
    return notes
