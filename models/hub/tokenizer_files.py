"""The files beside the weights that an exported folder needs to read and write text."""

import json
from collections.abc import Sequence
from pathlib import Path

from jshard.data.codec import find_tokenizer
from jshard.utils import disk
from jshard.utils import hub_files as files

_OF_A_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


def tokenizer_files(
    source: files.Source | None, tokenizer: files.Source | None
) -> dict[str, bytes]:
    """By name: the source's generation settings, and `tokenizer`'s files or else the source's."""
    found = _read(source, ["generation_config.json"])
    if tokenizer == "bytes":
        found["tokenizer.json"] = json.dumps(_of_bytes()).encode()
    elif tokenizer:
        with disk.explained(f"read {tokenizer}"):
            found["tokenizer.json"] = find_tokenizer(str(tokenizer)).read_bytes()
        found.update({} if Path(tokenizer).is_file() else _read(tokenizer, _OF_A_TOKENIZER))
    else:
        found.update(_read(source, _OF_A_TOKENIZER))
    if "tokenizer.json" in found:  # Unless told, transformers rebuilds it as the family's own.
        found.setdefault("tokenizer_config.json", b'{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return found


def _read(source: files.Source | None, names: Sequence[str]) -> dict[str, bytes]:
    paths = (
        {
            name: files.find_file(
                source, name, quiet=name in ("tokenizer.model", "vocab.json", "merges.txt")
            )
            for name in names
        }
        if source
        else {}
    )
    with disk.explained(f"read {source}"):
        return {name: path.read_bytes() for name, path in paths.items() if path}


def _of_bytes() -> dict[str, object]:
    """A tokenizer that knows no word, and so falls back on each byte, whose token is its value."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return {
        "version": "1.0",
        **dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"]),
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
