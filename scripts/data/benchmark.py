"""Preparing's time and memory by size: `python -m jshard.scripts.data.benchmark 100 1000`."""

import concurrent.futures
import itertools
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import typer

import jshard.data
from jshard.data.sources.text import default_text

Kind = Literal["text", "parquet", "chats"]

_SEQ = 4096
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_corpus(path: Path, megabytes: int, kind: Kind) -> None:
    """The default text's paragraphs, over and over."""
    paragraphs = default_text().read().split("\n\n")
    groups = [paragraphs[i : i + 16] for i in range(0, len(paragraphs), 16)]
    records: list[dict[str, Any]] = [{"text": "\n\n".join(group)} for group in groups]
    if kind == "chats":
        turns = (
            zip(itertools.cycle(("user", "assistant")), x[: 2 + i % 8])
            for i, x in enumerate(groups)
        )
        records = [{"messages": [{"role": a, "content": b} for a, b in chat]} for chat in turns]
    block = "".join(json.dumps(record) + "\n" for record in records).encode()
    copies = -(-megabytes * 10**6 // len(block))
    if kind != "parquet":
        with path.open("wb") as file:
            file.writelines([block] * copies)
        return
    import pyarrow.parquet

    # One row group is the hard case for a reader's memory.
    table = pyarrow.concat_tables([pyarrow.Table.from_pylist(records)] * copies)
    pyarrow.parquet.write_table(table, path, row_group_size=len(table), use_dictionary=False)


def measure(path: Path, kind: Kind, tokenizer: str, vocabulary: int) -> dict[str, Any]:
    """The peak is the process's."""
    template = None
    if kind == "chats":
        (template := path.with_name("template.jinja")).write_text(_TEMPLATE)
    loaded = jshard.data.load_tokenizer(tokenizer)
    options: dict[str, Any] = {"seq": _SEQ, "vocabulary": vocabulary, "chat_template": template}
    started = time.perf_counter()
    tokens = jshard.data.read(path, loaded, cache=path.parent, **options).counts["tokens"]
    made = time.perf_counter()
    jshard.data.read(path, loaded, cache=path.parent, **options)
    times = {"seconds": made - started, "seconds_cached": time.perf_counter() - made}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"tokens": tokens, **times, "peak_mib": peak}


def _in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main(
    megabytes: list[int], tokenizer: str = "bytes", vocabulary: int = 2**16, kind: Kind = "text"
) -> None:
    """Prepare corpora of these sizes, each in a process of its own."""
    for size in megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "corpus.parquet" if kind == "parquet" else "corpus.jsonl")
            _in_new_process(write_corpus, path, size, kind)
            result = _in_new_process(measure, path, kind, tokenizer, vocabulary)
        print(json.dumps({"megabytes": size, "kind": kind, **result}), flush=True)


if __name__ == "__main__":
    typer.run(main)
