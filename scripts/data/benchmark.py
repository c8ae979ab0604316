"""Tokenizing's time and memory by size: `python -m jshard.scripts.data.benchmark 100 1000`."""

import concurrent.futures
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import typer

from jshard.data.corpus import Reader
from jshard.data.default_text import default_text
from jshard.data.tokenizer import open_tokenizer


def measure(megabytes: int, source: str, vocabulary: int) -> dict[str, Any]:
    """JSON Lines of the default text's paragraphs, over and over. The peak is the process's."""
    paragraphs = default_text().read().split("\n\n")
    documents = ("\n\n".join(paragraphs[i : i + 16]) for i in range(0, len(paragraphs), 16))
    block = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
    tokenizer = open_tokenizer(source, None, vocabulary)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.jsonl")
        with path.open("wb") as file:
            file.writelines([block] * -(-megabytes * 10**6 // len(block)))
        reader = Reader(vocabulary, lambda: tokenizer, cache=Path(folder))
        started = time.perf_counter()
        tokens = len(reader.read([path]))
        made = time.perf_counter()
        reader.read([path])
        times = {"seconds": made - started, "seconds_cached": time.perf_counter() - made}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"megabytes": megabytes, "tokens": tokens, **times, "peak_mib": peak}


def main(megabytes: list[int], tokenizer: str = "bytes", vocabulary: int = 2**16) -> None:
    """Tokenize corpora of these sizes, each in a process of its own."""
    for size in megabytes:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            print(
                json.dumps(pool.submit(measure, size, tokenizer, vocabulary).result()), flush=True
            )


if __name__ == "__main__":
    typer.run(main)
