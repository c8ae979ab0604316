"""What the files beside a tokenizer.json add to it, read as transformers 5 reads them."""

import json
from collections.abc import Iterator
from typing import Any

from jshard.utils.errors import ShardingError
from jshard.utils.files.disk import as_path
from jshard.utils.files.hub import Source, find_file, read_json

_NAMED = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# For other models, such as Mistral and OLMo 2, transformers takes tokenizer.json as it is.
_TRUST_THE_CLASS = (None, "llama", "gpt2", "phi", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_optional(folder: Source, name: str) -> dict[str, Any]:
    path = find_file(folder, name)
    return read_json(path) if path else {}


def read_config(folder: Source) -> dict[str, Any]:
    """tokenizer_config.json, with what older checkpoints keep in two files of their own."""
    config = read_optional(folder, "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return config
    config |= read_optional(folder, "special_tokens_map.json")
    special = {_content(token) for token in _special(config)}
    config["added_tokens_decoder"] = {
        index: {"content": text, "special": text in special, "is_legacy": True}
        for text, index in read_optional(folder, "added_tokens.json").items()
    }
    return config


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Such as bos_token and eos_token, which a chat template has as variables."""
    return {name: _content(token) for name, token in _named(config).items()}


def _named(config: dict[str, Any]) -> dict[str, Any]:
    extra = config.get("extra_special_tokens")
    found = dict.fromkeys(_NAMED) | config | (extra if isinstance(extra, dict) else {})
    return {k: v for k, v in found.items() if k.endswith("_token") and isinstance(v, str | dict)}


def _special(config: dict[str, Any]) -> Iterator[Any]:
    yield from _named(config).values()
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    yield from extra if isinstance(extra, list) else ()


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def declared_tokens(config: dict[str, Any], saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The arguments of each AddedToken that `saved` lacks or has otherwise, in the order of ids."""
    known = {token["content"]: _arguments(token) for token in saved}
    named, added = named_tokens(config).values(), {}
    for _, token in sorted(config["added_tokens_decoder"].items(), key=lambda x: int(x[0])):
        text = token["content"]
        if text not in known or not (token.get("is_legacy") or known[text] == _arguments(token)):
            added[text] = _arguments(token) | ({"special": True} if text in named else {})
    for token in _special(config):
        if (text := _content(token)) and text not in known:
            options = token if isinstance(token, dict) else {"content": text}
            added.setdefault(text, _arguments(options | {"special": True}))
    return list(added.values())


def _arguments(token: dict[str, Any]) -> dict[str, Any]:
    options = {name: bool(token.get(name)) for name in _OPTIONS}
    options["normalized"] = bool(token.get("normalized", not options["special"]))
    return {"content": token["content"], **options}


def class_overrides(
    folder: Source, config: dict[str, Any], saved: dict[str, Any]
) -> dict[str, Any]:
    """The parts of tokenizer.json that transformers replaces with those of `tokenizer_class`."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if name not in ("GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"):
        return {}
    if read_optional(folder, "config.json").get("model_type") not in _TRUST_THE_CLASS:
        return {}
    space = config.get("add_prefix_space")
    to_bytes = {"type": "ByteLevel", "add_prefix_space": bool(space), "trim_offsets": True}
    if name == "GPT2Tokenizer":
        return {"normalizer": None, "pre_tokenizer": to_bytes | {"use_regex": True}}
    if name == "Qwen2Tokenizer":
        words = {"pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        both = [{"type": "Split", **words}, to_bytes | {"use_regex": False}]
        splitter = {"type": "Sequence", "pretokenizers": both}
        return {"normalizer": {"type": "NFC"}, "pre_tokenizer": splitter}
    if "ByteLevel" in json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")]):
        return {}
    scheme = "never" if space is False else "always" if config.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": spaces}


def end_tokens(source: Source) -> tuple[int, ...]:
    """The checkpoint's stop list."""
    for name in ("generation_config.json", "config.json"):
        settings = read_optional(source, name)
        ends = settings.get("eos_token_id")
        if ends is None and isinstance(text := settings.get("text_config"), dict):
            ends = text.get("eos_token_id")
        if ends is not None:
            ends = ends if isinstance(ends, list) else [ends]
            if not all(isinstance(token, int) for token in ends):
                raise ShardingError(
                    f"In {as_path(source) / name}, eos_token_id must be a token or a list of them."
                )
            return tuple(ends)
    return ()
