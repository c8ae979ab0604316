import gzip
import itertools
import json
import os
import shutil
import threading
import tracemalloc

import numpy as np
import pytest

import jshard
from jshard.data import cache, files
from jshard.data.batches import Sequences, training_batches, validation_batches
from jshard.data.corpus import Reader
from jshard.data.tokenizer import Tokenizer, open_tokenizer
from tests.helpers import ROOT
from tests.models.checkpoints import TOKENIZER

END = b"\xff"
DOCUMENTS = ["naïve 分片 🙂", "two\n\nlines", "نص\u2028שלם"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
LONG_TEXT = "\n\n".join(DOCUMENTS * 10_000)  # It takes more than one piece.


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*patterns, vocabulary=256, source="bytes", **options):
        tokenizer = open_tokenizer(source, None, vocabulary)
        return Reader(vocabulary, lambda: tokenizer, cache=tmp_path / "cache", **options).read(
            patterns
        )

    return read


def write(name, content):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def as_bytes(corpus):
    return corpus[:].astype(np.uint8).tobytes()


SAVED_AS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "no last newline": lambda text: text.rstrip("\n"),
    "blank ends": lambda text: "\n \r\n" + text + "\n\t \n",
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_people_save_them(read, how):
    lines = read(write("a.jsonl", SAVED_AS[how](JSONL)))
    assert as_bytes(lines) == b"".join(text.encode() + END for text in DOCUMENTS)
    text = read(write("a.txt", SAVED_AS[how](LONG_TEXT + "\n")))
    assert as_bytes(text) == LONG_TEXT.encode() + END


def test_json_lines_that_are_spaced_joined_zipped_or_in_another_field(read):
    clean = read(write("a.jsonl", JSONL))
    spaced = JSONL.replace("}\n", '}\n \t\n{"text": ""}\n\ufeff')
    assert read(write("b.JSONL", spaced)).digest == clean.digest
    assert read(write("c.jsonl.gz", gzip.compress(JSONL.encode()))).digest == clean.digest
    renamed = write("d.data", JSONL.replace('"text"', '"body"'))
    assert read(renamed, field="body", format="jsonl").digest == clean.digest
    assert read(write("e.jsonl", JSONL.replace("two", "owt"))).digest != clean.digest


def test_several_files_of_every_kind_make_one_array(read):
    os.mkdir("parts")
    write("parts/2.txt", "cd"), write("parts/1.txt", "ab"), write("parts/3.txt", "")
    np.save("x[1].npy", np.array([[1, 2], [3, 4]], ">i8"))
    np.array([5, 6], "<u2").tofile("y.bin")
    corpus = read("x[1].npy", "parts/*.txt", write("empty.bin", ""), "y.bin")
    expected = b"\1\2\3\4ab\xffcd\xff\5\6"
    for start, stop in itertools.combinations(range(len(expected) + 1), 2):
        assert corpus[start:stop].tolist() == list(expected[start:stop])


def test_a_pipe_is_read_afresh_each_time(read):
    os.mkfifo("pipe")
    for text in (b"one", b"two"):
        threading.Thread(target=write, args=("pipe", text), daemon=True).start()
        assert as_bytes(read("pipe")) == text + END


