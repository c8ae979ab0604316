"""What the peers share: the models they know, their loss scale and the size of a loss's chunks."""

import math
from typing import Any

from jshard import ShardingError

_UNWRITTEN = ("qkv_bias", "out_bias", "mlp_bias", "qk_norm", "window")
_CHUNK_TOKENS, _CHUNK_LOGITS, _FEWEST_CHUNKS = 4096, 2**29, 4


def require_known(config: Any) -> None:
    """A peer that left out a part of the model would be timed on other work."""
    if extras := [name for name in _UNWRITTEN if getattr(config, name, None)]:
        raise ShardingError(
            f"The peers are plain Llama and GPT-2, and this model has {', '.join(extras)}. "
            "Choose another --model."
        )


def chunk_tokens(tokens: int, logits: int) -> int:
    """How many of a device's tokens have their logits at once. The limits are jshard's own."""
    count = max(_FEWEST_CHUNKS, tokens / _CHUNK_TOKENS, tokens * logits / _CHUNK_LOGITS)
    return math.ceil(tokens / math.ceil(count))


def loss_scale(dtype_name: str) -> float:
    """Gradients would underflow in float16. A benchmark is too short for the scale to move."""
    return 2.0**10 if dtype_name == "float16" else 1.0
