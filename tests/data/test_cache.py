import dataclasses
import fcntl
import os
import shutil
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jshard
from jshard.data import Tokenizer
from jshard.data.tokens import cache
from jshard.data.tokens.corpus import Corpus
from tests.data.samples import END, bytes_of, json_lines, write
from tests.helpers import ROOT


def test_text_is_tokenized_once_until_it_or_its_cache_changes():
    calls = []

    @dataclasses.dataclass(frozen=True)
    class Counting(Tokenizer):
        def encode_batch(self, texts):
            calls.append(1)
            return super().encode_batch(texts)

    def read():
        tokenizer = Counting("bytes", "bytes", 256, end_of_text=255)
        return bytes_of("a.txt", tokenizer=tokenizer), len(calls)

    write("a.txt", "abc")
    assert read() == read() == (b"abc" + END, 1)
    (tokens,) = Path("cache").rglob("*.tokens")
    tokens.write_bytes(b"a\0")
    assert read() == (b"abc" + END, 2)
    write("a.txt", "wxyz")
    assert read() == (b"wxyz" + END, 3)


def test_a_pipe_is_read_afresh_each_time():
    os.mkfifo("pipe")
    for text in (b"one", b"two"):
        threading.Thread(target=write, args=("pipe", text), daemon=True).start()
        assert bytes_of("pipe") == text + END


def test_a_home_that_cannot_be_written_to_only_costs_the_cache(monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(write("a.txt", "abc")))
    assert bytes_of("a.txt") == b"abc" + END
    assert "give --data-cache" in capsys.readouterr().err


def test_a_cache_entry_of_each_version_is_read(tmp_path):
    folder = shutil.copytree(ROOT / f"tests/fixtures/tokens_v{cache.VERSION}", tmp_path / "cache")
    os.utime(folder / "entry.tokens", ns=(0, 0))  # Git keeps no dates.
    part = cache.find_entry(folder / "entry.json", folder / "entry.tokens", "uint16")
    assert Corpus([part])[:].tolist() == list(b"abc" + END)


@pytest.mark.parametrize("rewritten", [np.arange(8), np.ones(4096, int)], ids=["cut", "same size"])
def test_tokens_that_are_rewritten_while_in_use_stop_the_reading(rewritten):
    np.save("a.npy", np.zeros(4096, int))
    os.utime("a.npy", (0, 0))
    batches = jshard.data.read("a.npy", seq=64).batches(4)
    assert not batches[0]["tokens"].any()
    np.save("a.npy", rewritten)
    with pytest.raises(jshard.ShardingError, match=r"a\.npy has changed since the run read it"):
        batches[1]


RECORD = json_lines([{"text": "many words " * 1000}])
CORPORA = {
    "txt": lambda count: "many words\n" * 1000 * count,
    "jsonl": lambda count: RECORD * count,
    "json": lambda count: "[" + ",".join([RECORD.strip()] * count) + "]",
    "csv": lambda count: "text\n" + ("many words " * 1000 + "\n") * count,
}


@pytest.mark.parametrize("format", CORPORA)
def test_ten_times_the_data_takes_the_same_memory(format):
    def peak(records):
        name = write(f"a.{format}", CORPORA[format](records))
        tracemalloc.start()
        try:
            jshard.data.read(name, seq=64)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 1.2 * peak(300)


def test_a_full_cache_loses_its_oldest_entries_and_none_that_are_in_use(monkeypatch):
    for name in "abc":
        bytes_of(write(f"{name}.txt", name * 1000), cache="kept")
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    bytes_of("a.txt", cache="kept")
    assert len(list(Path("kept").glob("*.tokens"))) == 3
    cache._USES[Path("kept").absolute()].entries.clear()  # as in a new process
    with open("kept/readers.lock") as another_run:
        fcntl.flock(another_run, fcntl.LOCK_SH)
        bytes_of("a.txt", cache="kept")
        assert len(list(Path("kept").glob("*.tokens"))) == 3
    bytes_of("a.txt", cache="kept")
    assert [x.read_bytes()[:1] for x in Path("kept").glob("*.tokens")] == [b"a"]
