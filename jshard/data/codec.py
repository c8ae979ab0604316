"""A checkpoint's tokenizer, on either side of the change of API in tokenizers 1.0."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from jshard.utils import hub_files as files
from jshard.utils.errors import ShardingError

Encoder = Callable[[str], np.ndarray]


def load_encoder(source: str) -> Encoder:
    """Text to tokens, by a tokenizer.json: the file, a folder with one, or a model on the hub."""
    tokenizer = read_tokenizer(find_tokenizer(source))
    return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)


class Codec(NamedTuple):
    """A tokenizer for generation. `encode` adds the tokens that the model's texts start with."""

    encode: Callable[..., list[int]]  # add_special_tokens=False leaves them out
    decode: Callable[[list[int]], str]
    ends: tuple[int, ...]  # the tokens that end a text


def load_codec(source: files.Source) -> Codec:
    """`source` is as for `load_encoder`, or "bytes"."""
    if source == "bytes":
        return Codec(lambda text, **_: list(text.encode()), _decode_bytes, ())
    is_file = Path(source).is_file()
    tokenizer = read_tokenizer(find_tokenizer(str(source)))
    return Codec(
        lambda text, **options: list(tokenizer.encode(text, **options).ids),
        lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True),
        end_tokens(Path(source).parent if is_file else source),
    )


def _decode_bytes(tokens: list[int]) -> str:
    return bytes(min(token, 0xFF) for token in tokens).decode(errors="replace")


def end_tokens(source: files.Source) -> tuple[int, ...]:
    for name in ("generation_config.json", "config.json"):
        path = files.find_file(source, name)
        ends = files.read_json(path).get("eos_token_id") if path else None
        if ends is not None:
            ends = ends if isinstance(ends, list) else [ends]
            if not all(isinstance(token, int) for token in ends):
                raise ShardingError(f"In {path}, eos_token_id must be a token or a list of them.")
            return tuple(ends)
    return ()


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


def encode_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)
