"""Small files, tokenizers and templates to read."""

import json
import struct
from pathlib import Path

import numpy as np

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


def write_megatron(prefix, documents, dtype="uint16"):
    """As its IndexedDatasetBuilder writes them, with a sequence for each half of a document."""
    halves = [half for x in documents for half in np.array_split(np.asarray(x, dtype), 2)]
    lengths, code = np.array(list(map(len, halves)), "<i4"), {"uint16": 8, "int32": 4}[dtype]
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    edges = np.arange(0, len(halves) + 1, 2)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(halves), len(edges))
    write(f"{prefix}.bin", b"".join(halves))
    write(f"{prefix}.idx", b"".join([header, lengths, offsets.astype("<i8"), edges.astype("<i8")]))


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
    letters = [*range(33, 127), *range(161, 173), *range(174, 324)]  # GPT-2's, one for each byte
    pieces = [*map(chr, letters), *map("".join, merges)]
    ids = {piece: i for i, piece in enumerate([*pieces, *markup])}
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    to_bytes = {"add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    saved = {
        "version": "1.0",
        "added_tokens": [{"id": ids[x], "content": x, "special": True, **options} for x in markup],
        "pre_tokenizer": {"type": "ByteLevel", **to_bytes},
        "post_processor": _start_first(ids["<s>"]) if adds_start else None,
        "decoder": {"type": "ByteLevel", **to_bytes},
        "model": {"type": "BPE", "vocab": {x: ids[x] for x in pieces}, "merges": list(merges)},
    }
    write(Path(folder, "tokenizer.json"), json.dumps(saved))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE, **config}
    write(Path(folder, "tokenizer_config.json"), json.dumps(config))
    return str(folder)


def _start_first(token):
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [token], "tokens": ["<s>"]}},
    }


def chat(*texts, **fields):
    """The user and the assistant speak in turn."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    return {"messages": messages, **fields}


def marked(tokenizer, tokens, targets):
    """The text, with each run of targets in brackets."""
    edges = np.flatnonzero(np.diff(targets, prepend=False, append=False))
    runs = (tokenizer.decode(run, skip_special_tokens=False) for run in np.split(tokens, edges))
    return "".join(f"⟦{text}⟧" if i % 2 else text for i, text in enumerate(runs))
