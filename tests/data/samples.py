"""Small files, tokenizers and templates to read."""

import json
from pathlib import Path

import numpy as np
import tokenizers

import jshard.data

END = b"\xff"
DOCUMENTS = ["naïve 分片 🙂", 'two\n\n"quoted", lines;\t', "نص\u2028שלם", "007", "NA"]
EXPECTED = b"".join(text.encode() + END for text in DOCUMENTS)

START, OPEN, CLOSE, END_OF_TEXT = range(256, 260)
MARKUP = ["<s>", "<|open|>", "<|close|>", "</s>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(name)


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


JSONL = json_lines({"text": text} for text in DOCUMENTS)


def tokens_of(data, tokenizer="bytes", **options):
    """Every token of some files, in order."""
    (source,) = jshard.data.read(data, tokenizer, seq=1, **options).sources
    return source.tokens[:].tolist()


def bytes_of(data, **options):
    return np.array(tokens_of(data, **options), np.uint8).tobytes()


def write_tokenizer(folder, markup=MARKUP, merges=(), adds_start=False, **config):
    """A token for each byte, then one for each merge and each piece of markup."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges))
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(markup))
    if adds_start:
        special = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, special)
    write(Path(folder, "tokenizer.json"), backend.to_str())
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE, **config}
    write(Path(folder, "tokenizer_config.json"), json.dumps(config))
    return str(folder)


def chat(*texts, **fields):
    """The user and the assistant speak in turn."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    return {"messages": messages, **fields}


def marked(tokenizer, tokens, targets):
    """The text, with each run of targets in brackets."""
    edges = np.flatnonzero(np.diff(targets, prepend=False, append=False))
    runs = (tokenizer.decode(run, skip_special_tokens=False) for run in np.split(tokens, edges))
    return "".join(f"⟦{text}⟧" if i % 2 else text for i, text in enumerate(runs))