def npy(array):
    np.save("scratch.npy", array, allow_pickle=True)
    with open("scratch.npy", "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lambda: '{"text": "a"}\n\n{"text": "b', r"a\.jsonl, line 3 is not JSON"),
        ("a.jsonl", lambda: '{"text": "a"}\n{"texts": 1}', r"line 2 has no field 'text'.* texts"),
        ("a.jsonl", lambda: '{"text": null}', "line 1: the field 'text' is null"),
        ("a.jsonl", lambda: '["a"]', "line 1 is not a JSON object"),
        ("a.jsonl", lambda: "[" * 10**5, "line 1 is not JSON"),
        ("a.jsonl", lambda: '\n{"text": "\\n\\ud800"}', r"a\.jsonl is not UTF-8 text, at line 2"),
        ("a.jsonl", lambda: '{"text": "a"}\n{"text": "\\n\\né"}', "line 2 has the token 195"),
        ("a.txt", lambda: b"a\r\n" * 10**5 + b"caf\xe9", "not UTF-8 text, at line 100001"),
        ("a.txt", lambda: "\n\na\nb\né\nü", r"a\.txt, line 5 has the token 195, .* only 128"),
        ("a.txt.gz", lambda: gzip.compress(b"abc")[:-9], r"Cannot read a\.txt\.gz"),
        ("a.npy", lambda: npy(np.array([1, 2, -1])), r"a\.npy, at index 2, has the token -1"),
        ("a.npy", lambda: npy(np.ones(2)), "holds float64"),
        ("a.npy", lambda: npy(np.array([{}])), r"Cannot read a\.npy as npy tokens"),
        ("a.npy", lambda: "", r"Cannot read a\.npy as npy tokens"),
        ("a.bin", lambda: b"\1\0\x80\0", "at index 1, has the token 128"),
        ("a.bin", lambda: b"\1\0\1", r"Cannot read a\.bin as uint16 tokens"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(read, name, content, message):
    with pytest.raises(jshard.ShardingError, match=message):
        read(write(name, content()), vocabulary=128)
    assert not [x for x in os.listdir("cache") if not x.endswith(".lock")]


def test_what_is_not_there_or_is_too_long_is_refused(read, monkeypatch):
    for pattern, message in [("*.txt", "no file matches"), ("a.txt", "No such"), (".", "a glob")]:
        with pytest.raises(jshard.ShardingError, match=message):
            read(pattern)
    monkeypatch.setattr(files, "MAX_LINE", 20)
    with pytest.raises(jshard.ShardingError, match="line 1 is over the limit of 20"):
        read(write("a.jsonl", JSONL))


def test_text_is_tokenized_once_until_it_or_its_cache_changes(tmp_path):
    calls = []

    class Counting(Tokenizer):
        def encode_batch(self, texts):
            calls.append(1)
            return super().encode_batch(texts)

    counting = Counting("bytes", "bytes", 256, end_of_text=255)
    reader, path = Reader(256, lambda: counting, cache=tmp_path / "cache"), tmp_path / "a.txt"

    def read():
        return as_bytes(reader.read([path])), len(calls)

    path.write_text("abc")
    assert read() == read() == (b"abc" + END, 1)
    (tokens,) = (tmp_path / "cache").glob("*.tokens")
    tokens.write_bytes(b"a\0")
    assert read() == (b"abc" + END, 2)
    path.write_text("wxyz")
    assert read() == (b"wxyz" + END, 3)


def test_a_home_that_cannot_be_written_to_only_costs_the_cache(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text("abc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a.txt"))
    reader = Reader(256, lambda: open_tokenizer("bytes", None, 256))
    assert as_bytes(reader.read([tmp_path / "a.txt"])) == b"abc" + END
    assert "give --data-cache" in capsys.readouterr().err


def test_a_cache_entry_of_each_version_is_read(tmp_path):
    folder = shutil.copytree(ROOT / f"tests/fixtures/tokens_v{cache.VERSION}", tmp_path / "cache")
    os.utime(folder / "entry.tokens", ns=(0, 0))  # Git keeps no dates.
    part = cache.find_entry(folder / "entry.json", folder / "entry.tokens", "uint16")
    assert files.map_tokens(part.path, part.format).tolist() == list(b"abc" + END)


def test_memory_does_not_grow_with_the_corpus(read):
    def peak(megabytes):
        write("a.txt", "many words\n" * (megabytes * 10**5))
        tracemalloc.start()
        try:
            read("a.txt")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < 1.2 * peak(4)


@pytest.mark.parametrize(
    ("beside", "end"),
    [
        ({}, []),
        ({"config.json": {"eos_token_id": [1, 0]}}, [1]),
        ({"tokenizer_config.json": {"eos_token": {"content": "c"}}}, [2]),
    ],
)
def test_a_trained_tokenizer_and_its_end_of_text(read, beside, end):
    for name, content in {"tokenizer.json": TOKENIZER, **beside}.items():
        write(name, json.dumps(content))
    corpus = read(write("a.jsonl", '{"text": "ab b a b"}\n{"text": "a"}'), source="tokenizer.json")
    assert corpus[:].tolist() == [3, 1, 0, 1, *end, 0, *end]


def firsts(count, batch, **options):
    batches = training_batches(Sequences(np.arange(200), 2, range(100)), batch, **options)
    return np.array([x["tokens"][:, 0] // 2 for x in itertools.islice(batches, count)])


def test_the_order_depends_on_the_seed_and_the_position_alone():
    order = firsts(25, 8, seed=0)
    first, second = order.reshape(2, 100).tolist()
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second != firsts(1, 100, seed=1)[0].tolist() != first
    assert firsts(5, 6, seed=0, position=88).ravel().tolist() == (first + second)[88:118]
    assert firsts(25, 8, seed=0, rows=[2, 3]).tolist() == order[:, 2:4].tolist()


def test_a_documents_segment_ends_with_its_separator():
    sequences = Sequences(np.array([1, 9, 2, 2, 9, 9, 3]), 7, range(1), separator=9)
    assert sequences.batch([0])["segments"].tolist() == [[0, 0, 1, 1, 1, 2, 3]]


def test_held_out_rows_are_counted_once_and_never_trained_on():
    training, held = Sequences(np.arange(40), 2, range(20)).split(6)

    def counted(limit):
        batches = validation_batches(held, 4, limit=limit, rows=range(4))
        return np.concatenate([x["tokens"][x["mask"]] for x in batches]).tolist()

    assert training.batch(range(len(training)))["tokens"].max() == 27
    assert (counted(100), counted(2)) == (list(range(28, 40)), [28, 29, 34, 35])
