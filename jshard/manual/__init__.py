"""Tensor parallelism with every collective written out. See docs/tensor-parallelism.md."""

from jshard.manual.operations import (
    column_parallel,
    row_parallel,
    vocab_parallel_cross_entropy,
    vocab_parallel_embed,
)
from jshard.nn.manual_mode import by_hand

__all__ = [
    "by_hand",
    "column_parallel",
    "row_parallel",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_embed",
]
