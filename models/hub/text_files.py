"""What an exported folder needs beside its weights to read and write text as the model learned."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jshard.data.chats.template import ChatTemplate, load_template
from jshard.data.tokens.tokenizer import (
    Tokenizer,
    as_tokenizer,
    find_tokenizer,
    for_model,
)
from jshard.data.tokens.tokenizer_config import end_tokens, read_optional
from jshard.models.hub.special_tokens import Vocabularies
from jshard.models.layers.config import Config
from jshard.utils.errors import ShardingError
from jshard.utils.files import disk
from jshard.utils.files import hub as files
from jshard.utils.log import log

_CONFIG, _SPECIALS = "tokenizer_config.json", "special_tokens_map.json"
_GENERATION, _MORE_TEMPLATES = "generation_config.json", "additional_chat_templates"
_SETTINGS = (_CONFIG, _SPECIALS, "added_tokens.json", "chat_template.jinja", "chat_template.json")
_OLDER_FORMS = ("tokenizer.model", "vocab.json", "merges.txt")  # of what tokenizer.json holds
# What transformers takes from config.json only while there is no generation_config.json.
_OF_GENERATION = (
    *("bos_token_id", "pad_token_id", "max_length", "min_length", "do_sample", "num_beams"),
    *("temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size"),
)


class TextFiles(NamedTuple):
    files: dict[str, bytes]  # by name
    settings: dict[str, Any]  # the fields of config.json that must change with them


def text_files(
    source: files.Source | None,
    tokenizer: files.Source | Tokenizer | None,
    chat_template: files.Source | ChatTemplate | None,
    stop: Iterable[int],
    config: Config,
) -> TextFiles:
    """The arguments are `export`'s. A file that needs no change is copied as it is."""
    if tokenizer is None and source and files.find_file(source, "tokenizer.json"):
        tokenizer = source
    if tokenizer is not None:
        tokenizer = as_tokenizer(tokenizer)
    found = _tokenizer_files(tokenizer, source)
    is_foreign = tokenizer is not None and tokenizer.source != str(source)
    trained, vocabulary = list(stop), config.vocabulary
    if chat_template is not None:
        template = _template(chat_template, tokenizer)
        _set_template(found, template.sources)
        trained += [] if template.end_of_turn is None else [template.end_of_turn]
    if unknown := [token for token in trained if not 0 <= token < vocabulary]:
        raise ShardingError(
            f"Generation cannot stop at the token {unknown[0]}: the model's vocabulary has only "
            f"{vocabulary}. Use the model's own tokenizer, or grow its vocabulary."
        )
    if is_foreign and tokenizer and tokenizer.size > vocabulary and tokenizer.backend:
        log(f"{tokenizer.source} has {tokenizer.size} tokens, and the model only {vocabulary}.")

    vocabularies = Vocabularies(source, tokenizer)
    ends = vocabularies.ends(trained)
    if not ends and is_foreign and tokenizer and tokenizer.end_of_text is not None:
        ends = [for_model(tokenizer, vocabulary).end_of_text or 0]
    if tokenizer:
        # Unless told, transformers rebuilds a tokenizer as the model's family's own.
        if _CONFIG not in found or (is_foreign and "tokenizer_class" not in _json(found, _CONFIG)):
            _update(found, _CONFIG, {"tokenizer_class": "PreTrainedTokenizerFast"})
        if config.model_type == "qwen2" and b'"Qwen2Tokenizer' not in found[_CONFIG]:
            log(
                "AutoTokenizer reads the tokenizer of any qwen2 model as Qwen's. If this one is "
                "not, load it with PreTrainedTokenizerFast."
            )
        if trained or (ends and is_foreign and "eos_token" not in tokenizer.named):
            _name_the_end(found, tokenizer, ends[0])
    if not is_foreign and set(trained) <= set(own := end_tokens(source) if source else ()):
        ends = list(own)
    return TextFiles(found, _set_generation(found, vocabularies, ends, is_foreign))


def _tokenizer_files(tokenizer: Tokenizer | None, source: files.Source | None) -> dict[str, bytes]:
    if tokenizer and tokenizer.folder is None:
        return {"tokenizer.json": json.dumps(_of_bytes()).encode()}
    folder = tokenizer.folder if tokenizer else source
    if folder is None:
        return {}
    paths = {name: files.find_file(folder, name) for name in _SETTINGS}
    paths |= {f"{_MORE_TEMPLATES}/{x.name}": x for x in files.find_folder(folder, _MORE_TEMPLATES)}
    main = paths["tokenizer.json"] = find_tokenizer(tokenizer.source) if tokenizer else None
    if main is None or main.name == "tokenizer.json":  # Else they may be another tokenizer's.
        paths |= {name: files.find_file(folder, name, quiet=bool(main)) for name in _OLDER_FORMS}
    return read_files(paths)


