"""A checkpoint's tokenizer, on either side of the change of API in tokenizers 1.0."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jshard.data.tokens import tokenizer_config
from jshard.utils.errors import ShardingError
from jshard.utils.files.disk import as_path, explained
from jshard.utils.files.hub import Source, find_file, require_known

_NEVER_IN_UTF8 = 0xFF
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Text to tokens and back. `load_tokenizer` makes one.

    Attributes:
        source: What it was loaded from.
        size: One more than its largest token.
        start: The tokens that it puts before a text, which may be none.
        end_of_text: The token that training puts after a document.
        ends: Where generation stops: the checkpoint's own list, and its `eos_token`.
        added: The text of each token that is never split, such as `<|im_end|>`.
        special: Which of those are markup, and not words.
        named: The text of `bos_token`, `eos_token` and the like.
        templates: Chat templates that stand in for those in its files, as a run's do.
    """

    source: str
    identity: str
    size: int
    start: tuple[int, ...] = ()
    end_of_text: int | None = None
    ends: tuple[int, ...] = ()
    added: Mapping[int, str] = dataclasses.field(default_factory=dict, repr=False)
    special: frozenset[int] = dataclasses.field(default=frozenset(), repr=False)
    named: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    backend: Any = dataclasses.field(default=None, repr=False)  # None for bytes
    templates: Mapping[str, str] | None = dataclasses.field(default=None, repr=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """As transformers does, but a text that spells out the start token does not get another."""
        if self.backend is None:
            return list(text.encode())
        tokens = list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)
        count = len(self.start) if add_special_tokens else 0
        return tokens[count:] if tuple(tokens[count : 2 * count]) == self.start else tokens

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each text, with none added."""
        if self.backend is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self.backend.encode_batch(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of some tokens."""
        if self.backend is None:
            return bytes(min(int(token), 0xFF) for token in tokens).decode(errors="replace")
        return self.backend.decode(list(map(int, tokens)), skip_special_tokens=skip_special_tokens)

    def token(self, index: int) -> str | None:
        """How the vocabulary spells a token, if it has that one."""
        if self.backend is None:
            return f"<0x{index:02X}>" if index < self.size else None
        return self.backend.id_to_token(index)

    @property
    def folder(self) -> Source | None:
        """The folder or hub name that has its other files."""
        return None if self.backend is None else _folder_of(self.source)


def as_tokenizer(given: Tokenizer | Source) -> Tokenizer:
    return given if isinstance(given, Tokenizer) else load_tokenizer(given)


def load_tokenizer(source: Source, *, file_alone: bool = False) -> Tokenizer:
    """The tokenizer of a folder, a hub name or a tokenizer.json, or "bytes" for UTF-8's bytes.

    It gives the ids that transformers gives, so the files beside tokenizer.json count too. With
    `file_alone` they add no token and change no rule, and documents get no start token.
    """
    if source == "bytes":
        return Tokenizer("bytes", "bytes", 256, end_of_text=_NEVER_IN_UTF8)
    path, folder = find_tokenizer(source), _folder_of(source)
    with explained(f"read {path}"):
        content = path.read_bytes()
    try:
        saved = json.loads(content)
        if file_alone:
            config = tokenizer_config.read_optional(folder, "tokenizer_config.json")
            overrides, declared = {}, []
        else:
            config = tokenizer_config.read_config(folder)
            overrides = tokenizer_config.class_overrides(folder, config, saved)
            declared = tokenizer_config.declared_tokens(config, saved.get("added_tokens") or [])
        overrides = {key: value for key, value in overrides.items() if saved.get(key) != value}
        backend, added = _build(saved | overrides, declared)
        start, named = () if file_alone else _start(backend), tokenizer_config.named_tokens(config)
    except ShardingError:
        raise
    except Exception as error:  # Before 1.0 the library raises nothing narrower.
        raise ShardingError(
            f"Cannot read the tokenizer {path}, or its tokenizer_config.json: {error}."
        ) from error

    # Token caches are found by this, so it is the file's own digest where the file is all.
    changes = [overrides, declared, start]
    identity = hashlib.sha256(content + (json.dumps(changes).encode() if any(changes) else b""))
    ends = tokenizer_config.end_tokens(folder)
    own = backend.token_to_id(named["eos_token"]) if "eos_token" in named else None
    likely = (own, *map(backend.token_to_id, _USUAL_ENDS), *ends)
    return Tokenizer(
        str(source),
        identity.hexdigest(),
        size=max(backend.get_vocab().values(), default=-1) + 1,
        start=start,
        end_of_text=next((token for token in likely if token is not None), None),
        ends=ends if own is None or own in ends else (*ends, own),
        added={index: token.content for index, token in added.items()},
        special=frozenset(index for index, token in added.items() if token.special),
        named=named,
        backend=backend,
    )


def require_whole(tokenizer: Tokenizer) -> None:
    """Without its config it would still generate, but a run would train on other tokens."""
    if tokenizer.folder:
        require_known(tokenizer.folder, "tokenizer_config.json")


def for_model(tokenizer: Tokenizer, vocabulary: int, end_of_text: int | None = None) -> Tokenizer:
    """The tokenizer with an end-of-text token that the model has: this one, or else its own."""
    end = tokenizer.end_of_text if end_of_text is None else end_of_text
    if end_of_text is None and tokenizer.backend is None and vocabulary <= _NEVER_IN_UTF8:
        end = 0
    if end is not None and end >= vocabulary:
        raise ShardingError(
            f"The end-of-text token is {end}, but the model's vocabulary has only {vocabulary}. "
            "Use the model's own tokenizer, name another with --end-of-text, or --grow-vocabulary."
        )
    return dataclasses.replace(tokenizer, end_of_text=end)


def find_tokenizer(source: Source) -> Path:
    path = as_path(source)
    found = path if path.is_file() else find_file(source, "tokenizer.json")
    if found is None:
        raise ShardingError(
            f"{source} has no tokenizer.json. Name one with --tokenizer, or pass --tokenizer bytes."
        )
    return found


def _folder_of(source: Source) -> Source:
    path = as_path(source)
    return path.parent if path.is_file() else source


def _build(saved: dict[str, Any], declared: list[dict[str, Any]]) -> tuple[Any, dict[int, Any]]:
    import tokenizers

    # A saved tokenizer may cut or pad every text to one length.
    unlimited = saved | {"truncation": None, "padding": None}
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(unlimited))
    backend.add_tokens([tokenizers.AddedToken(**arguments) for arguments in declared])
    if hasattr(backend, "compile"):
        backend = backend.compile()
        return backend, backend.added_tokens
    return backend, backend.get_added_tokens_decoder()


def _start(backend: Any) -> tuple[int, ...]:
    """What the post-processor puts before a text."""
    whole, bare = (list(backend.encode("a", add_special_tokens=x).ids) for x in (True, False))
    if not bare:  # It does not know the letter.
        return tuple(whole[:1])
    return tuple(whole[: next(i for i in range(len(whole)) if whole[i : i + len(bare)] == bare)])
