"""Text to tokens, many texts at a time, and the token that ends a document."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jshard.data.codec import encode_bytes, end_tokens, find_tokenizer, read_tokenizer
from jshard.utils.errors import ShardingError
from jshard.utils.hub_files import find_file, read_json

_NEVER_IN_UTF8 = 0xFF
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    identity: str
    encode: Callable[[Sequence[str]], list[np.ndarray]]
    end_of_text: int | None


def open_tokenizer(source: str, end_of_text: int | None, vocabulary: int) -> Tokenizer:
    """`source` is "bytes", a tokenizer.json, a folder or a hub name."""
    tokenizer = _bytes(vocabulary) if source == "bytes" else _trained(source)
    end = tokenizer.end_of_text if end_of_text is None else end_of_text
    if end is not None and end >= vocabulary:
        raise ShardingError(
            f"The end-of-text token is {end}, but the model's vocabulary has only {vocabulary}. "
            "Use the model's own tokenizer, or name another token with --end-of-text."
        )
    return dataclasses.replace(tokenizer, end_of_text=end)


def _bytes(vocabulary: int) -> Tokenizer:
    end = _NEVER_IN_UTF8 if vocabulary > _NEVER_IN_UTF8 else 0
    return Tokenizer("bytes", lambda texts: list(map(encode_bytes, texts)), end)


def _trained(source: str) -> Tokenizer:
    path = find_tokenizer(source)
    tokenizer = read_tokenizer(path)

    def encode(texts: Sequence[str]) -> list[np.ndarray]:
        encodings = tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    ends = _possible_ends(path.parent if Path(source).is_file() else source, tokenizer)
    end = next((token for token in ends if isinstance(token, int)), None)
    return Tokenizer(hashlib.sha256(path.read_bytes()).hexdigest(), encode, end)


def _possible_ends(folder: Path | str, tokenizer: Any) -> Iterator[Any]:
    if path := find_file(folder, "tokenizer_config.json"):
        name = read_json(path).get("eos_token")
        name = name.get("content") if isinstance(name, dict) else name
        yield tokenizer.token_to_id(name) if isinstance(name, str) else None
    yield from map(tokenizer.token_to_id, _USUAL_ENDS)
    yield from end_tokens(folder)
