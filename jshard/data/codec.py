"""Older names for what jshard.data.tokenizer does."""

from collections.abc import Callable

import numpy as np

from jshard.data.tokenizer import Tokenizer as Codec
from jshard.data.tokenizer import find_tokenizer
from jshard.data.tokenizer import load_tokenizer as load_codec

__all__ = ["Codec", "Encoder", "encode_bytes", "find_tokenizer", "load_codec", "load_encoder"]

Encoder = Callable[[str], np.ndarray]


def load_encoder(source: str) -> Encoder:
    tokenizer = load_codec(source)
    return lambda text: tokenizer.encode_batch([text])[0]


def encode_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)
