"""A checkpoint's tokenizer, on either side of the change of API in tokenizers 1.0."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jshard import ShardingError
from jshard.models import files

Encoder = Callable[[str], np.ndarray]


def load_encoder(source: str) -> Encoder:
    """Text to tokens, by a tokenizer.json: the file, a folder with one, or a model on the hub."""
    tokenizer = read_tokenizer(find_tokenizer(source))
    return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)


def find_tokenizer(source: str) -> Path:
    path = Path(source) if Path(source).is_file() else files.find_file(source, "tokenizer.json")
    if path is None:
        raise ShardingError(
            f"{source} has no tokenizer.json. Name one with --tokenizer, or pass --tokenizer bytes."
        )
    return path


def read_tokenizer(path: Path) -> Any:
    try:
        return _without_limits(tokenizers.Tokenizer.from_file(str(path)))
    except Exception as error:  # Before 1.0 the library raises nothing narrower.
        raise ShardingError(f"Cannot read the tokenizer {path}: {error}.") from error


def _without_limits(tokenizer: Any) -> Any:
    """A saved tokenizer may cut or pad every text to one length."""
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