def read_files(paths: Mapping[str, Path | None]) -> dict[str, bytes]:
    with disk.explained("read the tokenizer's files"):
        return {name: path.read_bytes() for name, path in paths.items() if path}


def _json(found: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(found.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise ShardingError(f"Cannot read the checkpoint's {name}: {error}.") from error


def _update(found: dict[str, bytes], name: str, fields: Mapping[str, Any]) -> None:
    if (changed := _json(found, name) | dict(fields)) != _json(found, name):
        found[name] = json.dumps(changed, indent=2).encode()


def _template(given: files.Source | ChatTemplate, tokenizer: Tokenizer | None) -> ChatTemplate:
    if isinstance(given, ChatTemplate):
        return given
    if tokenizer is None:
        raise ShardingError("A chat template needs a tokenizer, and none is known. Name one.")
    return load_template(tokenizer, given)


def _set_template(found: dict[str, bytes], sources: Mapping[str, str]) -> None:
    """No other template may be left, since some reader would prefer it."""
    for name in [x for x in found if x.startswith(("chat_template.", _MORE_TEMPLATES))]:
        del found[name]
    for name, text in sources.items():
        if not name.replace("-", "_").isidentifier():
            raise ShardingError(f"A chat template's name must be a plain word, not {name!r}.")
        file = "chat_template" if name == "default" else f"{_MORE_TEMPLATES}/{name}"
        found[f"{file}.jinja"] = text.encode()
    if "chat_template" in _json(found, _CONFIG):
        _update(found, _CONFIG, {"chat_template": sources["default"]})


def _name_the_end(found: dict[str, bytes], tokenizer: Tokenizer, end: int) -> None:
    """Make it the `eos_token`, unless that would change how a text or a chat is tokenized."""
    templates = [x.decode(errors="replace") for name, x in found.items() if "template" in name]
    templates.append(json.dumps(_json(found, _CONFIG).get("chat_template")))
    is_markup = tokenizer.backend is None or end in tokenizer.special
    text = tokenizer.added.get(end) or tokenizer.token(end)
    is_new = text is not None and text != tokenizer.named.get("eos_token")
    if is_new and is_markup and not any("eos_token" in template for template in templates):
        for name in {_CONFIG} | ({_SPECIALS} & found.keys()):
            _update(found, name, {"eos_token": text})


def _set_generation(
    found: dict[str, bytes], vocabularies: Vocabularies, ends: Sequence[int], is_foreign: bool
) -> dict[str, Any]:
    """Write generation_config.json, and give the tokens that config.json must name too."""
    source, tokenizer = vocabularies.source, vocabularies.tokenizer
    config = read_optional(source, "config.json") if source else {}
    for folder in filter(None, (source, tokenizer.folder if tokenizer and is_foreign else None)):
        for name, content in read_files(
            {_GENERATION: files.find_file(folder, _GENERATION)}
        ).items():
            if name in found:
                _update(found, name, _json({name: content}, name))
            found.setdefault(name, content)
    generation = _json(found, _GENERATION) or {x: config[x] for x in _OF_GENERATION if x in config}

    changed: dict[str, Any] = {}
    if is_foreign or set(ends) != set(end_tokens(source) if source else ()):
        changed["eos_token_id"] = ends[0] if len(ends) == 1 else list(ends) or None
    for kind in ("bos_token", "pad_token") if tokenizer and is_foreign else ():
        assert tokenizer
        before = generation.get(f"{kind}_id", config.get(f"{kind}_id"))
        named = (i for i, text in tokenizer.added.items() if text == tokenizer.named.get(kind))
        token = next(named, tokenizer.start[0] if tokenizer.start and kind == "bos_token" else None)
        if token is not None or (isinstance(before, int) and not vocabularies.is_kept(before)):
            changed[f"{kind}_id"] = token
    if changed:
        _update(found, _GENERATION, generation | changed)
    # In config.json the padding token belongs to the model, whose embedding of it is not trained.
    return {name: token for name, token in changed.items() if name != "pad_token_id"}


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
